"""Non-negative isomorphic networks (Kirtas et al., 2023), and the optics that the paper leaves out."""

from typing import Any

from optisim.output.figures import curves
from optisim.runs.run import Run
from optisim.studies.draws import DrawnMetric
from optisim.studies.reproduce.study import Study, outcome, percent
from optisim.systems.nonnegative import NonNegativeConfig

DATA = ("fashion-mnist",)
PARTS = ("conversion", "scratch", "optics", "frozen")
AUTHORS = " (the authors' repository)"
CONVERTED = {"paper": ("≥ 88%", "86.34%" + AUTHORS), "cnn": ("≥ 90%", "87.75%" + AUTHORS), "rnn": ("", "")}
# activation, update, whether biases are rebalanced, the rate, our target, the authors' figure
FROM_SCRATCH = [
    ("sinusoidal", "multiplicative", True, 0.1, "≥ 85%", ""),
    ("sinusoidal", "clipped", True, 0.1, "", ""),
    ("sinusoidal", "multiplicative", False, 0.003, "", "84.24%"),
    ("sinusoidal", "clipped", False, 0.01, "", "83.80%"),
    ("sigmoid", "multiplicative", True, 0.1, "≥ 81%", ""),
    ("sigmoid", "clipped", True, 0.01, "", ""),
    ("sigmoid", "multiplicative", False, 0.003, "", "80.24%"),
    ("sigmoid", "clipped", False, 0.001, "", "78.14%"),
]
CNN_OPTICS: dict[str, dict[str, Any]] = {
    "8-bit attenuators of 20 dB": {"optics": "attenuators"},
    "the same, with detector noise of 0.1% of full scale": {"optics": "attenuators", "detector_noise": 1e-3},
    "ring banks' drop ports": {"optics": "drop-rings"},
}
NOISE = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def reproduce(study: Study) -> None:
    """Measure conversion, non-negative training from scratch, and accuracy on simulated optics."""
    (data,) = DATA

    def train(name: str, preset: str, **changes: Any) -> Run:
        return study.train(name, NonNegativeConfig.preset(preset, **changes), data)

    for preset, (target, theirs) in CONVERTED.items():
        if study.wants("conversion", data):
            run = train(preset, preset)
            name, metrics = run.config.option("architecture").upper(), run.metrics
            agreement, converted = percent(metrics["conversion_agreement"]), percent(metrics["converted_accuracy"])
            study.report(f"{name}: same class after conversion", data, agreement, target="≥ 99.98%")
            study.report(f"{name}: converted, in exact arithmetic", data, converted, target=target, paper=theirs)
            ours = f"{outcome(run)}; the shift costs up to {metrics['largest_range_bits']:.1f} bits"
            study.report(f"{name}: then fine-tuned", data, ours)
    for activation, update, rebalance, rate, target, theirs in FROM_SCRATCH:
        if study.wants("scratch", data):
            words = [activation, update, "rebalanced" if rebalance else "plain"]
            changes = {"activation": activation, "update": update, "rebalance": rebalance, "outer_rate": rate}
            run, paper = train("-".join(words), "scratch", **changes), theirs and theirs + AUTHORS
            study.report(f"from scratch: {', '.join(words)}", data, outcome(run), target=target, paper=paper)
    if study.wants("optics", data):
        _on_optics(study, train("paper", "paper"))
        cnn = train("cnn", "cnn")
        for name, optics in CNN_OPTICS.items():
            study.report(f"CNN on simulated optics: {name}", data, percent(cnn.evaluate(**optics)["test_accuracy"]))
    if study.wants("frozen", data):
        study.report_random_optics(train("cnn", "cnn"), data)


def _on_optics(study: Study, run: Run) -> None:
    test, against_noise = run.test_split(), {}
    for optics, name in (
        ("balanced-rings", "signed, balanced rings"),
        ("drop-rings", "non-negative, drop ports"),
        ("attenuators", "non-negative, attenuators"),
    ):
        network = run.network.changed(overrides={"optics": optics})
        measured, cost = DrawnMetric(network, run.params, test), network.model.measurements(network, run.params, test)
        quiet, *noisy = (float(measured(run.config.test_key[None], detector_noise=noise)[0]) for noise in (0, *NOISE))
        ours = f"{percent(quiet)}; {cost['optical_multiplications']:,} weights, {cost['energy_pj'] / 1000:,.0f} nJ, "
        ours += f"{cost['latency_us']:.3g} µs (partly illustrative)"
        study.report(f"MLP on optics: {name}", DATA[0], ours)
        against_noise[name] = NOISE, noisy
    figure = curves(against_noise, xscale="log", xlabel="detector noise (share of full scale)", ylabel="test accuracy")
    study.draw("detector_noise", figure)
