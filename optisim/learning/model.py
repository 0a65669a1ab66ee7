"""`Model`: a Flax model that has more to say than `__call__`, such as stages of training or pictures of its own."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict, path_aware_map
from jaxtyping import PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split
from optisim.data.conform import AsGiven
from optisim.errors import OptisimError
from optisim.layers.optics import PlainMethods, Writer
from optisim.learning.checkpoint import Checkpoints
from optisim.learning.light import light_metrics
from optisim.learning.loop import Problem
from optisim.learning.network import Metrics, Network
from optisim.learning.trainer import Trained, Trainer


class Inventory(NamedTuple):
    """What a trained model is made of."""

    optical: int  # the trained numbers that are set in the optics
    digital: int  # and those that electronics apply
    components: Mapping[str, int]  # the things to build, by kind


class Model(PlainMethods):
    """A Flax module that can replace any step of what `fit` and `Run` do. Any other Flax module gets these defaults.

    The five systems are such models. The methods are called on the unbound module.

    Examples:
      >>> import flax.linen as nn, optisim
      >>> class TwoStages(optisim.Model):
      ...     @nn.compact
      ...     def __call__(self, images):
      ...         return nn.Dense(10)(images.reshape(len(images), -1))
      ...     def stages(self, trainer):
      ...         params = trainer.solve(self.start(trainer))
      ...         return optisim.Trained(trainer.solve(params, stage="slow", changes={"learning_rate": 1e-4}))
    """

    # Test figures that only training can measure, and that so say nothing about other data.
    measured_once: ClassVar[tuple[str, ...]] = ()

    # How the data's inputs first reach it.
    as_given: ClassVar[AsGiven] = None
    # The settings that `fit` has for it in place of the usual defaults.
    usual_settings: ClassVar[Mapping[str, Any]] = {}

    # Training.

    def for_data(self, spec: DataSpec) -> "Model":
        """The model for data of this kind, if that changes it."""
        return self

    def start(self, trainer: Trainer) -> PyTree:
        """The parameters before training."""
        return trainer.network.initial_params()

    def optimiser(self, network: Network, learning_rate: float) -> optax.GradientTransformation:
        """Adam. Its steps must be proportional to the rate, for a sweep to train several rates together."""
        if not network.config.option("freeze_controls"):
            return optax.adam(learning_rate)
        optical = partial(path_aware_map, lambda path, _: network.is_optical(path))
        return optax.chain(optax.adam(learning_rate), optax.masked(optax.set_to_zero(), optical))

    def constrain(self, network: Network, params: PyTree) -> PyTree:
        """The trained parameters put back within their bounds."""
        return network.each_optics("constrain", params)

    def first_problem(self, trainer: Trainer) -> Problem | None:
        """What `stages` solves first in the simulator. A sweep can solve it for several points at once."""
        is_one_stage = type(self).stages is Model.stages and trainer.network.config.epochs
        return trainer.problem(self.start(trainer)) if is_one_stage else None

    def stages(self, trainer: Trainer) -> Trained:
        """All of training. After a stop it runs again from the top, and finished stages return at once."""
        if not trainer.network.config.epochs:
            return Trained(self.start(trainer))
        if not trainer.cameras:
            return Trained(
                (self.first_problem(trainer) or trainer.problem(self.start(trainer))).solve(trainer.checkpoints)
            )
        learnt = trainer.learn_functionally(self.start(trainer))
        return Trained(learnt.params, trainer.hardware_metrics(learnt.params, learnt.surrogates()) | {**learnt.metrics})

    # Results.

    def measurements(self, network: Network, params: PyTree, test: Split) -> Metrics:
        """What `metrics.json` and `evaluate` report beside the task's metrics."""
        return light_metrics(network, params, test)

    def inventory(self, network: Network, params: PyTree) -> Inventory:
        sizes = {path: np.size(value) for path, value in flatten_dict(network.split(params)[0]).items()}
        optical, components = sum(size for path, size in sizes.items() if network.is_optical(path)), dict[str, int]()
        for label in network.optics:
            for kind, count in network.ask(label, "components", network.own(label, params)).items():
                components[kind] = components.get(kind, 0) + count
        return Inventory(
            optical * (not network.config.option("freeze_controls")), sum(sizes.values()) - optical, components
        )

    def pictures(self, network: Network, params: PyTree, data: Dataset) -> dict[str, Figure]:
        """Figures by file name, without the suffix."""
        return _from_each(network, "pictures", params)

    # Fabrication files.

    def in_levels(self, network: Network, params: PyTree, levels: int) -> PyTree:
        """The parameters of optics whose controls have only so many values."""
        return network.each_optics("in_levels", params, levels)

    def arrays(self, network: Network, params: PyTree) -> dict[str, np.ndarray]:
        """For an `.npz` file: each optics' arrays, and the digital layers' variables by their paths."""
        trained, others = network.split(params)
        variables = (entry for tree in (trained, *others.values()) for entry in flatten_dict(tree).items())
        digital = {"_".join(path): np.asarray(value) for path, value in variables if not network.is_optical(path)}
        return digital | _from_each(network, "arrays", params)

    def table(self, network: Network, params: PyTree) -> dict[str, Any]:
        """The columns of a `.csv` file. With several optics, a first column says whose each row is."""
        tables = {label: network.ask(label, "table", network.own(label, params)) for label in network.optics}
        if len(tables) == 1:
            return next(iter(tables.values()))
        rows = {label: len(next(iter(table.values()))) for label, table in tables.items()}
        return {"optics": [label for label in tables for _ in range(rows[label])]} | {
            name: [cell for label, table in tables.items() for cell in table.get(name, [""] * rows[label])]
            for name in dict.fromkeys(name for table in tables.values() for name in table)
        }

    def writers(self, network: Network) -> dict[str, Writer]:
        """Further file formats by suffix, each from the one optics that has it."""
        found: dict[str, Writer] = {}
        for label in network.optics:
            for suffix, writer in network.ask(label, "writers").items():
                encode = partial(_for_one, writer.encode, _prefix(network, label))
                found[suffix] = writer._replace(encode=partial(_refuse_shared, suffix) if suffix in found else encode)
        return found


def hooks_of(network: Network) -> Model:
    """The model itself if it is a `Model`, or else the defaults."""
    return network.model if isinstance(network.model, Model) else Model()


def trainer_for(network: Network, data: Dataset, checkpoints: Checkpoints | None = None) -> Trainer:
    """A trainer with the model's optimiser and constraints."""
    hooks = hooks_of(network)
    steps = partial(hooks.optimiser, network), partial(hooks.constrain, network)
    return Trainer(network, data, checkpoints or Checkpoints(), *steps)


def count_values(arrays: PyTree) -> int:
    """How many numbers the arrays hold."""
    return sum(map(np.size, jax.tree.leaves(arrays)))


def _prefix(network: Network, label: str) -> str:
    return label.replace("/", "_") + "_" if len(network.optics) > 1 else ""


def _from_each(network: Network, method: str, params: PyTree) -> dict[str, Any]:
    """Optics that were only ever given controls from outside have none of their own to show."""
    owning = [label for label in network.optics if network.own(label, params)]
    found = {label: network.ask(label, method, network.own(label, params)) for label in owning}
    return {_prefix(network, label) + name: value for label, own in found.items() for name, value in own.items()}


def _for_one(encode: Any, prefix: str, arrays: Mapping[str, np.ndarray], *rest: Any) -> Any:
    return encode(
        {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}, *rest
    )


def _refuse_shared(suffix: str, *_: Any) -> bytes:
    raise OptisimError(f"several of the model's optics would each fill a {suffix} file: export an .npz or a .csv")
