"""What the recipes share that can train on black-box hardware."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.data import Dataset, Split
from optisim.errors import OptisimError
from optisim.experiments.recipe import Config, Metrics, Need, Recipe, accuracy
from optisim.hardware.camera import Camera
from optisim.hardware.protocol import SIMULATED, Hardware, Shapes, check_driver, load_driver
from optisim.hardware.simulated import SimulatedRig
from optisim.layers.device import Device
from optisim.learning.functional import FunctionalLearner, FunctionalTraining
from optisim.learning.loop import Step, Training, fit
from optisim.learning.objectives import cross_entropy, in_batches
from optisim.learning.surrogates import Surrogate
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import setting

IMAGES_PER_PASS = 1024


@dataclass(frozen=True, kw_only=True)
class BenchConfig(Config, FunctionalTraining):
    hardware: str = setting("", "train on hardware: simulated, or module:factory for your own")
    rig_seed: int = setting(0, "simulated rig: draws its faults", at_least=0)
    severity: float = setting(1.0, "simulated rig: size of its faults; 1 is mild and 3 harsh", at_least=0, at_most=6)

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        yield "rig_seed severity", self.hardware == SIMULATED, "hardware is simulated"
        yield " ".join(FunctionalTraining.HARDWARE_ONLY), self.hardware, "there is hardware"


B = TypeVar("B", bound=BenchConfig)


class BenchRecipe(Recipe[B]):
    """With hardware, every score is measured on it. Without, scores come from the simulator."""

    shapes: Shapes
    hardware: Hardware | None = None
    also_on_hardware: tuple[str, ...] = ()
    camera: Camera  # keeps the captures of a training run

    @abstractmethod
    def simulated_rig(self) -> SimulatedRig: ...

    @property
    def test_key(self) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self.config.seed), 2**31)

    def simulated_scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        """With the imperfections that the settings switch on, in one draw that training never met."""
        scores = self.program("scores", partial(self.perturbed, errors=self.errors))
        return in_batches(partial(scores, params, self.tables, key=self.test_key), images, self.images_at_once)

    @abstractmethod
    def scores_through(self, device: Device, params: PyTree, images: np.ndarray) -> np.ndarray: ...

    def connect(self, hardware: Hardware | str | None) -> None:
        if hardware == SIMULATED or (hardware is None and self.config.hardware == SIMULATED):
            hardware = self.simulated_rig()
        elif isinstance(hardware, str):
            hardware = load_driver(hardware)
        if hardware is not None:
            for name, fault in self.imperfections().items():
                if self.errors[name] != fault.off and name not in self.also_on_hardware:
                    raise OptisimError(f"{name} is an imperfection of the simulator, and has no effect on hardware")
            check_driver(hardware, self.shapes)
        self.hardware = hardware

    def open_camera(self, checkpoints: Checkpoints) -> Camera:
        assert self.hardware is not None
        self.camera = Camera(self.hardware, checkpoints.folder and checkpoints.folder.with_name("captures"))
        return self.camera

    def scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        if self.hardware is not None:
            return self.captured_scores(Camera(self.hardware).device("scores"), params, images)
        if self.config.hardware:
            raise OptisimError(f"this run is measured on the hardware {self.config.hardware!r}: pass --hardware again")
        return self.simulated_scores(params, images)

    def final_scores(self, params: PyTree, test: Split) -> np.ndarray:
        if self.hardware is None:
            return self.simulated_scores(params, test.inputs)
        return self.captured_scores(self.camera.device("test"), params, test.inputs)

    def captured_scores(self, device: Device, params: PyTree, images: np.ndarray) -> np.ndarray:
        # Unlike `in_batches` this does not pad the last pass, which would spend captures.
        starts = range(0, len(images), IMAGES_PER_PASS)
        return np.concatenate([self.scores_through(device, params, images[i : i + IMAGES_PER_PASS]) for i in starts])


class OneLayerRecipe(BenchRecipe[B]):
    """A system whose hardware is one layer. It supplies its rig, its surrogate, a start and its electronics.

    It is its own `Network` for functional learning.
    """

    measured_once = ("surrogate_accuracy",)
    logit_scale = 1.0

    @abstractmethod
    def surrogate(self) -> Surrogate: ...

    @abstractmethod
    def start_on_hardware(self, data: Dataset, checkpoints: Checkpoints) -> PyTree:
        """The parameters that training on hardware starts from."""

    def outputs(self, params: PyTree, device: Device, images: Any) -> Any:
        return self.scores_through(device, params, images)

    def loss(self, params: PyTree, device: Device, batch: Split, step: Step) -> tuple[Array, Array]:
        return cross_entropy(
            self.logit_scale * self.outputs(params, device, batch.inputs), batch.targets, self.class_weights
        )

    def optimiser(self, learning_rate: float) -> optax.GradientTransformation:
        return optax.adam(learning_rate)

    def project(self, params: PyTree) -> PyTree:
        return params

    def learn_on_hardware(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        learner = FunctionalLearner(self, self.surrogate(), self.open_camera(checkpoints), self.config)
        params, fitted = learner.train(self.start_on_hardware(data, checkpoints), None, data, checkpoints)
        model = partial(learner.predict, fitted.z, fitted.tables)
        believed = in_batches(jax.jit(partial(self.outputs, params, model)), data.test.inputs, self.images_at_once)
        return params, {
            "surrogate_accuracy": accuracy(believed, data.test.targets),
            "captures": self.camera.frames_taken(),
        }

    def learn_with_true_gradient(self, params: PyTree, data: Dataset, checkpoints: Checkpoints) -> PyTree:
        """The ceiling for functional learning: as many steps, through the simulated rig's hidden optics."""
        rig, config = self.simulated_rig(), self.config
        images = config.control_steps * min(config.batch_size, data.train.size)
        epochs = max(1, round(config.epochs * images / data.train.size))
        return fit(
            lambda params, faults, batch, step: self.loss(params, rig.true_device(faults), batch, step),
            params,
            data.train,
            config.part(Training).replace(epochs=epochs),
            tables=rig.faults,
            validate=lambda params: {},
            optimiser=self.optimiser(config.learning_rate),
            project=self.project,
            checkpoints=checkpoints,
            stage="true-gradient",
        )

    def evaluate(self, params: PyTree, test: Split, scores: np.ndarray) -> Metrics:
        return super().evaluate(params, test, scores) | (
            {"test_captures": test.size} if self.hardware is not None else {}
        )
