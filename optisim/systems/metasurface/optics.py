"""Metasurfaces as `Optics`: from the pixels of an image to detectors."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from matplotlib.figure import Figure

from optisim import devices
from optisim.errors import OptisimError
from optisim.hardware.protocol import Shapes
from optisim.layers.metasurface import detector_axes, surface_field
from optisim.layers.optics import PHOTONS, Imperfection, Optics, Writer
from optisim.physics import diffraction
from optisim.physics.numerics import is_on
from optisim.systems.metasurface.layout import DIRECTIONS, Layout
from optisim.systems.metasurface.masks import gds_bytes, stl_bytes
from optisim.systems.metasurface.pictures import phase_map
from optisim.systems.metasurface.rig import ModulatorRig
from optisim.systems.metasurface.settings import MetasurfaceSettings
from optisim.systems.metasurface.surrogate import ModulatorSurrogate

MOVES = ("aperture_move_um", "detector_move_um")


class MetasurfaceOptics(Optics):
    """Surfaces that all see one grey image, each with its share of the detectors. It trains `phase_rad`.

    As hardware it is a phase modulator, whose controls are the phases over 2π. Its frames are relative intensities,
    which are tiny: take ratios of them, or normalise them, before a digital layer.

    Attributes:
      input_shape: the image's (height, width).
      detectors: how many there are over all the surfaces.
    """

    settings: MetasurfaceSettings
    input_shape: tuple[int, ...]
    detectors: int
    throughput_images = 1000

    @property
    def control_shape(self) -> tuple[int, ...]:
        config = self.settings
        return config.surfaces, *(config.layers,) * (config.layers > 1), config.apertures

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.detectors,)

    @property
    def layout(self) -> Layout:
        if self.detectors % self.settings.surfaces:
            raise OptisimError(
                f"{self.label}: {self.settings.surfaces} surfaces cannot share {self.detectors} detectors"
            )
        return Layout(self.current, self.input_shape, self.detectors)

    @property
    def images_at_once(self) -> int:
        return 1000 if self.current.coherence_length_um else 10_000  # every batch builds the transfer matrix again

    def training_bytes(self, batch_size: int) -> float:
        return self.layout.training_bytes(batch_size)

    def plan(self) -> PyTree:
        with devices.on_host():
            plans = self.layout.plans()
        axes = detector_axes(plans, self.settings.surfaces, devices.count())
        return devices.placed(plans, axes)

    def own_controls(self) -> Array:
        config = self.settings
        phase = self.param("phase_rad", nn.initializers.uniform(2 * jnp.pi, float), self.control_shape)
        counts = config.apertures * config.train_apertures, self.detectors // config.surfaces * config.train_detectors
        for name, count in zip(MOVES, counts, strict=True):
            if count:
                self.param(name, nn.initializers.zeros, (count, 2), float)
        return phase

    def drive(self, controls: Array) -> Array:
        return jnp.mod(controls / (2 * np.pi), 1)

    def constrain(self, params: PyTree) -> PyTree:
        room_um = 0.45 * (1 - self.settings.aperture_width) * self.settings.pitch_um  # neighbours never touch
        return params | {name: jnp.clip(params[name], -room_um, room_um) for name in MOVES[:1] if name in params}

    def imperfections(self) -> dict[str, Imperfection]:
        shifts_um = [self.settings.wavelength_um * share for share in (0.02, 0.05, 0.1, 0.2, 0.5)]
        sizes_um = [round(self.layout.speckle_um * share, 3) for share in (0.2, 0.45, 0.9, 1.4)]
        return {
            "wavelength_error": Imperfection((0.001, 0.002, 0.005, 0.01, 0.02), random=False, replan=True),
            "thickness_error_rad": Imperfection((0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0)),
            "phase_levels": Imperfection((64, 32, 16, 12, 8, 4, 2), random=False),
            "misalignment_um": Imperfection(shifts_um, replan=True),
            "detector_size_um": Imperfection(sizes_um, random=False, replan=True),
            "photons": PHOTONS,
        }

    def light(self, inputs: Array, controls: Array) -> Array:
        return self.simulate(inputs, 2 * np.pi * controls)

    def simulate(self, inputs: Array, controls: Array) -> Float[Array, "batch detectors"]:
        """The mean intensity on each detector, over its area and the spectrum."""
        config, layout, plans, (making, placing) = self.current, self.layout, self.tables, jax.random.split(self.key)
        moves: dict[str, Any] = {name: self.get_variable("params", name) for name in MOVES}
        levels, error_rad = self.size("phase_levels"), self.size("thickness_error_rad")
        if config.misalignment_um:
            direction = jax.random.randint(placing, (), 0, DIRECTIONS)
            plans = jax.tree.map(lambda table: table[direction], plans)
        made = diffraction.in_levels(controls, levels) if is_on(levels) else controls
        trains_levels = self.conditions.training and config.phase_levels and config.coherence != "fully-incoherent"

        def at(plan: PyTree, ratio: Any) -> Array:
            phase = made
            if config.bandwidth or config.wavelength_error:
                index_change = config.dispersion_per_um * config.wavelength_um * (ratio - 1) / (config.index - 1)
                phase = diffraction.phase_at(phase, ratio, index_change)
            if is_on(error_rad):
                phase += error_rad * jax.random.normal(making, phase.shape)
            if trains_levels:
                phase += diffraction.unrounded_gradient(controls, controls - made)
            # Drop the padding that made the detectors divide evenly between the compute devices.
            field = surface_field(plan, phase, **moves)[..., : len(layout.detector_um) * layout.samples**2]
            if length_um := config.coherence_length_um:
                light = diffraction.partly_coherent_light(field, inputs, length_um / layout.source_pitch_um)
            else:
                light = diffraction.light_from(field, inputs.reshape(len(inputs), -1), config.coherence)
            # An aperture's diffraction prefactor A/(iλ) makes the intensity scale as 1/λ².
            return light.reshape(len(inputs), -1, layout.samples**2).mean(axis=2) / ratio**2

        if len(ratios := layout.wavelength_ratios) == 1:
            return at(plans, float(ratios[0]))
        return jax.lax.map(lambda each: at(*each), (plans, jnp.asarray(ratios))).mean(axis=0)

    def throughput(self, inputs: Array, controls: Array) -> tuple[int, Array]:
        """The source's light is split evenly between the surfaces. A point detector counts as one pitch square."""
        config = self.current
        area_um2 = (config.detector_size_um or config.pitch_um) ** 2
        gain = diffraction.absolute_gain(config.wavelength_um, config.aperture_area_um2, area_um2) / config.surfaces
        return 1, gain * self.simulate(inputs, controls).sum() / jnp.maximum(inputs.sum(), 1e-30)

    def _one_fixed_layer(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        if self.settings.needs_stack:
            raise OptisimError(f"{self.label}: hardware stands in for one layer, with fixed apertures and detectors")
        layout = self.layout
        return layout.source_um, layout.aperture_um, layout.detector_um, self.settings.wavelength_um

    def simulated_rig(self, params: PyTree, seed: int, severity: float) -> ModulatorRig:
        return ModulatorRig(Shapes.of(self), *self._one_fixed_layer(), seed, severity)

    def surrogate(self, params: PyTree) -> ModulatorSurrogate:
        return ModulatorSurrogate(self.settings.surfaces, *self._one_fixed_layer())

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        if self.current.phase_levels not in (0, levels):
            raise OptisimError(f"this run was trained for {self.current.phase_levels} levels, not {levels}")
        return params | {"phase_rad": np.asarray(diffraction.in_levels(jnp.asarray(params["phase_rad"]), levels))}

    def arrays(self, params: PyTree) -> dict[str, np.ndarray]:
        config, layout = self.current, self.layout
        phase = (self.in_levels(params, config.phase_levels) if config.phase_levels else params)["phase_rad"]
        phase = np.mod(np.asarray(phase, np.float64), 2 * np.pi)

        def placed(name: str, planned_um: np.ndarray) -> np.ndarray:
            return planned_um + np.pad(params[name], ((0, 0), (0, 1))) if name in params else planned_um

        return {
            **{name: np.asarray(getattr(config, name)) for name in ("wavelength_um", "coherence", "pitch_um", "index")},
            **({"layer_spacing_um": np.asarray(config.layer_spacing_um)} if config.layers > 1 else {}),
            "aperture_width_um": np.asarray(config.aperture_width * config.pitch_um),
            "source_um": layout.source_um,
            "aperture_um": placed("aperture_move_um", layout.aperture_um),
            "detector_um": placed("detector_move_um", layout.detector_um),
            "phase_rad": phase,
            "thickness_um": phase * float(diffraction.thickness_um(1.0, config.wavelength_um, config.index)),
        }

    def table(self, params: PyTree) -> dict[str, Any]:
        design = self.arrays(params)
        surface, layer, aperture = np.indices(
            (self.current.surfaces, self.current.layers, self.current.apertures)
        ).reshape(3, -1)
        x_um, y_um, _ = design["aperture_um"][aperture].T
        made = {name: design[name].ravel() for name in ("phase_rad", "thickness_um")}
        return {"surface": surface, "layer": layer, "x_um": x_um, "y_um": y_um, **made}

    def writers(self) -> dict[str, Writer]:
        levels = self.current.phase_levels
        return {".gds": Writer(gds_bytes, levels or 8), ".stl": Writer(stl_bytes, levels)}

    def pictures(self, params: PyTree) -> dict[str, Figure]:
        phase_rad = self.arrays(params)["phase_rad"].reshape(-1, self.settings.apertures)
        return {"phase_map": phase_map(phase_rad, self.layout.aperture_um, self.settings.pitch_um)}

    def components(self, params: PyTree) -> dict[str, int]:
        return {"aperture": params["phase_rad"].size, "detector": self.detectors}
