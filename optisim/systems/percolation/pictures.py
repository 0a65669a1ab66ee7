"""Pictures of percolation neurons."""

import jax
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from optisim.output.figures import panels, show
from optisim.physics.percolation import connected_to_both

MAX_NEURONS = 16


def weights(weight: np.ndarray) -> Figure:
    """Each neuron's grid of weights, in bipolar form: 2w − 1."""
    figure, axes = panels(min(len(weight), MAX_NEURONS), 8, (1.8, 1.9))
    for i, ax in enumerate(axes):
        label = "bipolar weight" if ax is axes[-1] else None
        show(ax, 2 * weight[i] - 1, f"neuron {i + 1}", label=label, cmap="RdBu_r", vmin=-1, vmax=1)
    return figure


def grids(lit: np.ndarray, connectivity: int) -> Figure:
    """Grids at one instant: dark cells, lit ones, and in orange the lit ones that join the electrodes."""
    figure, axes = panels(len(lit), 4, (3, 3.2))
    spanning = np.asarray(jax.jit(jax.vmap(lambda grid: connected_to_both(grid, connectivity=connectivity)))(lit))
    for ax, cells, path in zip(axes, lit, spanning, strict=True):
        colours = ListedColormap(["#202030", "#b8c4d8", "tab:orange"])
        show(ax, cells.astype(int) + path, "fires" if path.any() else "silent", cmap=colours, vmin=0, vmax=2)
    return figure
