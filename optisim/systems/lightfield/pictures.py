"""Pictures of a light-field network."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from optisim.output.figures import MAX_LABELLED_CLASSES, panels, plain, show
from optisim.physics.lightfield import Bench

SMALL = (2.9, 2.6)


def neuron_array(neuron_um: np.ndarray, controls: np.ndarray, bench: Bench) -> Figure:
    """The neurons in three dimensions between the display and the camera, shaded by their controls."""
    figure = Figure(figsize=(6.5, 5), layout="constrained")
    axes: Any = figure.add_subplot(projection="3d")
    x, y, z = neuron_um.T / 1000
    dots = axes.scatter(z, x, -y, c=controls.reshape(len(x), -1).mean(axis=1), s=4, vmin=0, vmax=1)
    edge = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]]) * bench.width_um / 2000
    for depth, name in ((0, "display"), (bench.depth_um / 1000, "camera's screen")):
        axes.plot(np.full(5, depth), *edge, label=name)
    axes.set(xlabel="z (mm)", ylabel="x (mm)", zlabel="−y (mm)")
    axes.view_init(18, -68)
    axes.legend()
    figure.colorbar(dots, label="control in layer 1", shrink=0.7)
    return figure


def controls(network: Mapping[str, np.ndarray], neuron_um: np.ndarray, regular: bool) -> Figure:
    """A row for each layer: its input gains, its cells' controls and its output gains."""
    cells = network["controls"]
    columns = 2 + (cells.shape[1] if regular else 1)
    figure, axes = panels(len(cells) * columns, columns, SMALL)
    for layer, row in enumerate(np.reshape(np.array(axes, object), (-1, columns))):
        maps = {"input gain": network["input_gain"][layer]}
        maps |= {f"panel {i + 1}": panel for i, panel in enumerate(cells[layer])} if regular else {}
        maps["output gain"] = network["output_gain"][layer]
        for ax, (name, image) in zip(row, maps.items(), strict=False):
            show(ax, image, f"layer {layer + 1}: {name}", vmin=0, vmax=1)
        if not regular:
            shade = cells[layer].reshape(len(neuron_um), -1).mean(axis=1)
            row[-1].scatter(neuron_um[:, 0], -neuron_um[:, 1], c=shade, s=5, vmin=0, vmax=1)
            row[-1].set(xticks=[], yticks=[], aspect="equal")
            row[-1].set_title(f"layer {layer + 1}: controls", fontsize=10)
    return figure


def layer_outputs(predicted: Sequence[Any], captured: Sequence[Any] | None) -> Figure:
    """One image's way through the layers. With hardware, the model's frame and the camera's share a scale."""
    columns = 2 if captured is None else 3
    figure, axes = panels(len(predicted) * columns, columns, SMALL)
    for i, layer in enumerate(predicted):
        frames = {"simulated": layer.frames[0]}
        if captured is not None:
            frames = {"predicted": layer.frames[0], "captured": captured[i].frames[0]}
        peak = max(float(np.max(frame)) for frame in frames.values()) or 1
        show(
            axes[i * columns],
            np.clip((captured or predicted)[i].inputs[0], 0, 1),
            f"layer {i + 1}: shown",
            vmin=0,
            vmax=1,
        )
        for ax, (name, frame) in zip(axes[i * columns + 1 :], frames.items(), strict=False):
            show(ax, np.clip(frame / peak, 0, 1), name, cmap="inferno", vmin=0, vmax=1)
    return figure


def readout_layout(layout: np.ndarray, class_names: Sequence[str]) -> Figure:
    """The class to which each camera pixel is assigned."""
    figure, (axes,) = panels(size=(5.4, 4.4))
    count = len(class_names)
    colours = colormaps["tab10" if count <= 10 else "turbo"].resampled(count)
    show(
        axes,
        layout.argmax(axis=-1),
        "the class that each camera pixel counts for",
        cmap=colours,
        vmin=-0.5,
        vmax=count - 0.5,
    )
    bar = figure.colorbar(axes.images[0], ax=axes)
    if count <= MAX_LABELLED_CLASSES:
        bar.set_ticks(range(count), labels=[plain(name[:20]) for name in class_names])
    return figure
