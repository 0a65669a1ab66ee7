"""The percolation neuron (Pignon et al., 1996), and the networks that the paper leaves as future work."""

import jax
import numpy as np
from scipy.special import expit

from optisim.output.figures import curves, draw_curves, panels
from optisim.physics import bitstreams
from optisim.physics.percolation import connected_to_both, firing_probability
from optisim.physics.resistor_grid import analog_neuron, fit_sigmoid, standard_patterns, threshold_between
from optisim.studies.reproduce.study import Study, accuracy, outcome, percent
from optisim.systems.percolation import PercolationConfig
from optisim.systems.percolation.pictures import grids

DATA = ("mnist",)
PARTS = ("curves", "steepness", "best", "one-layer", "frozen")
P = np.linspace(0, 1, 61)
PAPER_A, PAPER_B = -20.0, 8.9
STREAM_LENGTHS = (1, 4, 16, 64)


def digital_curve(side: int, bits: int, connectivity: int = 8, reach: int = 1) -> np.ndarray:
    """A digital neuron's firing probability at each probability `P` that a cell is lit."""
    p = np.broadcast_to(P[:, None, None], (len(P), side, side))
    return np.asarray(firing_probability(jax.random.key(0), p, bits=bits, connectivity=connectivity, reach=reach))


def analog_curve(contrast: float, side: int = 5, bits: int = 1500) -> np.ndarray:
    """The same curve for a resistor grid, whose lit cells conduct `contrast` times as well as dark ones."""
    cells = bitstreams.encode(jax.random.key(0), np.broadcast_to(P[:, None, None], (len(P), side, side)), bits)
    threshold = threshold_between(*standard_patterns(side, side), contrast)
    return np.asarray(bitstreams.decode(analog_neuron(cells, contrast, threshold)))


def reproduce(study: Study) -> None:
    """Fit sigmoids to single neurons' firing curves, and train networks of them."""
    if study.wants("curves"):
        _paper_curves(study)
    if study.wants("steepness"):
        _steepness(study)
    if study.wants("best", "mnist"):
        run = study.train("best", PercolationConfig.preset("best"), "mnist")
        test, full = run.test_split(), run.config.option("bits")
        study.report(f"best: two stacked layers, {full} bits", "mnist", outcome(run), target="≥ 94%")
        shorter = [accuracy(run.network, run.params, test, bits=bits) for bits in STREAM_LENGTHS]
        lengths = ", ".join(map(str, STREAM_LENGTHS))
        study.report(f"the same at {lengths} bits", "mnist", ", ".join(map(percent, shorter)))
        points = (*STREAM_LENGTHS, full), (*shorter, run.metrics["test_accuracy"])
        figure = curves({"": points}, xscale="log", xlabel="bits in a stream", ylabel="test accuracy")
        study.draw("stream_length", figure)
    if study.wants("one-layer", "mnist"):
        run = study.train("one-layer", PercolationConfig.preset("one-layer"), "mnist")
        study.report("one layer", "mnist", outcome(run))
    if study.wants("frozen", "mnist"):
        study.report_random_optics(study.train("best", PercolationConfig.preset("best"), "mnist"), "mnist")


def _paper_curves(study: Study) -> None:
    figure, axes = panels(2, size=(5.2, 4))
    measured = {
        "16², 8-connected, 100,000 bits": digital_curve(16, 100_000),
        "5², analog at 14:1, 1,500 bits": analog_curve(14.0),
    }
    for ax, (name, firing) in zip(axes, measured.items(), strict=True):
        a, b = fit_sigmoid(P, firing)
        lines = {"simulated": (P, firing), f"our fit: a = {a:.1f}, b = {b:.1f}": (P, expit(-a * P - b))}
        ours, paper = f"a = {a:.1f}, b = {b:.1f}", ""
        if ax is axes[1]:
            paper = f"a = {PAPER_A}, b = {PAPER_B}"
            lines[f"the paper's fit: {paper}"] = P, expit(-PAPER_A * P - PAPER_B)
            ours += f": the paper's device is {PAPER_A / a:.2f}× as steep"
            ours += f", with its midpoint at {-PAPER_B / PAPER_A:.2f}, not {-b / a:.2f}"
        draw_curves(ax, lines, xlabel="probability that a cell is lit", ylabel="firing probability", title=name)
        study.report(f"sigmoid fit, {name}", "", ours, paper=paper)
    study.draw("curves", figure)
    candidates = np.random.default_rng(0).random((100, 16, 16)) < 0.41
    spanning = next(lit for lit in candidates if connected_to_both(lit, connectivity=8).any())
    study.draw("spanning_path", grids(spanning[None], 8))


def _steepness(study: Study) -> None:
    sweeps: dict[str, dict[float, np.ndarray]] = {
        "side (8-connected)": {side: digital_curve(side, 4096) for side in (4, 8, 16, 32)},
        "reach (16², 8-connected)": {reach: digital_curve(16, 4096, reach=reach) for reach in (1, 2, 3)},
        "contrast (5², analog)": {contrast: analog_curve(contrast) for contrast in (2.0, 5.0, 14.0, 50.0, 300.0)},
    }
    figure, axes = panels(3)
    for ax, (name, by_value) in zip(axes, sweeps.items(), strict=True):
        steepness = [-fit_sigmoid(P, firing)[0] for firing in by_value.values()]
        xscale = "log" if "contrast" in name else "linear"
        draw_curves(ax, {"": (list(by_value), steepness)}, xlabel=name, ylabel="steepness, −a", xscale=xscale)
        values = ", ".join(f"{value:g}" for value in by_value)
        study.report(f"−a at {name} of {values}", "", ", ".join(f"{s:.1f}" for s in steepness))
    study.draw("steepness", figure)
