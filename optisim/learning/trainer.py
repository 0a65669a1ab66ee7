"""The steps from which a model's stages of training are made."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset
from optisim.hardware.camera import Camera
from optisim.hardware.simulated import SimulatedRig
from optisim.layers.conditions import StandIn
from optisim.learning.batches import in_batches
from optisim.learning.cameras import Earlier, earlier_run, open_cameras, views_of
from optisim.learning.checkpoint import Checkpoints
from optisim.learning.functional import Learnt, frames_taken, learn_functionally
from optisim.learning.loop import Problem, Training
from optisim.learning.network import STATISTICS, Metrics, Network
from optisim.learning.objective import Constants, StandIns, objective

SAMPLE_IMAGES = 2000


class Trained(NamedTuple):
    """The result of training, which `Model.stages` returns.

    Attributes:
      params: the trained parameters, as the run saves them.
      metrics: further entries for `metrics.json`, which only training can measure.
      pictures: functions that draw further figures, by name.
    """

    params: PyTree
    metrics: Mapping[str, Any] = {}
    pictures: Mapping[str, Callable[[], Figure]] = {}


@dataclass(frozen=True, eq=False)
class Trainer:
    """Sets up and runs stages of gradient descent for one network and its data. `Model.stages` is given one.

    `trainer.solve(params, stage=name)` runs a stage. Each is saved under its name after every epoch, so on resuming a
    finished stage returns at once.

    Attributes:
      network: the model with its task, settings and any hardware.
      data: the training, validation and test splits.
      checkpoints: where the stages are saved.
      optimiser: maps a learning rate to the model's optax transformation.
      constrain: projects the trained parameters onto their bounds after each step.
    """

    network: Network
    data: Dataset
    checkpoints: Checkpoints
    optimiser: Callable[[float], optax.GradientTransformation]
    constrain: Callable[[PyTree], PyTree]

    @property
    def folder(self) -> Path | None:
        """The run's, if it has one."""
        return self.checkpoints.folder and self.checkpoints.folder.parent

    @cached_property
    def earlier(self) -> Earlier:
        """What the run of `surrogate_from` learnt of the hardware."""
        return earlier_run(self.network, self.folder)

    @cached_property
    def cameras(self) -> dict[str, Camera]:
        """For each of the optics that are hardware, the camera that keeps the run's captures."""
        return open_cameras(self.network, self.folder, self.earlier)

    def hardware(self, name: str) -> dict[str, StandIn]:
        """Stand-ins that run the hardware, and keep their captures under this name."""
        return {label: camera.stand_in(name) for label, camera in self.cameras.items()}

    @cached_property
    def sample(self) -> np.ndarray:
        """Some training inputs, the same for every seed."""
        return self.data.train.inputs[np.random.default_rng(0).permutation(self.data.train.size)[:SAMPLE_IMAGES]]

    def problem(
        self,
        params: PyTree,
        *,
        network: Network | None = None,
        stand_ins: tuple[StandIns, PyTree] | None = None,
        build: Callable[[PyTree], PyTree] = lambda trained: trained,
        finish: Callable[[PyTree], PyTree] = lambda params: params,
        shift_pixels: float | None = None,
        floor: Any = None,
        changes: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Problem:
        """One stage of gradient descent on the task, starting from `params`.

        Args:
          network: to train in place of the run's, such as its digital version.
          stand_ins: a function that gives each step's replacements for some optics, and the constants that it takes.
          build: maps the trained parameters to the model's.
          finish: adds to the parameters before they are validated and returned.
          shift_pixels: the largest random translation of the images; by default the run's.
          floor: light levels below which the last passes through optics are penalised; by default from `keep_light`.
          changes: overrides of the run's `Training` settings, such as `epochs`.
          **options: replace fields of the `Problem`, such as `stage`, `data`, `validate` and `optimiser`.
        """
        network = network or self.network
        config, (trained, others) = network.config, network.split(params)
        training = config.part(Training).replace(**changes or {})
        if floor is None and (keep_light := config.option("keep_light")) and not stand_ins:
            floor = keep_light * network.calls(params, self.sample[:256])[-1].level[None]
        shift_pixels = config.option("shift_pixels") if shift_pixels is None else shift_pixels

        def complete(trained: PyTree, statistics: PyTree) -> PyTree:
            return finish(build(trained) | others | ({STATISTICS: statistics} if statistics else {}))

        fields: dict[str, Any] = {
            "loss": objective(network, stand_ins[0] if stand_ins else None, shift_pixels, build),
            "data": self.data.train,
            "validate": partial(network.validate, split=self.data.validation),
            "tables": Constants.of(network, params, floor=floor, stand_ins=stand_ins and stand_ins[1]),
            "optimiser": self.optimiser(training.learning_rate),
            "project": self.constrain,
            "keep_order": any(optics.keeps_order for optics in network.optics.values()),
        }
        return Problem(
            params=trained, training=training, statistics=others.get(STATISTICS), complete=complete, **fields | options
        )

    def solve(self, params: PyTree, **options: Any) -> PyTree:
        """Run the stage that `problem(params, **options)` describes, and return the trained parameters."""
        return self.problem(params, **options).solve(self.checkpoints)

    def learn_functionally(self, params: PyTree, *, set_apart: int = 0, warm_up_share: float = 0.0) -> Learnt:
        """Train through surrogates of the hardware, which are fitted along the way.

        Args:
          set_apart: frames of the budget to leave for later stages.
          warm_up_share: the share of the probes that come before the controls train, in place of the surrogate's own.
        """
        network, config = self.network, self.network.config

        def constrain(params: PyTree) -> PyTree:
            return network.each_optics("constrain_on_hardware", self.constrain(params), only=self.cameras)

        steps = self.optimiser(config.learning_rate * config.option("control_rate", 1)), constrain
        setting = network, params, self.data, self.cameras, self.checkpoints
        return learn_functionally(*setting, *steps, self.earlier[0], set_apart, warm_up_share)

    def hardware_metrics(self, params: PyTree, surrogates: Mapping[str, StandIn] | None) -> Metrics:
        """The captures so far, the cameras' poses, and the test results that `surrogates` predict."""
        network, test, believed = self.network, self.data.test, {}
        if surrogates is not None:
            predict = jax.jit(partial(network.through, surrogates, params))
            outputs = in_batches(predict, test.inputs, network.images_at_once)
            believed = network.measure(outputs, test.targets, "surrogate_")
        for label, view in views_of(self.cameras).items():
            prefix = f"{label}_camera_" if len(self.cameras) > 1 else "camera_"
            believed |= {prefix + name: value for name, value in view.found["camera"].items()}
        return believed | {"captures": frames_taken(self.cameras)}

    @property
    def true_optics(self) -> tuple[StandIns, PyTree]:
        """Stand-ins that expose simulated rigs' hidden physics, and so their exact gradient. Real rigs have none."""
        rigs = {label: rig for label, rig in self.network.drivers.items() if isinstance(rig, SimulatedRig)}

        def stand_ins(faults: PyTree, *_: Any) -> dict[str, StandIn]:
            return {label: partial(rig.expected, faults[label]) for label, rig in rigs.items()}

        return stand_ins, {label: rig.faults for label, rig in rigs.items()}
