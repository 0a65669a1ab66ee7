"""Pictures of a bench, of its masks and of the light behind them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse, Rectangle
from matplotlib.patheffects import withStroke

from optisim.output.figures import MAX_LABELLED_CLASSES, panels, plain, show
from optisim.systems.metasurface.layout import Layout, grid_sites

MAX_SURFACES = 16
LABEL_STYLE: dict[str, Any] = {
    "color": "white",
    "size": 7,
    "path_effects": [withStroke(linewidth=1.5, foreground="black")],
}
MAX_LABELLED_DETECTORS, MAX_OUTLINED_DETECTORS = 120, 400


def mask_maps(layout: Layout, design: Mapping[str, np.ndarray]) -> dict[str, Figure]:
    """Each layer's phases modulo 2π, and its amplitudes, where it trains them."""
    config, drawn = layout.config, {}
    sites = grid_sites(layout.aperture_um, shape := config.surface_shape, config.pitch_um)
    styles = {
        "phase": ("phase_rad", {"label": "phase (rad)", "cmap": "twilight", "vmax": 2 * np.pi}),
        "amplitude": ("amplitude", {"label": "amplitude", "vmax": 1}),
    }
    for part, (name, style) in styles.items():
        masks = [(surface, layer) for surface in range(config.surfaces) for layer in config.layers_with(part)]  # type: ignore[arg-type]
        if not masks:
            continue
        drawn[f"{part}_map"], axes = panels(min(len(masks), MAX_SURFACES))
        for ax, (surface, layer) in zip(axes, masks, strict=False):
            image = np.full(shape, np.nan)
            image[sites] = design[name].reshape(config.surfaces, config.layers, -1)[surface, layer]
            title = f"surface {surface + 1} of {config.surfaces}" + f", layer {layer + 1}" * (config.layers > 1)
            extent = _extent(shape[1] * config.pitch_um, shape[0] * config.pitch_um)
            show(ax, image, title, vmin=0, extent=extent, interpolation="nearest", **style)  # type: ignore[arg-type]
            ax.set(xlabel="x (µm)", ylabel="y (µm)")
    return drawn


def side_view(layout: Layout) -> Figure:
    """The bench from the side, with its heights and distances. The two axes have scales of their own."""
    config, space = layout.config, layout.space()
    figure, (axes,) = panels(size=(max(7.5, 1.3 * min(config.layers, 10) + 3), 3.8))
    z_um = np.cumsum([0, *layout.gaps_um])
    spans = [space.span_um(plane, 0) for plane in range(len(z_um))]
    top_um = max(np.abs(spans).max(), config.pitch_um)
    axes.fill_between(z_um, *np.transpose(spans), color="gold", alpha=0.2, linewidth=0)
    for plane, (z, (low, high)) in enumerate(zip(z_um, spans, strict=True)):
        if plane in (0, len(z_um) - 1):
            centre, width, _ = (space.detectors if plane else space.sources).y
            name, lows, highs = "detectors" if plane else "image", centre - width / 2, centre + width / 2
            axes.vlines(np.full(len(centre), z), lows, highs, color="tab:red" if plane else "tab:green", linewidth=5)
            axes.plot(np.full(len(centre), z)[width == 0], centre[width == 0], ".", color="black", markersize=2)
        else:
            name = {"both": "phase, amplitude", "clear": "stop"}.get(
                mask := (config.masks or ["phase"] * plane)[plane - 1], mask
            )
            axes.vlines(z, low, high, color="black", linewidth=2)
            if focal_um := config.focal_lengths_um and config.focal_lengths_um[plane - 1]:
                axes.add_patch(Ellipse((z, 0), z_um[-1] / 40, high - low, color="tab:blue", alpha=0.4))
                name += f"\nlens, f = {_length(focal_um)}"  # type: ignore[arg-type]
        axes.annotate(
            f"{name}\n{_length(high - low)}", (z, high), (0, 4), textcoords="offset points", ha="center", size=8
        )
    for (start, end), gap_um in zip(pairwise(z_um), layout.gaps_um, strict=True):
        axes.annotate(
            "",
            (start, -1.12 * top_um),
            (end, -1.12 * top_um),
            arrowprops={"arrowstyle": "<->", "shrinkA": 0, "shrinkB": 0},
        )
        axes.text((start + end) / 2, -1.18 * top_um, _length(gap_um), ha="center", va="top", size=8)
    axes.set(xlim=(-0.08 * z_um[-1], 1.08 * z_um[-1]), ylim=(-1.45 * top_um, 1.6 * top_um), xticks=[], ylabel="y (µm)")
    axes.set_title(
        f"the bench from the side, in light of {config.wavelength_um:g} µm; heights are not to scale", size=10
    )
    return figure


def detector_plane(
    image: np.ndarray,
    true_class: str,
    plane: tuple[np.ndarray, float, str],
    design: Mapping[str, np.ndarray],
    scores: np.ndarray,
    class_names: Sequence[str],
) -> Figure:
    """A test image, the intensity that it gives around the first surface's detectors, and the class scores."""
    (intensity, width_um, about), (figure, (source, behind, bars)) = plane, panels(3, size=(5.0, 4.2))
    show(source, image, f"source: a test image of class {true_class}")
    title, extent = f"behind surface 1, ideal, at the design wavelength;\n{about}", _extent(width_um, width_um)
    show(behind, intensity / (intensity.max() or 1), title, label="relative intensity", cmap="inferno", extent=extent)
    _draw_detectors(behind, design, class_names)
    behind.set(xlabel="x (µm)", ylabel="y (µm)")
    bars.bar(range(len(scores)), scores, color=np.where(scores == scores.max(), "tab:orange", "tab:blue"))
    bars.set(xlabel="class", ylabel="score")
    if len(scores) <= MAX_LABELLED_CLASSES:
        names = [plain(name[:20]) for name in class_names]
        bars.set_xticks(range(len(scores)), names, rotation=90 * (max(map(len, names)) > 2))
    return figure


def _draw_detectors(axes: Axes, design: Mapping[str, np.ndarray], class_names: Sequence[str]) -> None:
    """Each at its true size, with its class and its sign. Of a camera, only the outline."""
    centres = design["detector_um"][:, :2]
    lows, highs = (centres + sign * design["detector_width_um"] / 2 for sign in (-1, 1))
    if len(centres) > MAX_OUTLINED_DETECTORS:
        lows, highs = lows.min(axis=0, keepdims=True), highs.max(axis=0, keepdims=True)
    outlines = [Rectangle(low, *(high - low)) for low, high in zip(lows, highs, strict=True)]
    axes.add_collection(PatchCollection(outlines, facecolor="none", edgecolor="cyan", linewidth=0.7))
    if not design["detector_width_um"].all():
        axes.plot(*centres.T, ".", color="cyan", markersize=2)
    if len(centres) > MAX_LABELLED_DETECTORS or "plus" not in design:
        return
    for name, sign in (("plus", "+" * bool(design["minus"].size)), ("minus", "−")):
        for (label, _), detector in np.ndenumerate(design[name]):
            if detector < len(centres):
                text, above = plain(class_names[label][:6]) + sign, (centres[detector, 0], lows[detector, 1])
                axes.annotate(text, above, (0, 2), textcoords="offset points", ha="center", **LABEL_STYLE)


def _length(length_um: float) -> str:
    return f"{length_um / 1000:.4g} mm" if abs(length_um) >= 1000 else f"{length_um:.4g} µm"


def _extent(width_um: float, height_um: float) -> tuple[float, ...]:
    return -width_um / 2, width_um / 2, height_um / 2, -height_um / 2
