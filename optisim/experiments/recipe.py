"""What a system supplies so that every command works on it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split, load_dataset
from optisim.data.dataset import Provenance, are_uneven
from optisim.data.names import listed
from optisim.data.sources import SAMPLE, absolute_source, load_test_split, reload_dataset
from optisim.devices import spread
from optisim.errors import OptisimError, unknown
from optisim.export import Writer
from optisim.hardware import Hardware
from optisim.learning.loop import Problem, Training
from optisim.learning.objectives import class_accuracies, share_right
from optisim.memory import require_memory
from optisim.report.figures import confusion_matrix
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import setting

Metrics = dict[str, Any]


# Settings, separated by spaces, and the condition without which they have no effect: whether it is met, and in words.
Need = tuple[str, Any, str]


@dataclass(frozen=True, kw_only=True)
class Config(Training):
    """Everything that decides a run's result."""

    system: ClassVar[str]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]
    outline: ClassVar[tuple[str, ...]] = ()  # the settings that a report always shows

    data: str = setting(SAMPLE, "mnist-sample, mnist, fashion-mnist, cifar10, tfds:NAME, or a path")
    image_side: int = setting(0, "resize images to this many pixels a side; 0 keeps their size", at_least=0)
    full_scale: float = setting(0.0, "the saved value that means full light; 0 finds it from the data", at_least=0)
    validation_fraction: float = setting(0.1, "share of the training images held out", above=0, below=1)
    balance_classes: bool = setting(False, "give each class the same weight in the loss, however few its images")
    class_weights: tuple[float, ...] = setting((), "multiply each class's loss, in the order printed", at_least=0)
    # The values that came with a preset or a stored run. The user did not choose them, so they may be idle.
    inherited: InitVar[Mapping[str, Any]] = MappingProxyType({})

    def __post_init__(self, inherited: Mapping[str, Any]) -> None:  # type: ignore[override]
        super().__post_init__()
        object.__setattr__(self, "inherited", dict(inherited))
        object.__setattr__(self, "data", absolute_source(self.data))

    @classmethod
    def preset(cls, name: str = "quick", /, **changes: Any) -> Self:
        """A named starting point, with any settings changed."""
        if name not in cls.presets:
            raise unknown("preset", name, cls.presets)
        if (system := changes.pop("system", cls.system)) != cls.system:
            raise OptisimError(f"these settings are for the system '{system}', not '{cls.system}'")
        cls._refuse_unknown(changes)
        return cls(**{**cls.presets[name], **changes}, inherited=cls.presets[name])

    @classmethod
    def from_file(cls, preset: str, file: Mapping[str, Any], flags: Mapping[str, Any]) -> Self:
        """A preset under a file's settings under flags. A run's own `config.toml` carries what its preset gave it."""
        config = cls.preset(preset, **{**file, **flags})
        if not file.keys() >= {"system", "data", "seed", "epochs", "schedule", "image_side", "validation_fraction"}:
            return config
        given = {name: value for name, value in file.items() if any(p.get(name) == value for p in cls.presets.values())}
        return dataclasses.replace(config, inherited={**config.inherited, **given})  # type: ignore[attr-defined]

    @classmethod
    def as_recorded(cls, settings: Mapping[str, Any]) -> Self:
        cls._refuse_unknown(settings)
        return cls(**settings, inherited=settings)

    @property
    def hardware_name(self) -> str:
        """Empty for the simulator alone, and for systems that have no hardware."""
        return getattr(self, "hardware", "")

    def needs(self) -> Iterator[Need]:
        """What settings need in order to have an effect. A test walks every setting to see that none is left out."""
        return iter(())

    def idle_settings(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the condition that it lacks."""
        return {name: condition for names, met, condition in self.needs() if not met for name in names.split()}

    def check_effects(self) -> None:
        """Refuse a chosen setting that would be ignored."""
        for name, condition in self.idle_settings().items():
            default = self.__dataclass_fields__[name].default
            if getattr(self, name) not in (default, self.inherited.get(name, default)):  # type: ignore[attr-defined]
                raise OptisimError(f"{name} has no effect unless {condition}: leave it out")

    @classmethod
    def after_training(cls) -> list[str]:
        """The settings that a trained device can be tested under."""
        return [field.name for field in dataclasses.fields(cls) if field.metadata.get("after_training")]

    def as_dict(self) -> dict[str, Any]:
        return {"system": self.system, **dataclasses.asdict(self)}


class Imperfection(NamedTuple):
    """A setting that `optisim tolerance` sweeps, with its values from mild to severe."""

    values: Sequence[float]
    off: float = 0
    random: bool = True  # whether draws differ
    replan: bool = False  # whether it changes tables or shapes, and so cannot be traced


class Inventory(NamedTuple):
    optical: int  # the trained numbers that are set in the optics
    digital: int  # and those that electronics apply
    devices: Mapping[str, int]  # the things to build, by kind
    power: Mapping[str, Any] | None = None  # `total_power_mw` and `energy_pj`, if the system counts them


# The size of each imperfection, by its setting's name. One of them may be a traced array.
Errors = Mapping[str, Any]

C = TypeVar("C", bound=Config)


class Recipe(ABC, Generic[C]):
    """A system's device for one configuration and one kind of data. Making one checks that it can be built."""

    config_type: ClassVar[type[Config]]
    images_at_once = 1000
    differs_as_made = False  # whether `fabricated` draws differ with every imperfection off
    training_bytes = 0.0
    # Test figures that only training can measure. They say nothing about other data.
    measured_once: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: C, spec: DataSpec) -> None:
        self.config, self.spec = config, spec
        self.programs: dict[str, Callable] = {}  # a sweep shares these between points that differ in traced settings
        self.class_weights = self._class_weights()

    def program(self, name: str, function: Callable) -> Callable:
        """The function, compiled once for the devices in use."""
        if name not in self.programs:
            self.programs[name] = spread(function)
        return self.programs[name]

    def require_memory(self, training_bytes: float, what: str, remedy: str) -> None:
        self.training_bytes = training_bytes
        require_memory(training_bytes, what, remedy, on_device=True)

    @classmethod
    def load_data(cls, config: C, spec: DataSpec | None = None, **options: Any) -> Dataset:
        """With the `spec` of a run that has started, the data is read as it was then."""
        if spec:
            return reload_dataset(config.data, spec, config.validation_fraction)
        reading = {name: getattr(config, name) for name in ("validation_fraction", "image_side", "full_scale")}
        data = load_dataset(config.data, **reading, **options)
        if options.get("colour") and data.spec.image_shape[2] == 1 and not config.inherited.get("colour"):  # type: ignore[attr-defined]
            raise OptisimError(f"colour has no effect, since the images of {config.data} are grey: leave it out")
        return data

    def load_test_split(self, source: str | Path, trained_on: Provenance, invert: bool | None = None) -> Split:
        return load_test_split(source, self.spec, trained_on, invert)

    def with_imperfections(self, params: PyTree, **imperfections: Any) -> Self:
        """The same trained device under other imperfections."""
        if not imperfections:
            return self
        for name in imperfections.keys() - self.config.after_training():
            raise unknown(f"imperfection of {self.config.system} runs", name, self.config.after_training())
        if self.config.hardware_name:
            raise OptisimError("this run was trained on hardware, whose own faults the simulator does not have")
        config = self.config.replace(**imperfections)
        for name in imperfections.keys() & config.idle_settings().keys():
            raise OptisimError(f"{name} has no effect unless {config.idle_settings()[name]}: leave it out")
        variant = type(self)(config, self.spec)
        variant.prepare(params)
        return variant

    def _class_weights(self) -> np.ndarray | None:
        """What each class's images weigh in the loss, with a mean of 1 over the training images."""
        config, names = self.config, self.spec.class_names
        if not config.balance_classes and not config.class_weights:
            return None
        if config.class_weights and (len(config.class_weights) != len(names) or not any(config.class_weights)):
            raise OptisimError(f"class_weights needs a weight for each of {listed(list(names))}, and not all zero")
        counts = np.array(self.spec.class_counts)
        weights = np.array(config.class_weights or 1.0) / (counts if config.balance_classes else np.ones(len(names)))
        return weights * counts.sum() / (weights @ counts)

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

    def fabricated(self, params: PyTree, tables: PyTree, images: Array, key: PRNGKeyArray, errors: Errors) -> Array:
        """`perturbed`, for a device that is made afresh for each key, where devices differ as made."""
        return self.perturbed(params, tables, images, key, errors)

    @abstractmethod
    def untrained(self, data: Dataset) -> PyTree:
        """A run's parameters as they are before training, with random optics."""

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
        return Inventory(count_values(params), 0, {})

    def share_right(self, scores: Array, targets: Array) -> Array:
        return share_right(scores, targets)

    def final_scores(self, params: PyTree, test: Split) -> np.ndarray:
        """The scores that end a training run."""
        return self.scores(params, test.inputs)

    def evaluate(self, params: PyTree, test: Split, scores: np.ndarray) -> Metrics:
        """What `metrics.json` says about these scores. Systems add to it."""
        measured: Metrics = {f"test_{name}": value for name, value in self.measure(scores, test.targets).items()}
        if "test_balanced_accuracy" in measured:
            by_class = class_accuracies(scores, test.targets)
            measured["test_class_accuracy"] = {self.class_names[label]: value for label, value in by_class.items()}
        return measured

    def measure(self, scores: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """The accuracy. Where classes are uneven it can hide a class that is never found, so the balanced one leads."""
        measured = {"accuracy": accuracy(scores, targets)}
        one_against_the_rest = self.class_names != self.spec.class_names
        if one_against_the_rest or are_uneven(self.spec.class_counts) or are_uneven(np.bincount(targets)):
            return {"balanced_accuracy": float(np.mean([*class_accuracies(scores, targets).values()])), **measured}
        return measured

    def result_figures(self, test: Split, scores: np.ndarray) -> dict[str, Figure]:
        return {"confusion_matrix": confusion_matrix(test.targets, scores.argmax(axis=1), self.class_names)}

    def validate(self, params: PyTree, split: Split) -> dict[str, float]:
        return self.measure(self.scores(params, split.inputs), split.targets)


def count_values(arrays: PyTree) -> int:
    return sum(map(np.size, jax.tree.leaves(arrays)))


def accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    return float(share_right(np.asarray(scores), labels))
