"""A sweep file, and the points that it stands for."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optisim.errors import OptisimError, unknown
from optisim.learning.config import Config

MAX_POINTS = 10_000


class Point(NamedTuple):
    """One combination of values from the grid's axes."""

    labels: dict[str, Any]  # its place on each axis
    settings: dict[str, Any]  # what those places set


@dataclass(frozen=True)
class Grid:
    """A parsed sweep file: the fixed settings, the axes to vary, and the points to skip."""

    config_type: type[Config]
    preset: str
    fixed: dict[str, Any]
    axes: dict[str, list[tuple[Any, dict[str, Any]]]]  # the label and the settings of each place
    skipped: list[dict[str, Any]]
    scaling_law: str
    pictures: bool
    model_fields: Sequence[str] = ()  # those of a user's model, which can be set and varied too

    def points(self) -> Iterator[Point]:
        for places in itertools.product(*self.axes.values()):
            labels = {name: label for name, (label, _) in zip(self.axes, places, strict=True)}
            if not any(all(labels[name] == label for name, label in skip.items()) for skip in self.skipped):
                yield Point(labels, {name: value for _, settings in places for name, value in settings.items()})

    def config(self, point: Point) -> Config:
        settings = {name: value for name, value in point.settings.items() if name not in self.model_fields}
        fixed = {name: value for name, value in self.fixed.items() if name not in self.model_fields}
        everything = self.fixed | point.settings
        if fields := {name: value for name, value in everything.items() if name in self.model_fields}:
            settings["model_fields"] = json.dumps(fields, sort_keys=True, default=str)
        return self.config_type.from_file(self.preset, {"system": self.config_type.system} | fixed, settings)


def folder_name(point: Point, config: Config) -> str:
    """A point's labels and a hash of its non-default settings, so that the name survives edits to the grid."""
    chosen = {f.name: value for f in dataclasses.fields(config) if (value := getattr(config, f.name)) != f.default}
    digest = hashlib.sha256(json.dumps([config.system, chosen], sort_keys=True, default=vars).encode()).hexdigest()
    words = re.sub(r"[^A-Za-z0-9.]+", "-", "-".join(map(str, point.labels.values())))[-60:].strip("-.")
    return f"{words or 'point'}-{digest[:10]}"


def read_grid(content: Mapping[str, Any], overrides: Mapping[str, Any], model_fields: Sequence[str] = ()) -> Grid:
    """Parse a sweep file's content. Other keys are fixed settings, so a run's config.toml with a [grid] is a sweep."""
    fixed = dict(content)
    if "system" not in fixed or not isinstance(fixed.get("grid"), Mapping) or not fixed["grid"]:
        raise OptisimError("a sweep needs a system, and a [grid] with a list of values for each setting to vary")
    config_type, preset = Config.of_system(fixed.pop("system")), str(fixed.pop("preset", "quick"))
    axes = {name: _places(name, values) for name, values in fixed.pop("grid").items()}
    skipped, law, pictures = fixed.pop("skip", []), str(fixed.pop("scaling_law", "")), fixed.pop("pictures", True)
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise OptisimError(f"this grid has {count:,} points, and a sweep takes at most {MAX_POINTS:,}")
    if not isinstance(pictures, bool):
        raise OptisimError(f"pictures must be true or false, not {pictures!r}")

    config_type.preset(preset)
    known, varied = config_type.names(), dict[str, str]()
    for axis, places in axes.items():
        for name in {name for _, settings in places for name in settings}:
            if name in overrides or varied.setdefault(name, axis) != axis:
                raise OptisimError(f"{name} is set twice: by the axis {axis}, and by another axis or a flag")
    for name in {*fixed, *overrides, *varied} - {*known, *model_fields}:
        if not config_type.could_be_imperfection(name):
            raise unknown("setting", name, [*known, *model_fields])
    skipped = _skipped_labels(skipped, axes)
    if law and not all(is_number(label) and label > 0 for label, _ in axes.get(law, [(None, {})])):
        raise OptisimError(f"scaling_law must name an axis of positive numbers, and '{law}' is not one")
    own_fields = [name for name in model_fields if name not in known]
    grid = Grid(config_type, preset, fixed | dict(overrides), axes, skipped, law, pictures, own_fields)
    if next(grid.points(), None) is None:
        raise OptisimError("skip leaves no point to train")
    return grid


def is_number(value: Any) -> bool:
    """Whether this is an int or a float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _places(axis: str, values: Any) -> list[tuple[Any, dict[str, Any]]]:
    """A value sets the setting that the axis is named for. A table sets several, and is labelled by its first."""
    if not isinstance(values, list | tuple | range) or not len(values):
        raise OptisimError(f"grid.{axis} must be a list of one or more values, not {values!r}")
    if axis in ("status", "error", "run"):
        raise OptisimError(f"an axis cannot be called {axis}, which is a column of the sweep's table")
    places = []
    for value in values:
        settings = dict(value) if isinstance(value, Mapping) else {axis: value}
        label = settings.pop("name") if "name" in settings else settings.get(axis, next(iter(settings.values()), ""))
        places.append((_label(label), settings))
    if len({label for label, _ in places}) < len(places):
        raise OptisimError(f"grid.{axis} lists a value twice, or has tables that need a name each to tell them apart")
    return places


def _label(value: Any) -> Any:
    return value if is_number(value) else str(value).lower() if isinstance(value, bool) else str(value)


def _skipped_labels(skipped: Any, axes: Mapping[str, list[tuple[Any, Any]]]) -> list[dict[str, Any]]:
    if not isinstance(skipped, list) or not all(isinstance(skip, Mapping) for skip in skipped):
        raise OptisimError("skip must be a list of tables, each with the labels of the points to leave out")
    skipped = [{name: _label(value) for name, value in skip.items()} for skip in skipped]
    for name, label in (entry for skip in skipped for entry in skip.items()):
        if name not in axes:
            raise unknown("axis to skip by", name, axes)
        if label not in (labels := [label for label, _ in axes[name]]):
            raise unknown(f"{name} to skip", repr(label), map(repr, labels))
    return skipped
