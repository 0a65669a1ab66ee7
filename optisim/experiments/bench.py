"""What the recipes share that can train on black-box hardware."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from jaxtyping import PyTree

from optisim.data import Split
from optisim.errors import OptisimError
from optisim.experiments.recipe import Config, Recipe
from optisim.hardware.camera import Camera
from optisim.hardware.protocol import SIMULATED, Hardware, Shapes, check_driver, load_driver
from optisim.hardware.simulated import SimulatedRig
from optisim.layers.device import Device
from optisim.learning.functional import FunctionalTraining
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import setting

IMAGES_PER_PASS = 1024


@dataclass(frozen=True, kw_only=True)
class BenchConfig(Config, FunctionalTraining):
    hardware: str = setting("", "train on hardware: simulated, or module:factory for your own")
    rig_seed: int = setting(0, "simulated rig: draws its faults", at_least=0)
    severity: float = setting(1.0, "simulated rig: size of its faults; 1 is mild and 3 harsh", at_least=0, at_most=6)

    def check_effects(self) -> None:
        if self.hardware != SIMULATED:
            self.refuse_unused("rig_seed", "severity", unless="hardware is simulated")
        if not self.hardware:
            self.refuse_unused(*FunctionalTraining.HARDWARE_ONLY, unless="there is hardware")


B = TypeVar("B", bound=BenchConfig)


class BenchRecipe(Recipe[B]):
    """With hardware, every score is measured on it. Without, scores come from the simulator."""

    shapes: Shapes
    hardware: Hardware | None = None
    camera: Camera  # keeps the captures of a training run

    @abstractmethod
    def simulated_rig(self) -> SimulatedRig: ...

    @abstractmethod
    def simulated_scores(self, params: PyTree, images: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def scores_through(self, device: Device, params: PyTree, images: np.ndarray) -> np.ndarray: ...

    def connect(self, hardware: Hardware | str | None) -> None:
        if hardware == SIMULATED or (hardware is None and self.config.hardware == SIMULATED):
            hardware = self.simulated_rig()
        elif isinstance(hardware, str):
            hardware = load_driver(hardware)
        if hardware is not None:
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
