"""Training a light-field network on hardware: by functional learning, or by a baseline with as many captures."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, PyTree
from matplotlib.figure import Figure

from optisim.data import Split
from optisim.hardware.camera import REGISTRATION
from optisim.hardware.simulated import SimulatedRig
from optisim.layers.conditions import StandIn
from optisim.learning.batches import in_batches
from optisim.learning.capture_plan import EXPOSURE_FRAMES, capture_budget, plan_captures, validation_images
from optisim.learning.drivers import surrogate_for
from optisim.learning.functional import Learnt, validate_on
from optisim.learning.network import STATISTICS, Metrics
from optisim.learning.trainer import Trained, Trainer
from optisim.systems.lightfield import baselines, pictures
from optisim.systems.lightfield.stages import OPTICS, finished, hidden

COSINE_IMAGES = 1000


def train_on_hardware(trainer: Trainer, start: PyTree) -> Trained:
    """Train from `start` by the configured `method`, and measure the result on the hardware."""
    network, data, camera = trainer.network, trainer.data, trainer.cameras[OPTICS]
    config: Any = network.config
    surrogate, layers = surrogate_for(network, OPTICS, start), config.layers
    budget, shuffled = (
        capture_budget(config, surrogate, layers),
        np.random.default_rng(config.seed).permutation(data.train.size),
    )
    validation = validation_images(config, budget, layers)
    sample = data.train.take(shuffled[: config.fine_tune_frames or budget // (3 * max(1, layers - 1))])
    # For the example picture, and with several layers for the statistics and for validating once more.
    set_apart = layers + (layers - 1) * sample.size + layers * validation * (layers > 1)

    def validate(params: PyTree) -> dict[str, float]:
        return validate_on(trainer.hardware("validation"), network, params, data.validation, validation)

    model: StandIn | None
    if config.method in baselines.METHODS:
        plan = plan_captures(config, surrogate, layers, set_apart + camera.frames_taken(REGISTRATION))
        shown = data.train.inputs[shuffled[:EXPOSURE_FRAMES]].reshape(-1, *camera.hardware.input_shape)
        camera.check_exposure(shown, start["controls"][0])
        trained, model = baselines.METHODS[config.method](trainer, start, plan.frames * sum(plan.settings))
        trained, metrics = {name: trained[name] for name in start}, {}
    else:
        learnt = trainer.learn_functionally(start, set_apart=set_apart, warm_up_share=config.method == "calibrated")
        trained, model, metrics = learnt.params, learnt.surrogates()[OPTICS], dict(learnt.metrics)
        trained = _fine_tune_last_layer(trainer, learnt, sample) if layers > 1 else trained

    params = finished(network, camera.stand_in("statistics"), sample.inputs, trained)
    if config.method in baselines.METHODS or layers > 1:
        trainer.checkpoints.histories["deployed"] = [validate(params) | {"captures": camera.frames_taken()}]
    captured = network.calls(params, sample.inputs[:1], trainer.hardware("example"))
    if model is None:
        return Trained(params, trainer.hardware_metrics(params, None))
    believed = finished(network, model, sample.inputs, trained)
    metrics |= trainer.hardware_metrics(believed, {OPTICS: model})
    if isinstance(camera.hardware, SimulatedRig) and config.method not in baselines.METHODS:
        points = {"gradient_cosine": trained, "gradient_cosine_at_start": start}
        metrics |= _gradient_cosines(trainer, camera.hardware, model, points, data.train.take(shuffled[:COSINE_IMAGES]))

    def layer_outputs() -> Figure:
        return pictures.layer_outputs(network.calls(believed, sample.inputs[:1], {OPTICS: model}), captured)

    return Trained(params, metrics, {"layer_outputs": layer_outputs})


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

    rate = network.config.learning_rate / 10
    return trainer.solve(
        params,
        network=network.changed(model=network.model.clone(last_layer_only=True)),
        stand_ins=(learnt.noisy_surrogates, learnt.constants.stand_ins),
        floor=learnt.constants.floor,
        changes={"epochs": 1, "learning_rate": rate, "schedule": "cosine"},
        optimiser=optax.adam(rate),
        data=Split(shown, np.concatenate([sample.targets, data.train.targets])),
        validate=lambda params: {},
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
