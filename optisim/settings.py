"""Frozen, self-checking settings. One declaration gives the TOML key, the flag, its help and its limits."""

import dataclasses
import inspect
import math
import numbers
import operator
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

import numpy as np

from optisim.errors import OptisimError, reading, unknown
from optisim.measurement import Measurement
from optisim.text import decode_text, one_line

S = TypeVar("S", bound="Settings")
# Settings, separated by spaces, and the condition without which they have no effect: whether it is met, and in words.
Need = tuple[str, Any, str]
_LIMITS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}


def setting(default: Any, help: str, **limits: float) -> Any:
    """Declare a field. Limits are any of `above`, `at_least`, `below` and `at_most`."""
    return dataclasses.field(default=default, metadata={"help": help, "limits": limits})


def imperfection(default: Any, help: str, **limits: float) -> Any:
    """Declare a field like `setting`, for an imperfection: one that can also be changed to test a trained device."""
    return dataclasses.field(default=default, metadata={"help": help, "limits": limits, "after_training": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of frozen dataclasses of settings. It checks every field's type and limits on construction."""

    # The first setting of each subject that this class declares, with the subject's title in `--help`.
    subjects: ClassVar[Mapping[str, str]] = {}
    # The settings that runs from before format 3 lack, at the values that describe those runs.
    before_format_3: ClassVar[Mapping[str, Any]] = {}

    def __post_init__(self) -> None:
        files = self.file_kinds()
        for field in (field for field in dataclasses.fields(self) if field.name not in files):
            value = _checked(field.name, getattr(self, field.name), field.type, field.metadata["limits"])
            object.__setattr__(self, field.name, value)
        for name, kind in files.items():
            object.__setattr__(self, name, kind.of(name, getattr(self, name), self))
        self.check()

    def check(self) -> None:
        """Raise for values that are wrong only in combination."""

    def needs(self) -> Iterator[Need]:
        """The conditions without which settings have no effect. A test checks that no setting's is left out."""
        return iter(())

    def idle_settings(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the condition that it lacks."""
        return {name: condition for names, met, condition in self.needs() if not met for name in names.split()}

    def refuse_idle(self, names: Iterable[str]) -> None:
        for name in names:
            raise OptisimError(f"{name} has no effect unless {self.idle_settings()[name]}: leave it out")

    @classmethod
    def after_training(cls) -> list[str]:
        """The names of the imperfections, which can be changed to test a trained device."""
        return [field.name for field in dataclasses.fields(cls) if field.metadata.get("after_training")]

    @classmethod
    def file_kinds(cls) -> dict[str, type[Measurement]]:
        """The settings that name a file, with what each reads."""
        return {f.name: type(f.default) for f in dataclasses.fields(cls) if isinstance(f.default, Measurement)}

    @classmethod
    def file_options(cls) -> dict[str, tuple[str, str]]:
        """The names that say how to read a file, such as `lut_unit`, each with its setting and option."""
        return {
            f"{name}_{option}": (name, option) for name, kind in cls.file_kinds().items() for option in kind.options
        }

    @classmethod
    def names(cls) -> list[str]:
        """Everything that can be set."""
        return [*(field.name for field in dataclasses.fields(cls)), *cls.file_options()]

    @classmethod
    def changeable(cls) -> list[str]:
        """The imperfections, with the options of those that name a file."""
        names = cls.after_training()
        return names + [key for key, (name, _) in cls.file_options().items() if name in names]

    @classmethod
    def by_subject(cls) -> dict[str, list[str]]:
        """The names of the settings under their subjects, with the class's own subjects first."""
        subject_of: dict[str, str] = {}
        for base in reversed(cls.__mro__):
            subject = "other"
            for name in (name for name in inspect.get_annotations(base) if name in cls.__dataclass_fields__):
                subject = vars(base).get("subjects", {}).get(name, subject)
                subject_of.setdefault(name, subject)
        own = [title for base in cls.__mro__ for title in vars(base).get("subjects", {}).values()]
        names = [field.name for field in dataclasses.fields(cls)]
        return {title: [name for name in names if subject_of[name] == title] for title in dict.fromkeys(own)}

    @classmethod
    def migrated(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings of a run from before format 3, as they would be written now."""
        return {**cls.before_format_3, **settings}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls._as_fields(values))

    @classmethod
    def _as_fields(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values with each option joined to its file. An unknown name is refused."""
        for name in values.keys() - cls.names():
            raise unknown("setting", name, cls.names())
        fields = dict(values)
        for key, (name, option) in cls.file_options().items():
            if key in fields:
                file = fields.get(name, "")
                file = {"file": file} if isinstance(file, str | os.PathLike) else file
                if not isinstance(file, Mapping) or not file.keys() <= {"file", *cls.file_kinds()[name].options}:
                    raise OptisimError(f"{key} says how to read a file: give it together with {name}")
                fields[name] = {**file, option: fields.pop(key)}
        return fields

    def with_files_read(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The changes, with what was read in place of each of these settings' files and its options."""
        own = {name: changes[name] for name in (*self.file_kinds(), *self.file_options()) if name in changes}
        read = {name: self.file_kinds()[name].of(name, value, self) for name, value in self._as_fields(own).items()}
        return {name: value for name, value in changes.items() if name not in own} | read

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **self._as_fields(changes))

    def part(self, kind: type[S]) -> S:
        """The settings that this class shares with `kind`, on their own."""
        return kind(**{f.name: getattr(self, f.name) for f in dataclasses.fields(kind) if hasattr(self, f.name)})

    @classmethod
    def check_value(cls, name: str, value: Any) -> None:
        """Refuse numbers outside a setting's own limits."""
        for number in np.ravel(value).tolist():
            _checked(name, number, float, cls.__dataclass_fields__[name].metadata["limits"])


def _checked(name: str, value: Any, kind: Any, limits: Mapping[str, float]) -> Any:
    if get_origin(kind) is tuple:
        if isinstance(value, str) or not hasattr(value, "__len__"):
            raise OptisimError(f"{name} must be a list, not {value!r}")
        if get_args(kind)[0] is float:  # rows of numbers, such as rectangles, are read in turn
            value = [item for row in value for item in (row if isinstance(row, list | tuple | np.ndarray) else [row])]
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
    """The contents of a TOML file, in any encoding that `decode_text` reads."""
    with reading(path):
        return tomllib.loads(decode_text(Path(path).read_bytes()))
