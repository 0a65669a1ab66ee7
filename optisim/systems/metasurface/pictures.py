"""Pictures of a bench, of its masks and of the light behind them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from optisim.output.figures import MAX_LABELLED_CLASSES, panels, plain, show
from optisim.systems.metasurface.layout import Layout, on_sites

MAX_SURFACES = 16
MASK_NAMES = {"phase": "phase", "amplitude": "amplitude", "both": "phase, amplitude", "clear": "stop"}
LABEL_STYLE: dict[str, Any] = {
    "color": "white",
    "size": 7,
    "path_effects": [withStroke(linewidth=1.5, foreground="black")],
}
MAX_LABELLED_DETECTORS, MAX_OUTLINED_DETECTORS = 120, 400


def mask_maps(layout: Layout, design: Mapping[str, np.ndarray]) -> dict[str, Figure]:
    """Each layer's phases modulo 2π, and its amplitudes, where it trains them."""
    config, drawn = layout.config, {}
    shape = config.surface_shape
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
            image = on_sites(design, design[name].reshape(config.surfaces, config.layers, -1)[surface, layer], np.nan)
            title = f"surface {surface + 1} of {config.surfaces}" + f", layer {layer + 1}" * (config.layers > 1)
            extent = _extent(shape[1] * config.pitch_um, shape[0] * config.pitch_um)
            show(ax, image, title, vmin=0, extent=extent, interpolation="nearest", **style)  # type: ignore[arg-type]
            ax.set(xlabel="x (µm)", ylabel="y (µm)")
    return drawn


def side_view(layout: Layout) -> Figure:
    """The bench from the side. Its planes are drawn evenly spaced, with their true distances written between them."""
    config, space = layout.config, layout.space()
    last, spans = config.layers + 1, [space.span_um(plane, 0) for plane in range(config.layers + 2)]
    figure, (axes,) = panels(size=(max(7.5, 1.5 * min(last, 12) + 2), 3.8))
    edge_um = max(np.abs(spans).max(), config.pitch_um)
    axes.fill_between(range(last + 1), *np.transpose(spans), color="gold", alpha=0.2, linewidth=0)
    for plane, (top, bottom) in enumerate(spans):
        if plane in (0, last):
            name, (centre, width, _) = ("detectors", space.detectors.y) if plane else ("image", space.sources.y)
            at = np.full(len(centre), plane)
            axes.vlines(at, centre - width / 2, centre + width / 2, "tab:red" if plane else "tab:green", linewidth=5)
            axes.plot(at[width == 0], centre[width == 0], ".", color="black", markersize=2)
        else:
            name = MASK_NAMES[config.masks[plane - 1] if config.masks else "phase"]
            axes.vlines(plane, top, bottom, color="black", linewidth=2)
            if focal_um := config.focal_lengths_um[plane - 1] if config.focal_lengths_um else 0:
                height = np.linspace(-1, 1, 21)
                half = 0.01 * last * (0.2 + (1 - height**2 if focal_um > 0 else height**2))
                axes.fill_betweenx(height * bottom, plane - half, plane + half, color="tab:blue", alpha=0.4)
                name += f"\nlens, f = {_length(focal_um)}"
        label = f"{name}\n{_length(bottom - top)}"
        axes.annotate(label, (plane, top), (0, 4), textcoords="offset points", ha="center", size=8)
    arrow = {"arrowstyle": "<->", "shrinkA": 0, "shrinkB": 0}
    for plane, gap_um in enumerate(layout.gaps_um):
        axes.annotate("", (plane, 1.12 * edge_um), (plane + 1, 1.12 * edge_um), arrowprops=arrow)
        axes.text(plane + 0.5, 1.18 * edge_um, _length(gap_um), ha="center", va="top", size=8)
    axes.set(xlim=(-0.1 * last, 1.1 * last), ylim=(1.45 * edge_um, -1.6 * edge_um), xticks=[], ylabel="y (µm)")
    axes.set_title(f"the bench from the side, in light of {config.wavelength_um:g} µm; gaps are not to scale", size=10)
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
