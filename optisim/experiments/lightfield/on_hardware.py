"""Training a light-field network on hardware: by functional learning, or by a baseline with as many captures."""

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from optisim.data import Dataset, Split
from optisim.experiments.lightfield import baselines
from optisim.experiments.recipe import Metrics
from optisim.hardware.simulated import SimulatedRig
from optisim.layers.device import Device
from optisim.learning.functional import EXPOSURE_FRAMES, FunctionalLearner, gradient_cosine, validate_on
from optisim.learning.loop import Step, Training, fit
from optisim.learning.objectives import in_batches
from optisim.learning.surrogates import Surrogate
from optisim.learning.surrogates.fnn import FnnSurrogate
from optisim.learning.surrogates.loose import LooseSurrogate
from optisim.learning.surrogates.panels import PanelSurrogate
from optisim.runs.checkpoint import Checkpoints

if TYPE_CHECKING:
    from optisim.experiments.lightfield.recipe import LightFieldRecipe

COSINE_IMAGES = 1000


def train_on_hardware(recipe: "LightFieldRecipe", data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
    config, camera = recipe.config, recipe.open_camera(checkpoints)
    sample = data.train.take(np.random.default_rng(config.seed).permutation(data.train.size)[: config.fine_tune_frames])
    initial = recipe.initial_params(data)
    model: Device | None
    if config.method == "functional":
        learner = FunctionalLearner(recipe.task, _surrogate(recipe), camera, config, config.keep_light)
        network, fitted = learner.train(initial, recipe.nominal, data, checkpoints)
        model = partial(learner.predict, fitted.z, fitted.tables)
        if config.layers > 1:
            network = _fine_tune_last_layer(recipe, learner, fitted, network, sample, data, checkpoints)
    else:
        camera.check_exposure(
            sample.inputs[:EXPOSURE_FRAMES].reshape(-1, *recipe.shapes.input_shape), initial["controls"][0]
        )
        network, model = baselines.METHODS[config.method](recipe, initial, data, checkpoints)

    params = recipe.with_statistics(network, camera.device("statistics"), sample.inputs)
    if config.method != "functional":
        measured = validate_on(
            camera.device("validation"), recipe.task, network, data.validation, config.validation_frames
        )
        checkpoints.histories["deployed"] = [measured | {"captures": camera.frames_taken()}]
    metrics: Metrics = {}
    captured = recipe.layer_frames(camera.device("example"), params, sample.inputs[:1])
    if model is not None:
        believed = recipe.with_statistics(network, model, sample.inputs)
        recipe.example = recipe.layer_frames(model, believed, sample.inputs[:1]), captured
        scores = in_batches(partial(recipe.scores_through, model, believed), data.test.inputs, 2000)
        metrics |= {
            f"surrogate_{name}": value for name, value in recipe.task.measure(scores, data.test.targets).items()
        }
        if isinstance(recipe.hardware, SimulatedRig) and config.method == "functional":
            metrics |= _gradient_cosines(recipe, recipe.hardware, model, initial, network, sample)
    return params, metrics | {"captures": camera.frames_taken()}


def _surrogate(recipe: "LightFieldRecipe") -> Surrogate:
    config = recipe.config
    if config.surrogate == "fnn":
        return FnnSurrogate(config.image_side, recipe.colours, config.panels, config.cnn_depth, config.cnn_width)
    if config.panels:
        return PanelSurrogate(config.bench, recipe.colours, config.panels)
    return LooseSurrogate(config.bench, recipe.colours, recipe.neuron_um)


def _fine_tune_last_layer(
    recipe: "LightFieldRecipe",
    learner: FunctionalLearner,
    fitted: Any,
    network: PyTree,
    sample: Split,
    data: Dataset,
    checkpoints: Checkpoints,
) -> PyTree:
    """Freeze the earlier layers, and train the last on what they really give, with predictions to fill out."""
    config, task, camera = recipe.config, recipe.task, learner.camera
    real = np.asarray(task.hidden(network, camera.device("statistics"), sample.inputs)[0])
    model = partial(learner.predict, fitted.z, fitted.tables)
    same, statistics = task.hidden(network, model, sample.inputs)
    predicted = in_batches(lambda images: task.hidden(network, model, images, statistics)[0], data.train.inputs, 2000)
    # Each prediction takes on the error that the surrogate made for some captured image.
    errors = (real - np.asarray(same))[np.random.default_rng(config.seed).integers(len(real), size=len(predicted))]
    mixed = Split(
        np.concatenate([real, np.clip(predicted + errors, 0, 1)]), np.concatenate([sample.targets, data.train.targets])
    )

    def loss(params: PyTree, device: Device, batch: Split, step: Step) -> tuple[Array, Array]:
        return task.last_layer_loss(params, device, batch)[:2]

    def validate(params: PyTree) -> dict[str, float]:
        measured = validate_on(camera.device("validation"), task, params, data.validation, config.validation_frames)
        return {name.removeprefix("validation_"): value for name, value in measured.items()}

    training = Training(
        seed=config.seed, epochs=1, batch_size=config.batch_size, learning_rate=config.learning_rate / 10
    )
    options: dict[str, Any] = {
        "tables": fitted,
        "project": task.project,
        "checkpoints": checkpoints,
        "stage": "fine-tune",
    }
    return fit(learner.through_surrogate(loss), network, mixed, training, validate=validate, **options)


def _gradient_cosines(
    recipe: "LightFieldRecipe", rig: SimulatedRig, model: Device, initial: PyTree, network: PyTree, sample: Split
) -> Metrics:
    """How well the surrogate's gradient of the loss points along the simulated rig's true one. Only reported."""

    def loss(controls: Array, params: PyTree, device: Device, batch: Split) -> Array:
        return recipe.task.judge(
            recipe.task.outputs(params | {"controls": controls}, device, batch.inputs), batch.targets
        )[0]

    believed = jax.jit(lambda params, batch: jax.grad(loss)(params["controls"], params, model, batch))
    true = jax.jit(
        lambda faults, params, batch: jax.grad(loss)(params["controls"], params, rig.true_device(faults), batch)
    )
    batch = sample.take(slice(COSINE_IMAGES))
    points = {"gradient_cosine": network, "gradient_cosine_at_start": initial}
    return {
        name: gradient_cosine(believed(params, batch), true(rig.faults, params, batch))
        for name, params in points.items()
    }
