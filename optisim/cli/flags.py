"""What several commands share: flags, those that are made from settings, and the printing of metrics."""

import argparse
import dataclasses
from collections.abc import Collection
from typing import Any, Literal, get_args, get_origin

from optisim.learning.config import Config
from optisim.learning.network import Metrics
from optisim.measurement import Measurement
from optisim.output.tables import metric_rows
from optisim.settings import Settings
from optisim.tasks import TASKS

# Marks the parsed arguments that are settings of a system.
SETTING = "setting:"
LISTED: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": True}


def add_settings(group: Any, config_type: type[Settings], names: Collection[str], *, with_values: bool) -> None:
    """Add a flag for each of these settings."""
    quick = config_type.preset() if issubclass(config_type, Config) else config_type()
    for field in (field for field in dataclasses.fields(config_type) if field.name in names):
        if isinstance(field.default, Measurement):
            helps = {f"{field.name}_{option}": help for option, help in field.default.options.items()}
            _add_flag(group, field.name, field.metadata["help"], metavar="FILE")
            for name, help in helps.items():
                _add_flag(group, name, help, metavar="FILE" if name.endswith("dark") else "TEXT")
            continue
        kind: Any = field.type
        is_list = get_origin(kind) is tuple
        kind = get_args(kind)[0] if is_list else kind
        options: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(kind) is Literal:
            options = {"type": type(get_args(kind)[0]), "metavar": "|".join(map(str, get_args(kind)))}
        options |= {"nargs": "*"} if is_list else {}
        value = getattr(quick, field.name)
        shown_value = (" ".join(map(str, value)) if isinstance(value, tuple) else str(value)) or "none"
        _add_flag(group, field.name, field.metadata["help"] + f" [{shown_value}]" * with_values, **options)


def _add_flag(group: Any, name: str, help: str, **options: Any) -> None:
    flag = "--" + name.replace("_", "-")
    group.add_argument(flag, dest=SETTING + name, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **options)


def settings_given(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were typed, by name."""
    flags = {name.removeprefix(SETTING): value for name, value in vars(args).items() if name.startswith(SETTING)}
    return flags | dict(getattr(args, "set", ()))


def given_flags(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these arguments that were typed."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def given_again(args: argparse.Namespace) -> dict[str, Any]:
    """What a run folder never imports, so that its user names it again."""
    return given_flags(args, "model", "task", "hardware")


def print_metrics(metrics: Metrics) -> None:
    for name, value in metric_rows(metrics):
        print(f"{name}: {value}")


def add_devices(parser: argparse.ArgumentParser, *, processes: bool = False) -> None:
    """Add `--devices`, and the flags that join several processes."""
    group = parser.add_argument_group("devices")
    group.add_argument("--devices", type=int, metavar="N", help="compute on N devices; a CPU is divided into N [1]")
    if processes:
        help = "join a Slurm or MPI job's other processes; those on one machine divide its GPUs"
        group.add_argument("--distributed", action="store_true", help=help)
        group.add_argument("--coordinator", metavar="HOST:PORT", help="or join them at process 0's address")
        group.add_argument("--processes", type=int, metavar="N", help="how many processes there are")
        group.add_argument("--process-id", type=int, metavar="N", help="which this one is, from 0")


def add_model(parser: argparse.ArgumentParser) -> None:
    """Add `--model` and `--task`."""
    group = parser.add_argument_group("your own model")
    group.add_argument("--model", metavar="MODULE:FACTORY", help="a class or function that makes the Flax model")
    group.add_argument("--task", metavar="|".join([*TASKS, "MODULE:FACTORY"]), help="what it is trained for [classify]")


def parse_sizes(text: str) -> tuple[str, list[float]]:
    """`NAME=1,2,3`."""
    name, _, sizes = text.partition("=")
    try:
        return name.replace("-", "_"), [int(v) if v.is_integer() else v for v in map(float, sizes.split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE or NAME=VALUE,VALUE, not '{text}'") from None


def parse_size(text: str) -> tuple[str, float]:
    """`NAME=1`."""
    name, (size, *more) = parse_sizes(text)
    if more:
        raise argparse.ArgumentTypeError(f"write one NAME=VALUE, with a decimal point, not '{text}'")
    return name, size


OWN_IMPERFECTIONS = {
    "type": parse_size,
    "metavar": "NAME=VALUE",
    "help": "an imperfection of your own optics",
    **LISTED,
}
