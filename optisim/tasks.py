"""What a model is trained for: a loss, metrics, and how the targets are read."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from optisim.data import DataSpec, Split
from optisim.data.dataset import are_uneven
from optisim.data.names import listed
from optisim.errors import OptisimError, ShapeError, unknown
from optisim.output import figures


class Task:
    """A loss, metrics, and how targets are read. A subclass needs only `loss`.

    Attributes:
      reads: "values" for targets that are numbers, vectors or images, as they were saved; "labels" for class indices;
        or "depths" for depth maps at the inputs' size.
      higher_is_better: of the main metric. With None, `tolerance` finds out by shuffling the outputs.
      spec: the data's shapes and class names, which `for_data` sets.

    Examples:
      >>> import jax.numpy as jnp, optisim
      >>> class AbsoluteError(optisim.tasks.Task):
      ...     def loss(self, outputs, targets):
      ...         return jnp.abs(outputs - targets).mean()
      >>> AbsoluteError().metrics(jnp.ones((2, 3)), jnp.zeros((2, 3)))
      {'loss': 1.0}
    """

    reads: ClassVar[Literal["values", "labels", "depths"]] = "values"
    higher_is_better: ClassVar[bool | None] = None
    spec: DataSpec

    def loss(self, outputs: Float[Array, "batch ..."], targets: Array) -> Float[Array, ""]:
        """The number that training minimises, for one batch. JAX must be able to differentiate it."""
        raise OptisimError(f"{type(self).__name__} must define loss(outputs, targets)")

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        """Numbers by name, for NumPy arrays of a whole split. The first is the main metric."""
        return {"loss": float(self.loss(jnp.asarray(outputs), jnp.asarray(targets)))}

    def for_data(self, spec: DataSpec, has_digital_bias: bool) -> Self:
        """A copy for one data set and model."""
        task = copy.copy(self)
        object.__setattr__(task, "spec", spec)
        return task

    def read_outputs(self, outputs: Array) -> Array:
        """The model's outputs as the other methods and `Run.scores` get them. A wrong shape raises `ShapeError`."""
        shape = self.spec.target_shape
        same = [size for size in outputs.shape[1:] if size > 1] == [size for size in shape if size > 1]
        return outputs.reshape(len(outputs), *shape) if same and self.reads != "labels" else outputs

    def batch_accuracy(self, outputs: Any, targets: Any) -> Any:
        """The accuracy on a training batch, for the history and the halving schedule. Without one, it is NaN."""
        return jnp.nan

    def details(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        """What `metrics.json` holds beside the metrics."""
        return {}

    def predictions(self, outputs: np.ndarray) -> list[Any]:
        """What `Run.predict` gives for each input."""
        return [self.class_names[i] for i in outputs.argmax(axis=1)] if self.class_names else outputs.tolist()

    def pictures(self, test: Split, outputs: np.ndarray) -> dict[str, Figure]:
        """Figures of the test results, by file name."""
        return {}

    @property
    def class_names(self) -> tuple[str, ...]:
        """What the columns of the outputs stand for, if they are classes."""
        return self.spec.class_names


@dataclass
class Classify(Task):
    """The model gives a score for each class, and the highest wins. The loss is the cross-entropy of their softmax.

    Where the classes are uneven, the main metric is the balanced accuracy: the mean of the classes' own accuracies.

    Args:
      class_weights: multiply each class's loss, by name or in the order of the classes. "balanced" gives each class
        the same weight however few its examples.
      balanced: the same as "balanced", on top of other weights.

    Examples:
      >>> import optisim
      >>> task = optisim.tasks.Classify(class_weights={"8": 3.0})
    """

    reads = "labels"
    class_weights: Sequence[float] | Mapping[str, float] | str = ()
    balanced: bool = False

    def for_data(self, spec: DataSpec, has_digital_bias: bool) -> Self:
        task = super().for_data(spec, has_digital_bias)
        task.weights()
        return task

    def weights(self) -> np.ndarray | None:
        """What each class's examples weigh in the loss, with a mean of 1 over the training examples."""
        given, names, counts = self.class_weights, self.spec.class_names, np.array(self.spec.class_counts)
        if isinstance(given, str) and given != "balanced":
            raise unknown("class_weights", given, ["balanced"])
        if not self.balanced and not len(given):
            return None
        if isinstance(given, Mapping):
            by_name = {str(name): weight for name, weight in given.items()}
            for name in by_name.keys() - names:
                raise unknown("class", name, names)
            given = [by_name.get(name, 1.0) for name in names]
        weights = np.ones(len(names)) if isinstance(given, str) or not len(given) else np.array(given, float)
        if weights.shape != (len(names),) or not (weights.min() >= 0 and 0 < weights.max() < np.inf):
            raise OptisimError(f"class_weights needs a weight for each of {listed(list(names))}, and not all zero")
        weights = weights / counts if self.balanced or isinstance(given, str) else weights
        return weights * counts.sum() / (weights @ counts)

    def labels(self, targets: Any) -> Any:
        """The column of the outputs that should win."""
        return targets

    def read_outputs(self, outputs: Array) -> Array:
        if outputs.shape[1:] != (len(self.class_names),):
            raise ShapeError(f"gives outputs of shape {outputs.shape[1:]}, for {len(self.class_names)} classes")
        return outputs

    def loss(self, outputs: Array, targets: Array) -> Array:
        labels, weights = self.labels(targets), self.weights()
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs, labels)
        return (losses if weights is None else jnp.asarray(weights, losses.dtype)[labels] * losses).mean()

    def batch_accuracy(self, outputs: Any, targets: Any) -> Any:
        return (outputs.argmax(axis=-1) == self.labels(targets)).mean()

    def class_accuracies(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """The accuracy on each class that has examples, if the classes are uneven."""
        labels = self.labels(targets)
        counts = np.unique(targets, return_counts=True)[1]
        # A few examples of even classes are uneven by chance.
        uneven_here = are_uneven(counts) and np.ptp(counts) > 3 * np.sqrt(counts.max() + counts.min())
        if not (uneven_here or are_uneven(self.spec.class_counts) or self.class_names != self.spec.class_names):
            return {}
        right = outputs.argmax(axis=-1) == labels
        return {self.class_names[label]: float(right[labels == label].mean()) for label in np.unique(labels)}

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        by_class, plain = self.class_accuracies(outputs, targets), float(self.batch_accuracy(outputs, targets))
        return ({"balanced_accuracy": float(np.mean([*by_class.values()]))} if by_class else {}) | {"accuracy": plain}

    def details(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        return {"class_accuracy": by_class} if (by_class := self.class_accuracies(outputs, targets)) else {}

    def pictures(self, test: Split, outputs: np.ndarray) -> dict[str, Figure]:
        predicted = outputs.argmax(axis=1)
        return {"confusion_matrix": figures.confusion_matrix(self.labels(test.targets), predicted, self.class_names)}


@dataclass(init=False)
class Recognise(Classify):
    """Tell one class from all the others. The model gives two scores: for the others, and for that class.

    Args:
      target_class: its name; the first class if empty.
      target_weight: what it weighs in the loss against all the others together. Less gives fewer false alarms.
    """

    target_class: str = ""
    target_weight: float = 1.0

    def __init__(self, target_class: str = "", target_weight: float = 1.0) -> None:
        self.target_class, self.target_weight = str(target_class), target_weight

    @property
    def class_names(self) -> tuple[str, ...]:
        name = self.target_class or self.spec.class_names[0]
        if name not in self.spec.class_names:
            raise unknown("target_class", name, self.spec.class_names)
        return f"not {name}", name

    def labels(self, targets: Any) -> Any:
        return (targets == self.spec.class_names.index(self.class_names[1])).astype(np.int32)

    def weights(self) -> np.ndarray:
        counts = np.array(self.spec.class_counts or np.ones(len(self.spec.class_names)))  # format 1 kept no counts
        share = counts @ self.labels(np.arange(len(counts))) / counts.sum()
        return np.array([1 / (1 - share), self.target_weight / share]) / 2


@dataclass
class Regress(Task):
    """The model gives a number, a vector or an image. The loss is the mean squared error over the targets' variance.

    The metrics are `rmse` and `mae` in the targets' units, and `r2`, the share of their variance that is explained.

    Args:
      standardise: whether the model's outputs count from the targets' mean, in standard deviations, so that targets in
        any unit train alike. None does that if the model has a digital bias, since light alone has no sign.
    """

    standardise: bool | None = None

    def for_data(self, spec: DataSpec, has_digital_bias: bool) -> Self:
        task = super().for_data(spec, has_digital_bias)
        task.standardise = has_digital_bias if self.standardise is None else self.standardise
        return task

    def read_outputs(self, outputs: Array) -> Array:
        spec, outputs = self.spec, super().read_outputs(outputs)
        if outputs.shape[1:] != spec.target_shape:
            raise ShapeError(f"gives outputs of shape {outputs.shape[1:]}, for targets of shape {spec.target_shape}")
        return np.array(spec.target_mean) + np.array(spec.target_spread) * outputs if self.standardise else outputs

    def loss(self, outputs: Array, targets: Array) -> Array:
        return jnp.mean(((outputs - targets) / np.array(self.spec.target_spread)) ** 2)

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        errors = np.asarray(outputs, float) - targets
        squared, variance = np.mean(errors**2), np.var(targets, axis=0, dtype=float).mean()
        explained = 1 - squared / variance if variance else 0.0
        return {"rmse": np.sqrt(squared), "mae": np.abs(errors).mean(), "r2": explained}

    def pictures(self, test: Split, outputs: np.ndarray) -> dict[str, Figure]:
        if outputs.ndim == 3 or outputs.shape[3:] in ((1,), (3,)):
            return {"estimates": figures.estimated_images(test.inputs, test.targets, outputs, "target")}
        return {"estimates": figures.against_targets(test.targets, outputs)}


@dataclass
class Depth(Task):
    """The model gives a depth map of the image's size. A target of zero is missing, and counts for nothing.

    `depth_error` is the squared error over the squared depth, and the loss its logarithm. `accuracy` is the share of
    the pixels that are within 25%.
    """

    reads = "depths"

    def read_outputs(self, outputs: Array) -> Array:
        if (outputs := super().read_outputs(outputs)).shape[1:] != self.spec.target_shape:
            raise ShapeError(f"gives outputs of shape {outputs.shape[1:]}, for maps of {self.spec.target_shape}")
        return outputs

    def error(self, outputs: Any, targets: Any) -> Array:
        return jnp.sum((targets > 0) * (outputs - targets) ** 2) / jnp.maximum(jnp.sum(targets**2), 1e-30)

    def loss(self, outputs: Array, targets: Array) -> Array:
        return jnp.log(self.error(outputs, targets) + 1e-6)

    def batch_accuracy(self, outputs: Any, targets: Any) -> Any:
        close = (targets > 0) & (outputs < 1.25 * targets) & (targets < 1.25 * outputs)
        return close.sum() / jnp.maximum(jnp.sum(targets > 0), 1)

    def metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        return {"accuracy": self.batch_accuracy(outputs, targets), "depth_error": self.error(outputs, targets)}

    def pictures(self, test: Split, outputs: np.ndarray) -> dict[str, Figure]:
        known = np.where(test.targets > 0, test.targets, np.nan)
        return {"depth_maps": figures.estimated_images(test.inputs, known, outputs, "depth")}


TASKS: dict[str, type[Task]] = {"classify": Classify, "recognise": Recognise, "regress": Regress, "depth": Depth}
