"""The kernel-pruning paper (2023), on rings that interfere."""

from functools import cache

import numpy as np
from jaxtyping import PyTree

from optisim.layers.ring_chip import RingChip
from optisim.layers.weight_banks import REACHED
from optisim.learning.checkpoint import Checkpoints
from optisim.learning.model import trainer_for
from optisim.learning.network import Network
from optisim.output.figures import curves, draw_curves, panels
from optisim.runs.building import Given, network_for
from optisim.studies.reproduce.study import Study, accuracy, outcome, percent, trainer_of
from optisim.systems.microring import MicroringConfig
from optisim.systems.microring.pruning import kernel_counts

DATA = ("mnist",)
PARTS = ("pruning", "frozen", "calibration")
BITS = (2.0, 3.0, 4.3, 7.6, 10.96)
SPACINGS = (3.4, 5.0, 8.0)
BANKS = 1000


def reproduce(study: Study) -> None:
    """Measure accuracy and power against pruning and weight precision, and the error of calibration."""
    if study.wants("pruning", "mnist"):
        _pruning(study)
    if study.wants("frozen", "mnist"):
        # As long and as fast as the last stage of `paper`, but with no larger network to choose the kernels from.
        last_stage = {"kernels": (4,), "epochs": 18, "learning_rate": 0.018}
        run = study.train("frozen", MicroringConfig.preset("paper", freeze_controls=True, **last_stage), "mnist")
        study.report("4 frozen random kernels", "mnist", outcome(run))
    if study.wants("calibration"):
        _calibration(study)


def _pruning(study: Study) -> None:
    run = study.train("paper", MicroringConfig.preset("paper"), "mnist")
    trainer = trainer_of(run)
    model, data = run.network.model, trainer.data
    stages = list(model.pruning_stages(trainer))

    @cache
    def variant(**changes: object) -> Network:
        return network_for(run.config.replace(**changes), Given(), run.network.task, data.spec)

    def tested(params: PyTree, **changes: object) -> float:
        return accuracy(variant(**changes), params, data.test)

    counts = [sum(kernel_counts(after)) for _, after in stages]
    before, after = ([tested(stage[i]) for stage in stages] for i in (0, 1))
    power = [model.cost(run.network, params, {}).power_mw for _, params in stages]
    for count, first, second in zip(counts, before, after, strict=True):
        target, paper = {44: ("≥ 98.44%", "98.44%"), 4: ("", "17.62% before")}.get(count, ("", ""))
        ours = f"{percent(second)} ({percent(first)} before fine-tuning)"
        study.report(f"{count} kernels", "mnist", ours, target=target, paper=paper)
    paper = "96.79% in its text, 97.97% in its conclusion"
    study.report("4 kernels, fine-tuned on the banks", "mnist", outcome(run), target="≥ 97.7%", paper=paper)

    rounding = trainer_for(variant(weight_bits=4.3), data)
    coarse = model.problem_on_banks(rounding, stages[-1][1]).solve(Checkpoints(study.folder / "4.3-bits"))
    ours = percent(tested(coarse, weight_bits=4.3))
    study.report("4 kernels, 4.3 bits, trained for it", "mnist", ours, target="within 0.3 points", paper="a large loss")
    figure, axes = panels(2, size=(5.2, 4))
    for ax, scaled in zip(axes, (True, False), strict=True):
        by_bits = {
            f"{count} kernels": (BITS, [tested(params, weight_bits=bits, scale_weights=scaled) for bits in BITS])
            for count, (_, params) in zip(counts, stages, strict=True)
        }
        title = "scaled to the full range" if scaled else "not scaled"
        draw_curves(ax, by_bits, xlabel="weight precision (bits)", ylabel="test accuracy", title=title)
        for name, (_, accuracies) in by_bits.items():
            measure = f"{name} at {', '.join(map(str, BITS[2:]))} bits, {title}"
            study.report(measure, "mnist", ", ".join(map(percent, accuracies[2:])))
    study.report("power per kernel", "", f"{power[-1] / counts[-1]:.1f} mW", target="202.3 mW", paper="202.3 mW")
    study.draw("precision", figure)
    by_count = {"before fine-tuning": (counts, before), "after fine-tuning": (counts, after)}
    ylabel = "test accuracy on the banks"
    study.draw("pruning", curves(by_count, xlabel="kernels", ylabel=ylabel))
    study.draw("power", curves({"": (power, after)}, xlabel="power, the paper's terms (mW)", ylabel=ylabel))


def _calibration(study: Study) -> None:
    target = np.random.default_rng(0).uniform(-0.8, 0.8, (BANKS, 9))
    figure, axes = panels(len(SPACINGS))
    for ax, spacing in zip(axes, SPACINGS, strict=True):
        for programming in ("ring-by-ring", "joint"):
            chip = RingChip(channel_spacing=spacing, programming=programming, tuning_bits=24)  # type: ignore[arg-type]
            given = np.asarray(chip.program(target, chip.scatter_rad(BANKS)).weights)
            within = np.mean(np.abs(given - target).max(axis=1) <= REACHED)
            ours = f"{within:.1%} of banks within 5e-4; rms error {np.sqrt(np.mean((given - target) ** 2)):.1e}"
            goal = "99% of banks" if (spacing, programming) == (5.0, "joint") else ""
            study.report(f"{programming} programming, {spacing:g} linewidths", "", ours, target=goal)
            ax.plot(target[:200].ravel(), given[:200].ravel(), ".", markersize=2, label=programming)
        ax.set(xlabel="target weight", ylabel="weight given", title=f"{spacing:g} linewidths apart")
        ax.legend(markerscale=4)
    study.draw("calibration", figure)
