"""A setting that names a file from the lab, and holds what was read from it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from matplotlib.figure import Figure

from optisim.console import say
from optisim.errors import OptisimError, reading, unknown
from optisim.text import one_line


@dataclasses.dataclass(frozen=True, repr=False)
class Measurement:
    """What was understood of a file. A run's settings hold these numbers, so that it never needs the file again.

    A subclass adds fields that are text or tuples of numbers, and defines `read`, `summary` and `picture`. An instance
    without a `file` is false, and stands for a setting that is left out.

    Attributes:
      options: help by name, for each keyword of `read`. The option `unit` of the setting `lut` is `--lut-unit`.
    """

    options: ClassVar[Mapping[str, str]] = {}

    file: str = ""  # its name alone, without the folders of the user's machine

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, tuple):
                numbers = np.asarray(value, float).ravel()
                if not np.isfinite(numbers).all():
                    raise OptisimError(f"{self.file} gives a {field.name} that is not finite")
                object.__setattr__(self, field.name, tuple(numbers.tolist()))
            else:
                object.__setattr__(self, field.name, one_line(value))

    @classmethod
    def read(cls, path: str, settings: Any = None) -> Self:
        """Read a file. `settings` are the others beside it, if there are any, which are not yet checked."""
        raise NotImplementedError

    def summary(self) -> str:
        """What was understood, in one line."""
        raise NotImplementedError

    def picture(self) -> Figure:
        """The same as a figure."""
        raise NotImplementedError

    @classmethod
    def of(cls, name: str, value: Any, settings: Any = None) -> Self:
        """The setting `name` from a path, a mapping of `file` and its options, or what `stored` gave."""
        if isinstance(value, cls):
            return value
        given: Any = {"file": value} if isinstance(value, str | os.PathLike) else value
        if not isinstance(given, Mapping) or not isinstance(given.get("file"), str | os.PathLike):
            raise OptisimError(f"{name} must name a file, not {value!r:.60}")
        if given.keys() == {field.name for field in dataclasses.fields(cls)}:
            with reading(f"the stored {name}"):
                return cls(**given)
        options = {key: str(option) for key, option in given.items() if key != "file"}
        for key in options.keys() - cls.options.keys():
            raise unknown(f"option of {name}", key, cls.options or ["file"])
        if not (path := os.fspath(given["file"])):
            for key in options:
                raise OptisimError(f"{name}_{key} says how to read a file: give it together with {name}")
            return cls()
        found = cls.read(os.path.expanduser(path), settings, **options)  # noqa: PTH111
        say(f"{name}: {found.file}: {found.summary()}")
        return found

    def stored(self) -> dict[str, Any] | str:
        """As `config.toml` holds it."""
        return dict(vars(self)) if self else ""

    def __bool__(self) -> bool:
        return bool(self.file)

    def __repr__(self) -> str:
        return f"{self.file} ({self.summary()})" if self else "none"


def measurements_in(*settings: Any) -> dict[str, Measurement]:
    """The settings that have been given a file, by name."""
    values = (entry for each in settings for entry in vars(each).items())
    return {name: value for name, value in values if isinstance(value, Measurement) and value}
