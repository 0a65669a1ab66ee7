"""What a system supplies so that every command works on it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split, load_dataset
from optisim.data.dataset import Provenance
from optisim.data.sources import SAMPLE, absolute_source, load_test_split
from optisim.devices import spread
from optisim.errors import OptisimError, require_memory, unknown
from optisim.export import Writer
from optisim.hardware import Hardware
from optisim.learning.loop import Problem, Training
from optisim.learning.objectives import share_right
from optisim.report.figures import confusion_matrix
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import setting

Metrics = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Config(Training):
    """Everything that decides a run's result."""

    system: ClassVar[str]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]
    outline: ClassVar[tuple[str, ...]] = ()  # the settings that a report always shows

    data: str = setting(SAMPLE, "mnist-sample, mnist, fashion-mnist, cifar10, tfds:NAME, or a path")
    image_side: int = setting(0, "resize images to this many pixels a side; 0 keeps their size", at_least=0)
    validation_fraction: float = setting(0.1, "share of the training images held out", above=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "data", absolute_source(self.data))

    @classmethod
    def preset(cls, name: str = "quick", /, **changes: Any) -> Self:
        """A named starting point, with any settings changed."""
        if name not in cls.presets:
            raise unknown("preset", name, cls.presets)
        if (system := changes.pop("system", cls.system)) != cls.system:
            raise OptisimError(f"these settings are for the system '{system}', not '{cls.system}'")
        return cls.from_dict({**cls.presets[name], **changes})

    @property
    def hardware_name(self) -> str:
        """Empty for the simulator alone, and for systems that have no hardware."""
        return getattr(self, "hardware", "")

    def check_effects(self) -> None:
        """Raise for settings that would be ignored. Only new runs are asked, so stored ones outlive the defaults."""

    def refuse_unused(self, *names: str, unless: str) -> None:
        """Raise if a setting that has no effect here is neither at its default nor at a preset's value."""
        for field in (field for field in dataclasses.fields(self) if field.name in names):
            unchosen = [preset.get(field.name, field.default) for preset in ({}, *self.presets.values())]
            if getattr(self, field.name) not in unchosen:
                raise OptisimError(f"{field.name} has no effect unless {unless}: leave it out")

    def as_dict(self) -> dict[str, Any]:
        return {"system": self.system, **dataclasses.asdict(self)}


class Imperfection(NamedTuple):
    """A setting that `optisim tolerance` sweeps, with its values from mild to severe."""

    values: Sequence[float]
    off: float = 0
    random: bool = True  # whether draws differ
    replan: bool = False  # whether it changes tables or shapes, and so cannot be traced


class Inventory(NamedTuple):
    parameters: int  # the numbers that were trained
    devices: Mapping[str, int]  # the things to build, by kind
    power: Mapping[str, Any] | None = None  # `total_power_mw` and `energy_pj`, if the system counts them


# The size of each imperfection, by its setting's name. One of them may be a traced array.
Errors = Mapping[str, Any]

C = TypeVar("C", bound=Config)


class Recipe(ABC, Generic[C]):
    """A system's device for one configuration and one kind of data. Making one checks that it can be built."""

    config_type: ClassVar[type[Config]]
    images_at_once = 1000
    training_bytes = 0.0
    # Test figures that only training can measure. They say nothing about other data.
    measured_once: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: C, spec: DataSpec) -> None:
        self.config, self.spec = config, spec
        self.programs: dict[str, Callable] = {}  # a sweep shares these between points that differ in traced settings

    def program(self, name: str, function: Callable) -> Callable:
        """The function, compiled once for the devices in use."""
        if name not in self.programs:
            self.programs[name] = spread(function)
        return self.programs[name]

    def require_memory(self, training_bytes: float, what: str, remedy: str) -> None:
        self.training_bytes = training_bytes
        require_memory(training_bytes, what, remedy)

    @classmethod
    def load_data(cls, config: C) -> Dataset:
        return load_dataset(config.data, validation_fraction=config.validation_fraction, image_side=config.image_side)

    def load_test_split(self, source: str | Path, trained_on: Provenance) -> Split:
        return load_test_split(source, self.spec, trained_on)

    @property
    def class_names(self) -> tuple[str, ...]:
        """What the columns of `scores` stand for."""
        return self.spec.class_names

    def prepare(self, params: PyTree = None) -> None:
        """Read what the configuration only points to: from files before training, from `params` after it."""

    def connect(self, hardware: Hardware | str | None) -> None:
        if hardware is not None:
            raise OptisimError(f"the {self.config.system} system does not run on hardware")

    def first_problem(self, data: Dataset) -> Problem | None:
        """What `train` solves first in the simulator. A sweep can solve it for several points at once."""
        return None

    @classmethod
    def traced_settings(cls, config: C) -> tuple[str, ...]:
        """The settings that change only arrays, and neither that problem's functions nor the programs."""
        return "seed", "learning_rate"

    @abstractmethod
    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        """The trained parameters, as nested dicts of arrays, and any metrics that only training can give."""

    @abstractmethod
    def scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        """A score for each image and class; the highest wins."""

    @abstractmethod
    def figures(self, params: PyTree, data: Dataset) -> dict[str, Figure]:
        """The system's own pictures, by file name without the suffix."""

    @abstractmethod
    def design(self, params: PyTree) -> dict[str, np.ndarray]:
        """The trained hardware, as arrays that make sense without optisim."""

    @abstractmethod
    def table(self, params: PyTree) -> dict[str, Any]:
        """The same as the columns of a CSV file, with a row for each thing to make or set."""

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        """The parameters of hardware that has only so many levels."""
        raise OptisimError(f"--levels does not apply to {self.config.system} runs")

    def writers(self) -> dict[str, Writer]:
        """The system's own file formats, by suffix."""
        return {}

    @abstractmethod
    def imperfections(self) -> dict[str, Imperfection]: ...

    @abstractmethod
    def perturbed(self, params: PyTree, tables: PyTree, images: Array, key: PRNGKeyArray, errors: Errors) -> Array:
        """The scores of one draw of the imperfect device. It must work under `jit` and `vmap`."""

    @property
    def tables(self) -> PyTree:
        """The large constants that `perturbed` takes as an argument."""
        return None

    @property
    def errors(self) -> Errors:
        return {name: getattr(self.config, name) for name in self.imperfections()}

    def throughput(self, params: PyTree, images: np.ndarray) -> float | None:
        """The share of the emitted light that reaches the detectors, if the system counts photons."""
        return None

    def light_needed(self, throughput: float, photons: float) -> Metrics:
        """The throughput, and what the source must emit for so many detected photons in each exposure."""
        return {}

    def light_budget(self, params: PyTree, images: np.ndarray, photons: float) -> Metrics:
        throughput = self.throughput(params, images)
        return {} if throughput is None else self.light_needed(throughput, photons)

    def inventory(self, params: PyTree) -> Inventory:
        return Inventory(count_values(params), {})

    def share_right(self, scores: Array, targets: Array) -> Array:
        return share_right(scores, targets)

    def final_scores(self, params: PyTree, test: Split) -> np.ndarray:
        """The scores that end a training run."""
        return self.scores(params, test.inputs)

    def evaluate(self, params: PyTree, test: Split, scores: np.ndarray) -> Metrics:
        """What `metrics.json` says about these scores. Systems add to it."""
        return {"test_accuracy": accuracy(scores, test.targets)}

    def result_figures(self, test: Split, scores: np.ndarray) -> dict[str, Figure]:
        return {"confusion_matrix": confusion_matrix(test.targets, scores.argmax(axis=1), self.class_names)}

    def validate(self, params: PyTree, split: Split) -> dict[str, float]:
        return {"accuracy": accuracy(self.scores(params, split.inputs), split.targets)}


def count_values(arrays: PyTree) -> int:
    return sum(map(np.size, jax.tree.leaves(arrays)))


def accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    return float(share_right(np.asarray(scores), labels))
