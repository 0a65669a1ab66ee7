"""Pictures of ring banks."""

import numpy as np
from jaxtyping import Array
from matplotlib.figure import Figure

from optisim.layers.ring_chip import RingChip
from optisim.output.figures import curves, panels, show
from optisim.physics.microring import bank_weights

MAX_KERNELS = 32


def kernels(kernel: np.ndarray) -> Figure:
    """The first input channel of each convolution kernel."""
    figure, axes = panels(min(kernel.shape[-1], MAX_KERNELS), 8, (1.7, 1.9))
    for i, ax in enumerate(axes):
        limit = np.abs(kernel[..., 0, i]).max()
        show(ax, kernel[..., 0, i], f"kernel {i + 1}", cmap="RdBu_r", vmin=-limit, vmax=limit)
    return figure


def controls(values: np.ndarray) -> Figure:
    """The heaters' controls, by bank and ring."""
    figure, (axes,) = panels()
    show(axes, values, "heater controls", label="control", cmap="viridis", vmin=0, vmax=1)
    axes.set(xlabel="ring", ylabel="bank")
    return figure


def bank_spectrum(chip: RingChip, detuning_rad: Array, weights: Array) -> Figure:
    """One bank's weight, drop − through, against wavelength, with its channels marked."""
    margin_um = chip.linewidths_apart * chip.linewidth_um
    wavelength_um = np.linspace(chip.channel_um.min() - margin_um, chip.channel_um.max() + margin_um, 1500)
    spectrum = {"drop − through": (wavelength_um, bank_weights(chip.bank(wavelength_um), detuning_rad))}
    title = "the first bank as tuned, with its channels"
    figure = curves(spectrum, xlabel="wavelength (µm)", ylabel="weight", title=title)
    figure.axes[0].plot(chip.channel_um, weights, "o", color="tab:orange")
    return figure
