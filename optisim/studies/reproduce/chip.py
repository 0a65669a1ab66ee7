"""A transformer, a residual CNN and an LSTM on the default chip, and fine-tuned for its drift and converters."""

import flax.linen as nn
import jax

from optisim.layers.microring import convert
from optisim.runs.run import Run
from optisim.runs.training import fit
from optisim.studies.draws import DrawnMetric
from optisim.studies.reproduce.networks import LSTM, ResidualCNN, Transformer
from optisim.studies.reproduce.study import Study, percent

DATA = ("mnist",)
NETWORKS = {"transformer": Transformer(), "residual-cnn": ResidualCNN(), "lstm": LSTM()}
PARTS = tuple(NETWORKS)
ERRORS = {"temperature_k": 0.1, "input_bits": 6, "output_bits": 6}
DIGITAL, FINE_TUNING = {"epochs": 4, "learning_rate": 0.005}, {"epochs": 4, "batch_size": 50, "learning_rate": 0.002}
CHIPS = 32


def reproduce(study: Study) -> None:
    """Train each network digitally, convert it, and test it on one ideal chip and on many imperfect ones."""
    for name, model in NETWORKS.items():
        if study.wants(name, "mnist"):
            _convert(study, name, model)


def _convert(study: Study, name: str, model: nn.Module) -> None:
    def train(stage: str, model: object, **settings: object) -> Run:
        folder, settings = (
            study.folder / f"{name}-{stage}",
            {**settings, **(study.overrides if settings["epochs"] else {})},
        )
        return fit(model, study.sources["mnist"], out=folder, resume=True, pictures=study.pictures, **settings)  # type: ignore[arg-type]

    digital = train("digital", model, **DIGITAL)
    test = digital.test_split()
    converted = convert(model, digital.variables, test.inputs[:2])
    ideal, tuned = train("converted", converted, epochs=0), train("fine-tuned", converted, **FINE_TUNING, **ERRORS)

    def over_chips(run: Run) -> str:
        found = DrawnMetric(tuned.network, run.params, test)(jax.random.split(jax.random.key(0), CHIPS))
        return f"{percent(found.mean())}; the worst chip {percent(found.min())}"

    metrics = ideal.metrics
    optical, electronic = metrics["optical_multiplications"], metrics["digital_multiplications"]
    left = sum(layer.weights for layer in converted.layers if not layer.optical)
    errors = f"{CHIPS} chips with 0.1 K and 6 bits"
    cost = "{pj_per_multiplication:.3g} pJ a multiplication, {latency_us:.3g} µs, {area_mm2:.3g} mm²".format(**metrics)
    for measure, ours, target in (
        ("digital", percent(digital.metrics["test_accuracy"]), ""),
        (
            "multiplications",
            f"{optical:,} optical, {electronic:,} digital; {left} weights digital",
            "no weight digital",
        ),
        ("default chip", percent(metrics["test_accuracy"]), "within 0.5 point"),
        (f"{errors}, as converted", over_chips(ideal), ""),
        (f"{errors}, fine-tuned", over_chips(tuned), "within 1.5 points"),
        ("cost, partly illustrative", cost, ""),
    ):
        study.report(f"{name}: {measure}", "mnist", ours, target=target)
