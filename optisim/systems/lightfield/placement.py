"""Where a light field's neurons are."""

from pathlib import Path

import numpy as np

from optisim.errors import OptisimError, reading
from optisim.systems.lightfield.settings import LightFieldSettings


def place_neurons(config: LightFieldSettings, rng: np.random.Generator) -> np.ndarray:
    """The (neurons, 3) positions in µm for the configured `array`."""
    bench = config.bench
    if config.panels:
        return bench.panel_neurons(config.panels)
    if config.array == "normal-3":
        return bench.normal_neurons(rng)
    if config.array == "uniform":
        return bench.uniform_neurons(rng, config.neurons or 3 * bench.side**2)
    with reading(config.positions), Path(config.positions).open("rb") as file:
        neuron_um = np.lib.format.read_array(file, allow_pickle=False).astype(np.float64)
    if neuron_um.ndim != 2 or neuron_um.shape[1] != 3 or not len(neuron_um) or not np.isfinite(neuron_um).all():
        raise OptisimError(
            f"{config.positions} must hold finite positions of shape (neurons, 3), not {neuron_um.shape}"
        )
    if np.any((neuron_um[:, 2] <= 0) | (neuron_um[:, 2] >= bench.depth_um)):
        raise OptisimError(f"{config.positions}: every z must lie between the planes, 0 and {bench.depth_um:g} µm")
    if np.ptp(neuron_um[:, :2]) < bench.pitch_um and len(neuron_um) > 4:
        raise OptisimError(
            f"{config.positions}: all neurons lie within one cell of {bench.pitch_um:g} µm. Are they in µm?"
        )
    return neuron_um
