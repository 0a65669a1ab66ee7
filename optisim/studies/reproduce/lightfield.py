"""Functional learning of light-field networks (Huo et al., 2023), on simulated rigs."""

from typing import Any

from optisim.console import say
from optisim.learning.checkpoint import Checkpoints
from optisim.learning.model import hooks_of
from optisim.output.figures import against_captures, curves
from optisim.output.files import read_json
from optisim.runs.run import Run
from optisim.studies.reproduce.study import Study, accuracy, outcome, percent, trainer_of
from optisim.systems.lightfield import LightFieldConfig
from optisim.systems.lightfield.stages import problem_through

DATA = ("mnist", "cifar10")
PARTS = (
    "arrays",
    "bernoulli",
    "frozen",
    "two-layer",
    "cifar",
    "recognition",
    "recognition-weight",
    "depth",
    "functional",
    "harsh",
    "functional-two-layer",
    "functional-uniform",
    "fnn",
    "baselines",
)
HARSH = 3.0
ARRAYS = {"regular-2": "≥ 91.3%", "regular-3": "", "normal-3": "", "uniform": "≥ 90.5%"}
TARGET_WEIGHTS = (0.5, 0.7, 1.0, 1.4, 2.0)
DEAD_FRACTIONS = (0.2, 0.4, 0.6)
# The paper's FNN surrogate is slower, so it takes fewer steps. It keeps the simulator's logit_scale.
FNN_STEPS: dict[str, Any] = {"control_steps": 96, "sharpen": 1.0}
BASELINES = {
    "ideal": "",
    "calibrated": "23.50%",
    "finite-difference": "8.59%",
    "genetic": "14.06%",
    "physics-aware": "",
}


def reproduce(study: Study) -> None:
    """Train light-field networks in the simulator, by functional learning, and by the baselines."""

    def train(name: str, preset: str = "paper", data: str = "mnist", **changes: Any) -> Run:
        return study.train(name, LightFieldConfig.preset(preset, **changes), data)

    def on_rig(name: str, measure: str, target: str = "", paper: str = "", **changes: Any) -> Run:
        run = train(name, hardware="simulated", **changes)
        words = [outcome(run), f"{run.metrics['captures']:,} captures"]
        words += (
            [f"model predicts {percent(run.metrics['surrogate_accuracy'])}"]
            if "surrogate_accuracy" in run.metrics
            else []
        )
        words += [f"gradient cosine {run.metrics['gradient_cosine']:.2f}"] if "gradient_cosine" in run.metrics else []
        study.report(measure, "mnist", ", ".join(words), target=target, paper=paper and f"{paper} (real rig)")
        return run

    if study.wants("arrays", "mnist"):
        for array, target in ARRAYS.items():
            study.report(f"simulator, {array}", "mnist", outcome(train(array, array=array)), target=target)
    if study.wants("bernoulli", "mnist"):
        runs = [train("regular-2"), *(train(f"bernoulli-{share}", dead_fraction=share) for share in DEAD_FRACTIONS)]
        for share, run in zip((0, *DEAD_FRACTIONS), runs, strict=True):
            study.report(f"simulator, Bernoulli, {share:.0%} dead", "mnist", outcome(run))
        points = (0, *DEAD_FRACTIONS), [run.metrics["test_accuracy"] for run in runs]
        study.draw("bernoulli", curves({"": points}, xlabel="share of dead neurons", ylabel="test accuracy"))
    if study.wants("frozen", "mnist"):
        study.report("simulator, random frozen controls", "mnist", outcome(train("frozen", freeze_controls=True)))
    if study.wants("two-layer", "mnist"):
        study.report("simulator, two layers", "mnist", outcome(train("two-layer", "two-layer")), target="≥ 95.0%")
    if study.wants("cifar", "cifar10"):
        run = train("three-layer", "cifar", "cifar10")
        study.report("simulator, three layers, RGB", "cifar10", outcome(run), target="≥ 46%", paper="45.62% (real rig)")

    for data, name, target, paper in (
        ("mnist", "0", "≥ 98.1%", "98.12%"),
        ("cifar10", "airplane", "≥ 77.3%", "77.30%"),
    ):
        if study.wants("recognition", data):
            run = train("recognise", "recognition", data, target_class=name)
            ours = f"balanced {percent(run.metrics['test_balanced_accuracy'])}, plain {outcome(run)}"
            study.report(f"simulator, recognising '{name}'", data, ours, target=target, paper=f"{paper} (real rig)")
    if study.wants("recognition-weight", "cifar10"):
        for weight in TARGET_WEIGHTS:
            name = "recognise" if weight == 1 else f"recognise-{weight}"
            run = train(name, "recognition", "cifar10", target_class="airplane", target_weight=weight)
            ours = f"balanced {percent(run.metrics['validation_balanced_accuracy'])} on validation images"
            study.report(f"choosing target_weight: {weight}", "cifar10", ours)
    if study.wants("depth"):
        metrics = train("four-layer", "depth", "synthetic-depth").metrics
        ours = "error {test_depth_error:.4f}; the mean map's is {mean_map_depth_error:.4f}".format(**metrics)
        study.report("simulator, depth, four layers", "synthetic-depth", ours, target="half the mean map's")

    on_mild = {}
    if study.wants("functional", "mnist"):
        on_mild["functional"] = on_rig(
            "functional", "functional learning, mild simulated rig", "≥ 91.0%, cosine ≥ 0.9", "91.02%"
        )
    if study.wants("harsh", "mnist"):
        for seed in (1, 2, 3):
            on_rig(
                f"harsh-{seed}",
                f"functional learning, harsh simulated rig {seed}",
                "≥ 89.5%",
                severity=HARSH,
                rig_seed=seed,
            )
    if study.wants("functional-two-layer", "mnist"):
        on_rig("functional-two-layer", "functional learning, two layers", "≥ 94.35%", "94.35%", preset="two-layer")
    if study.wants("functional-uniform", "mnist"):
        run = on_rig(
            "functional-uniform",
            "functional learning, uniform array",
            "within 2 points of the next row",
            array="uniform",
        )
        study.report("that rig's true gradient", "mnist", percent(_with_true_gradient(run)))
    if study.wants("fnn", "mnist"):
        on_mild["paper's FNN"] = on_rig(
            "fnn",
            "functional learning with the paper's FNN",
            paper="90.78% with 102,400 captures",
            surrogate="fnn",
            **FNN_STEPS,
        )
    if study.wants("baselines", "mnist"):
        for method, paper in BASELINES.items():
            if method == "calibrated" and study.overrides.get("epochs", 2) < 2:
                say("skipping the calibrated baseline, which needs the captures of two epochs or more")
            else:
                on_mild[method] = on_rig(method, f"baseline: {method}", paper=paper, method=method)
    if on_mild:
        study.draw(
            "captures", against_captures({name: read_json(run.path / "history.json") for name, run in on_mild.items()})
        )


def _with_true_gradient(run: Run) -> float:
    """The accuracy on the run's simulated rig after training through its hidden optics: the ceiling."""
    trainer = trainer_of(run, Checkpoints(run.path.with_name(f"{run.path.name}-true-gradient")))
    problem = problem_through(trainer, hooks_of(run.network).start(trainer), trainer.true_optics)
    return accuracy(run.network, problem.solve(trainer.checkpoints), trainer.data.test)
