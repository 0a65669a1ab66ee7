"""A light-field network's presets, and building it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jaxtyping import PyTree

from optisim.data import DataSpec
from optisim.memory import require_memory
from optisim.systems.lightfield.model import LightFieldModel
from optisim.systems.lightfield.optics import LightFieldOptics
from optisim.systems.lightfield.placement import place_neurons
from optisim.systems.lightfield.settings import LightFieldSettings
from optisim.tasks import Depth, Recognise, Task


@dataclass(frozen=True, kw_only=True)
class LightFieldConfig(LightFieldSettings):
    """Liquid-crystal neurons between a display and a camera."""

    system = "lightfield"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 8, "batch_size": 100, "learning_rate": 0.03},
        "paper": {
            "epochs": 16,
            "batch_size": 300,
            "learning_rate": 0.06,
            "sharpen": 1.4,
            "control_rate": 0.5,
            "control_steps": 100,
            "surrogate_steps": 60,
        },
        "two-layer": {
            "layers": 2,
            "epochs": 14,
            "batch_size": 200,
            "learning_rate": 0.02,
            "control_steps": 480,
            "surrogate_steps": 100,
        },
        "recognition": {
            "task": "recognise",
            "colour": True,
            "epochs": 6,
            "batch_size": 500,
            "learning_rate": 0.06,
        },
        "cifar": {
            "layers": 3,
            "colour": True,
            "epochs": 5,
            "batch_size": 250,
            "learning_rate": 0.02,
            "logit_scale": 10.0,
            "start_open": 0.05,
            "train_layout": False,
            "keep_light": 0.05,
        },
        "depth": {
            "task": "depth",
            "data": "synthetic-depth",
            "layers": 4,
            "colour": True,
            "image_side": 16,
            "epochs": 20,
            "batch_size": 100,
            "learning_rate": 0.03,
        },
    }

    def optics(self, colours: int = 1, neuron_um: np.ndarray | None = None) -> LightFieldOptics:
        """The liquid-crystal array as a layer for any model, from a display to a camera.

        In each colour channel, frames = inputs @ T(controls), where T holds the light of each ray from a display pixel
        to a camera pixel after the cells that it crosses.

        Args:
          colours: 1 for grey images, or 3 for RGB, in which each channel has its own cells.
          neuron_um: (neurons, 3) positions (x, y, z) in µm, for an irregular `array`; by default its own.

        Returns:
          `Optics` from intensities of shape (batch, image_side, image_side) to frames of the same shape. With 3
          colours, both have a last axis of 3.
        """
        rng = np.random.default_rng(self.seed)
        neuron_um = place_neurons(self, rng) if neuron_um is None else neuron_um
        dead = rng.permutation(len(neuron_um)) < round(self.dead_fraction * len(neuron_um))
        return LightFieldOptics(self, colours, neuron_um, dead)

    def build_model(self, spec: DataSpec, params: PyTree = None) -> LightFieldModel:
        classes = {"classify": len(spec.class_names), "recognise": 2, "depth": 0}[self.task]
        require_memory(
            50.0 * self.image_side**4, f"a light field of {self.image_side}² cells a plane", "lower image_side"
        )
        optics = self.optics(spec.image_shape[2], params and params["neuron_um"])
        return LightFieldModel(optics, classes)

    def build_task(self) -> Task:
        others = {"recognise": Recognise(self.target_class, self.target_weight), "depth": Depth()}
        return others.get(self.task) or super().build_task()

    def traced_settings(self) -> tuple[str, ...]:
        # The seed also chooses which neurons are dead.
        return *(() if self.dead_fraction else ("seed",)), "learning_rate", "keep_light", "start_spread"

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.task == "depth" else self.logit_scale * (self.sharpen if self.hardware else 1)
