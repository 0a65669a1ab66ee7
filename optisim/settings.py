"""Frozen, self-checking settings. One declaration gives the TOML key, the flag, its help and its limits."""

import dataclasses
import math
import numbers
import operator
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args, get_origin

from optisim.errors import OptisimError, reading, unknown
from optisim.text import decode_text, one_line

S = TypeVar("S", bound="Settings")
_LIMITS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}


def setting(default: Any, help: str, **limits: float) -> Any:
    """Declare a field. Limits are any of `above`, `at_least`, `below` and `at_most`."""
    return dataclasses.field(default=default, metadata={"help": help, "limits": limits})


def imperfection(default: Any, help: str, **limits: float) -> Any:
    """Declare a field that a trained device can also be tested under."""
    return dataclasses.field(default=default, metadata={"help": help, "limits": limits, "after_training": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks every field's type and limits when it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _checked(field.name, getattr(self, field.name), field.type, field.metadata["limits"])
            object.__setattr__(self, field.name, value)
        self.check()

    def check(self) -> None:
        """Raise for values that are wrong only in combination."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        cls._refuse_unknown(values)
        return cls(**values)

    @classmethod
    def _refuse_unknown(cls, values: Mapping[str, Any]) -> None:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values.keys() - known:
            raise unknown("setting", name, known)

    def replace(self, **changes: Any) -> Self:
        self._refuse_unknown(changes)
        return dataclasses.replace(self, **changes)

    def part(self, kind: type[S]) -> S:
        """The settings that this class inherits from `kind`, on their own."""
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(kind)})


def _checked(name: str, value: Any, kind: Any, limits: Mapping[str, float]) -> Any:
    if get_origin(kind) is tuple:
        if isinstance(value, str) or not hasattr(value, "__len__"):
            raise OptisimError(f"{name} must be a list, not {value!r}")
        return tuple(_checked(name, item, get_args(kind)[0], limits) for item in value)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise unknown(name, str(value), map(str, get_args(kind)))
        return value

    accepted, words = {
        bool: (bool, "true or false"),
        int: (numbers.Integral, "a whole number"),
        float: (numbers.Real, "a number"),
        str: ((str, os.PathLike), "text"),
    }[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):  # type: ignore[arg-type]
        raise OptisimError(f"{name} must be {words}, not {value!r}")
    if kind is float and not math.isfinite(value):
        raise OptisimError(f"{name} must be finite, not {value}")
    if kind is str and re.search("[\ud800-\udfff]", str(value)):
        raise OptisimError(f"{name} has a name that is not UTF-8 ({one_line(str(value))}): rename it")
    # Whole numbers end up in 32 bits.
    for word, limit in ({"at_most": 2**31 - 1} | dict(limits) if kind is int else limits).items():
        if not _LIMITS[word](value, limit):
            wanted = "positive" if (word, limit) == ("above", 0) else f"{word.replace('_', ' ')} {limit}"
            raise OptisimError(f"{name} must be {wanted}, not {value}")
    return kind(value)


def read_toml(path: str | Path) -> dict[str, Any]:
    with reading(path):
        return tomllib.loads(decode_text(Path(path).read_bytes()))
