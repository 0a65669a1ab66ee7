"""Pictures of a metasurface and of the light behind it."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from optisim.output.figures import MAX_LABELLED_CLASSES, panels, plain, show
from optisim.physics.grids import square_side

MAX_SURFACES = 16


def phase_map(phase_rad: np.ndarray, aperture_um: np.ndarray, pitch_um: float) -> Figure:
    """Each surface's phases, modulo 2π."""
    side = square_side(len(aperture_um))
    column, row = np.rint(aperture_um[:, :2] / pitch_um + (side - 1) / 2).astype(int).T
    figure, axes = panels(min(len(phase_rad), MAX_SURFACES))
    for i, ax in enumerate(axes):
        image = np.full((side, side), np.nan)
        image[row, column] = np.mod(phase_rad[i], 2 * np.pi)
        title = f"surface {i + 1} of {len(phase_rad)}"
        extent = _extent(side * pitch_um)
        show(
            ax,
            image,
            title,
            label="phase (rad)",
            cmap="twilight",
            vmin=0,
            vmax=2 * np.pi,
            extent=extent,
            interpolation="nearest",
        )
        ax.set(xlabel="x (µm)", ylabel="y (µm)")
    return figure


def detector_plane(
    image: np.ndarray,
    true_class: str,
    plane: np.ndarray,
    width_um: float,
    detector_um: np.ndarray,
    scores: np.ndarray,
    class_names: Sequence[str],
) -> Figure:
    """A test image, the intensity that it gives in the detector plane, and the class scores."""
    figure, (source, behind, bars) = panels(3)
    show(source, image, f"source: a test image of class {true_class}")
    title = "behind surface 1, ideal, at the design wavelength"
    show(
        behind, plane / (plane.max() or 1), title, label="relative intensity", cmap="inferno", extent=_extent(width_um)
    )
    behind.scatter(detector_um[:, 0], detector_um[:, 1], s=70, facecolors="none", edgecolors="cyan", linewidths=0.7)
    behind.set(xlabel="x (µm)", ylabel="y (µm)")
    bars.bar(range(len(scores)), scores, color=np.where(scores == scores.max(), "tab:orange", "tab:blue"))
    bars.set(xlabel="class", ylabel="score")
    if len(scores) <= MAX_LABELLED_CLASSES:
        names = [plain(name[:20]) for name in class_names]
        bars.set_xticks(range(len(scores)), names, rotation=90 * (max(map(len, names)) > 2))
    return figure


def _extent(width_um: float) -> tuple[float, ...]:
    return -width_um / 2, width_um / 2, width_um / 2, -width_um / 2
