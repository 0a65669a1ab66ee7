"""The conditions under which a model is applied, which reach the optics anywhere inside it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxtyping import PRNGKeyArray, PyTree

# What takes the place of some optics' physics: (a batch of inputs, one setting of the controls) -> a batch of frames.
StandIn = Callable[[Any, Any], Any]


class Call(NamedTuple):
    """One pass of light through some optics."""

    optics: Any
    inputs: Any
    controls: Any  # as they were trained
    frames: Any  # None where only weighted sums of them were computed
    level: Any  # the frames' mean, before any detector noise


@dataclass
class Conditions:
    """The context of one call of a model: its random key, tables, imperfections and stand-ins for hardware.

    A user's model calls its optics as it likes, so they look these up instead of taking them as arguments. The
    mappings are by the optics' labels, or by the imperfections' names. With no conditions set, optics have the
    imperfections of their own settings, in one fixed draw.
    """

    key: PRNGKeyArray | None = None  # draws the imperfections
    training: bool = False
    progress: Any = None  # from 0 to 1 over a stage of training
    tables: Mapping[str, PyTree] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)  # settings in place of the optics' own
    sizes: Mapping[str, Any] = field(default_factory=dict)  # the same for traced values
    stand_ins: Mapping[str, StandIn] = field(default_factory=dict)
    # Surrogates in place of some optics' physics. Unlike stand-ins, they get the imperfections that any optics has.
    surrogates: Mapping[str, StandIn] = field(default_factory=dict)
    new_device: bool = False  # whether the key also draws what is fixed when a device is made
    keep_frames: bool = False  # whether every call must have its frames
    finding_for_batch: int = 0  # the training batch size while a model's optics are being found, and otherwise 0
    label: str = ""  # for optics that are applied alone, the label that they have in their model
    model_inputs: Any = None  # the batch, which seeds its own detector noise
    calls: list[Call] = field(default_factory=list)
    inside: str = ""  # the label of the optics that are being computed, for error messages

    @contextmanager
    def set(self) -> Iterator["Conditions"]:
        token = _CURRENT.set(self)
        try:
            yield self
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Conditions | None] = ContextVar("conditions", default=None)


def current_conditions() -> Conditions:
    """The conditions of the innermost `Conditions.set` block, or the defaults outside any."""
    return _CURRENT.get() or Conditions()
