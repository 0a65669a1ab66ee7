"""The settings and presets of a light-field network."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from optisim.errors import OptisimError
from optisim.experiments.bench import BenchConfig
from optisim.experiments.light_budget import LightBudget
from optisim.experiments.recipe import Need
from optisim.physics.lightfield import Bench
from optisim.settings import imperfection, setting

Method = Literal["functional", "ideal", "calibrated", "finite-difference", "genetic", "physics-aware"]


@dataclass(frozen=True, kw_only=True)
class LightFieldConfig(LightBudget, BenchConfig):
    """Liquid-crystal neurons between a display and a camera."""

    system = "lightfield"
    outline = ("array", "image_side", "layers", "task", "width_um", "depth_um")

    image_side: int = setting(32, "resolution: cells a side on every plane; images are resized to it", at_least=4)
    array: Literal["regular-2", "regular-3", "normal-3", "uniform", "custom"] = setting(
        "regular-2", "where the neurons are"
    )
    neurons: int = setting(0, "uniform array: how many; 0 is as many as three panels have", at_least=0)
    positions: str = setting("", "custom array: a .npy file of (x, y, z) in µm, one row to a neuron")
    dead_fraction: float = setting(0.0, "Bernoulli array: share of neurons stuck clear", at_least=0, at_most=1)
    freeze_controls: bool = setting(False, "keep the random starting controls, to see what the electronics alone do")
    start_spread: float = setting(0.2, "controls start at random within this of 0.5", at_least=0, at_most=0.5)
    start_open: float = setting(0.0, "instead, start as pinholes: this share open, the rest dark", at_least=0, below=1)
    train_layout: bool = setting(True, "train which class each camera pixel counts for, or keep it random")
    colour: bool = setting(False, "give red, green and blue their own cells, if the images have colour")
    layers: int = setting(1, "passes through the optics, joined by X-activation", at_least=1, at_most=32)
    task: Literal["classify", "recognise", "depth"] = setting("classify", "what the last frame is read as")
    target_class: str = setting("", "recognise: the class to tell from the rest; the first if empty")
    target_weight: float = setting(1.0, "recognise: what that class weighs in the loss, against all the rest", above=0)
    width_um: float = setting(Bench.width_um, "side of every plane", above=0)
    depth_um: float = setting(Bench.depth_um, "from the display to the camera's screen", above=0)
    field_of_view_rad: float = setting(
        Bench.field_of_view_rad, "full angle of a source's cone", above=0, at_most=math.pi
    )
    leakage: float = imperfection(0.0, "share of the light that crossed polarisers pass", at_least=0, below=1)
    shared_polarizers: bool = setting(False, "enclose all cells in one pair of polarisers, so that rotations add")
    logit_scale: float = setting(40.0, "multiplies the scores in the loss", above=0)
    keep_light: float = setting(0.25, "training is penalised below this share of its first light level", at_least=0)
    wavelength_um: float = setting(0.55, "the light's wavelength, for the energy of its photons", above=0)
    misalignment_um: float = imperfection(
        0.0, "imperfection: each panel is this far off the axis, in a random direction", at_least=0
    )
    stuck_fraction: float = imperfection(
        0.0, "imperfection: share of cells, unknown to training, stuck dark or clear", at_least=0, at_most=1
    )
    drive_bits: int = imperfection(
        0, "imperfection: resolution of the cells' drive; 0 is exact", at_least=0, at_most=16
    )
    method: Method = setting("functional", "hardware: functional learning, or a baseline with as many captures")
    surrogate: Literal["physics", "fnn"] = setting("physics", "hardware: physics-shaped, or the paper's network")
    sharpen: float = setting(1.0, "hardware: multiplies logit_scale, since real optics have less contrast", above=0)
    cnn_depth: int = setting(2, "fnn: layers of its CNN; the paper has 5", at_least=0, at_most=32)
    cnn_width: int = setting(8, "fnn: channels of its CNN; the paper has 64", at_least=1, at_most=1024)
    fine_tune_frames: int = setting(4096, "hardware, several layers: images captured for the last layer", at_least=2)

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 8, "batch_size": 100, "learning_rate": 0.03},
        "paper": {"epochs": 16, "batch_size": 300, "learning_rate": 0.06, "sharpen": 1.75, "control_steps": 144},
        "two-layer": {"layers": 2, "epochs": 14, "batch_size": 200, "learning_rate": 0.02},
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

    def __post_init__(self, inherited: Mapping[str, Any]) -> None:  # type: ignore[override]
        super().__post_init__(inherited)
        if self.positions:
            object.__setattr__(self, "positions", str(Path(self.positions).expanduser().absolute()))

    def check(self) -> None:
        super().check()
        if self.misalignment_um and not self.panels:
            raise OptisimError("misalignment_um moves panels, so it needs a regular array")
        if (self.array == "custom") != bool(self.positions):
            raise OptisimError("array = custom and positions go together: give both or neither")
        if self.surrogate == "fnn" and not self.panels:
            raise OptisimError("the fnn surrogate searches panels by quad-tree, so it needs a regular array")
        if self.method in ("calibrated", "finite-difference", "genetic") and (self.layers > 1 or self.colour):
            raise OptisimError(f"the {self.method} baseline is for one grey layer")

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        on_hardware, by_model = bool(self.hardware), self.method in ("functional", "ideal", "calibrated")
        yield "neurons", self.array == "uniform", "array is uniform"
        yield "target_class target_weight", self.task == "recognise", "task is recognise"
        yield "balance_classes class_weights", self.task == "classify", "task is classify"
        yield "start_spread", not self.start_open, "start_open is 0"
        yield "logit_scale sharpen train_layout", self.task != "depth", "the task has classes"
        yield "wavelength_um", self.photons or not on_hardware, "the simulator counts photons"
        yield "cnn_depth cnn_width", self.surrogate == "fnn", "surrogate is fnn"
        yield "fine_tune_frames", on_hardware and self.layers > 1, "several layers train on hardware"
        yield "method surrogate sharpen", on_hardware, "there is hardware"
        yield "leakage shared_polarizers freeze_controls", not on_hardware, "the simulator is used alone"
        yield "surrogate dither surrogate_steps control_steps", self.method == "functional", "method is functional"
        yield "schedule batch_size keep_light", by_model, "the method trains through a model"
        yield "settings_per_epoch frames_per_setting", self.method != "ideal", "the method takes captures to learn from"

    @property
    def panels(self) -> int:
        """How many regular panels there are; none in a loose array."""
        return {"regular-2": 2, "regular-3": 3}.get(self.array, 0)

    @property
    def bench(self) -> Bench:
        return Bench(self.image_side, self.width_um, self.depth_um, self.field_of_view_rad)
