"""Training a light-field network on hardware: by functional learning, or by a baseline with as many captures."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, PyTree

from optisim.data import Split
from optisim.hardware.simulated import SimulatedRig
from optisim.layers.conditions import StandIn
from optisim.learning.batches import in_batches
from optisim.learning.functional import EXPOSURE_FRAMES, Learnt, validate_on
from optisim.learning.network import STATISTICS, Metrics
from optisim.learning.trainer import Trained, Trainer
from optisim.systems.lightfield import baselines, pictures
from optisim.systems.lightfield.stages import OPTICS, finished, hidden

COSINE_IMAGES = 1000


def train_on_hardware(trainer: Trainer, start: PyTree) -> Trained:
    """Train from `start` by the configured `method`, and measure the result on the hardware."""
    network, data, camera = trainer.network, trainer.data, trainer.cameras[OPTICS]
    config: Any = network.config
    sample = data.train.take(np.random.default_rng(config.seed).permutation(data.train.size)[: config.fine_tune_frames])
    model: StandIn | None
    if config.method == "functional":
        learnt = trainer.learn_functionally(start)
        trained, model = learnt.params, learnt.surrogates()[OPTICS]
        trained = _fine_tune_last_layer(trainer, learnt, sample) if config.layers > 1 else trained
    else:
        camera.check_exposure(
            sample.inputs[:EXPOSURE_FRAMES].reshape(-1, *camera.hardware.input_shape), start["controls"][0]
        )
        trained, model = baselines.METHODS[config.method](trainer, start)
        trained = {name: trained[name] for name in start}

    params = finished(network, camera.stand_in("statistics"), sample.inputs, trained)
    if config.method != "functional":
        measured = validate_on(trainer.cameras, "validation", network, trained, data.validation)
        trainer.checkpoints.histories["deployed"] = [measured | {"captures": camera.frames_taken()}]
    captured = network.calls(params, sample.inputs[:1], {OPTICS: camera.stand_in("example")})
    if model is None:
        return Trained(params, trainer.hardware_metrics(params, None))
    believed = finished(network, model, sample.inputs, trained)
    metrics = trainer.hardware_metrics(believed, {OPTICS: model})
    if isinstance(camera.hardware, SimulatedRig) and config.method == "functional":
        points = {"gradient_cosine": trained, "gradient_cosine_at_start": start}
        metrics |= _gradient_cosines(trainer, camera.hardware, model, points, sample.take(slice(COSINE_IMAGES)))
    predicted = network.calls(believed, sample.inputs[:1], {OPTICS: model})
    return Trained(params, metrics, {"layer_outputs": partial(pictures.layer_outputs, predicted, captured)})


def _fine_tune_last_layer(trainer: Trainer, learnt: Learnt, sample: Split) -> PyTree:
    """Freeze the earlier layers, and train the last on their captured outputs plus the surrogate's predictions."""
    network, data, params, model = trainer.network, trainer.data, learnt.params, learnt.surrogates()[OPTICS]
    real = np.asarray(hidden(network, params, trainer.cameras[OPTICS].stand_in("statistics"), sample.inputs)[0])
    same, statistics = hidden(network, params, model, sample.inputs)
    settled = params | {STATISTICS: statistics}
    predicted = in_batches(lambda images: hidden(network, settled, model, images)[0], data.train.inputs, 2000)
    # Add to each prediction the surrogate's residual on a randomly chosen captured image.
    errors = (real - np.asarray(same))[
        np.random.default_rng(network.config.seed).integers(len(real), size=len(predicted))
    ]
    shown = np.concatenate([real, np.clip(predicted + errors, 0, 1)])

    def validate(params: PyTree) -> dict[str, float]:
        measured = validate_on(trainer.cameras, "validation", network, params, data.validation)
        return {name.removeprefix("validation_"): value for name, value in measured.items()}

    rate = network.config.learning_rate / 10
    return trainer.solve(
        params,
        network=network.changed(model=network.model.clone(last_layer_only=True)),
        stand_ins=(learnt.noisy_surrogates, learnt.constants.stand_ins),
        floor=learnt.constants.floor,
        changes={"epochs": 1, "learning_rate": rate, "schedule": "cosine"},
        optimiser=optax.adam(rate),
        data=Split(shown, np.concatenate([sample.targets, data.train.targets])),
        validate=validate,
        stage="fine-tune",
    )


def _gradient_cosines(
    trainer: Trainer, rig: SimulatedRig, model: StandIn, points: dict[str, PyTree], batch: Split
) -> Metrics:
    """The cosine similarity of the surrogate's gradient and the simulated rig's true one. It is only reported."""
    network = trainer.network

    def gradient(device: StandIn, params: PyTree, batch: Split) -> Array:
        def loss(controls: Array) -> Array:
            outputs = network.through({OPTICS: device}, params | {"controls": controls}, batch.inputs)
            return network.task.loss(network.config.loss_scale * outputs, batch.targets)

        return jax.grad(loss)(params["controls"])

    believed = jax.jit(partial(gradient, model))
    true = jax.jit(lambda faults, *arguments: gradient(partial(rig.expected, faults), *arguments))
    pairs = {name: (believed(params, batch), true(rig.faults, params, batch)) for name, params in points.items()}
    return {name: float(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b))) for name, (a, b) in pairs.items()}
