"""The `optisim` command: parses arguments and prints."""

import argparse
import dataclasses
import io
import json
import os
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from optisim import devices
from optisim.console import say
from optisim.errors import FAILURES, OptisimError, unknown
from optisim.experiments import RECIPES
from optisim.experiments.recipe import Config, Metrics
from optisim.report.tables import metric_rows
from optisim.reporting import write_report
from optisim.reproduce import STUDIES, reproduce
from optisim.run import load_run
from optisim.runs.claim import latest_folder
from optisim.runs.folder import RunFolder
from optisim.settings import read_toml
from optisim.spectrum import write_spectrum
from optisim.sweeps import sweep
from optisim.text import one_line
from optisim.tolerances import tolerance
from optisim.training import folder_to_resume, train

# Marks the parsed arguments that are settings of a system.
SETTING = "setting:"


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, with the nearest flag."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise OptisimError(f"{message} (see {self.prog} --help)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, extra = super().parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in extra if word.startswith("--")):
            raise unknown("option", flag, self._option_string_actions)
        return namespace, extra


def _add_settings(group: Any, config_type: type[Config], names: Collection[str], *, with_values: bool) -> None:
    quick = config_type.preset()
    for field in (field for field in dataclasses.fields(config_type) if field.name in names):
        kind: Any = field.type
        options: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(kind) is Literal:
            options = {"type": type(get_args(kind)[0]), "metavar": "|".join(map(str, get_args(kind)))}
        elif get_origin(kind) is tuple:
            options = {"type": get_args(kind)[0], "nargs": "*", "metavar": "N"}
        help = (field.metadata["help"] + f" [{getattr(quick, field.name)}]" * with_values).replace("%", "%%")
        flag, key = "--" + field.name.replace("_", "-"), SETTING + field.name
        group.add_argument(flag, dest=key, default=argparse.SUPPRESS, help=help, **options)


def _settings_given(args: argparse.Namespace) -> dict[str, Any]:
    return {name.removeprefix(SETTING): value for name, value in vars(args).items() if name.startswith(SETTING)}


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _add_devices(parser: argparse.ArgumentParser, *, processes: bool = False) -> None:
    group = parser.add_argument_group("devices")
    group.add_argument("--devices", type=int, metavar="N", help="compute on N devices; a CPU is divided into N [1]")
    if processes:
        help = "join a Slurm or MPI job's other processes; those on one machine divide its GPUs"
        group.add_argument("--distributed", action="store_true", help=help)
        group.add_argument("--coordinator", metavar="HOST:PORT", help="or join them at process 0's address")
        group.add_argument("--processes", type=int, metavar="N", help="how many processes there are")
        group.add_argument("--process-id", type=int, metavar="N", help="which this one is, from 0")


def _choose_devices(args: argparse.Namespace) -> None:
    cluster, count = _given(args, "coordinator", "processes", "process_id"), getattr(args, "devices", None)
    if cluster or getattr(args, "distributed", False):
        # The library that joins CPUs greets on descriptor 1. Results keep that output, and it gets standard error.
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
        os.dup2(2, 1)
        devices.join_processes(**cluster)
        devices.use_devices(count)
    else:
        devices.use_devices(1 if count is None else count)


def _print_metrics(metrics: Metrics) -> None:
    for name, shown in metric_rows(metrics):
        print(f"{name}: {shown}")


def _train(args: argparse.Namespace) -> None:
    config_type, flags = RECIPES[args.system].config_type, _settings_given(args)
    with devices.in_step():
        settings = read_toml(args.config) if args.config else {}
        folder = folder_to_resume(RunFolder(args.out or latest_folder(args.system))) if args.resume else None
        if folder and folder.started and not args.preset:
            settings = folder.config() | settings
        config = config_type.from_file(args.preset or "quick", settings, flags)
    options = {name: getattr(args, name) for name in ("resume", "overwrite", "pictures")}
    run = train(config, args.out, hardware=flags.get("hardware") or None, **options)
    if devices.leads():
        _print_metrics(run.metrics)
        print(f"run folder: {run.path}")


def _sweep(args: argparse.Namespace) -> None:
    found = sweep(args.file, args.out, **_given(args, "data", "epochs"))
    if devices.leads():
        print(f"{found.report()}\n\nsweep folder: {found.path}")
    if found.failed:
        share = f"{len(found.failed)} of {len(found.outcomes)} points"
        raise OptisimError(f"{share} failed, as sweep.csv lists; the first: {found.failed[0].error}")


def _evaluate(args: argparse.Namespace) -> None:
    metrics = load_run(args.run, hardware=args.hardware).evaluate(
        args.data, invert=args.invert, **_settings_given(args)
    )
    if args.json:
        print(json.dumps(metrics))
    else:
        _print_metrics(metrics)


def _predict(args: argparse.Namespace) -> None:
    found = load_run(args.run, hardware=args.hardware).predict_each(args.images, invert=args.invert)
    for path, names in zip(args.images, found, strict=True):
        for page, name in enumerate(names, 1):
            print(one_line(path) + f":{page}" * (len(names) > 1), one_line(name), sep="\t")


def _export(args: argparse.Namespace) -> None:
    run = load_run(args.run, hardware=args.hardware)
    written = run.export(args.to, levels=args.levels, overwrite=args.overwrite)
    say(f"wrote {args.to}")
    try:
        print(f"test accuracy as written: {run.accuracy_of(written, args.data):.2%}")
    except OptisimError as error:
        say(f"its accuracy was not measured: {error}")


def _tolerance(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("data", "only", "draws", "images", "seed")}
    print(tolerance(load_run(args.run), out=args.out or args.run, **options).report())


def _report(args: argparse.Namespace) -> None:
    write_report(args.runs, args.to, data=args.data, tolerances=args.tolerances, overwrite=args.overwrite)
    print(args.to)


def _spectrum(args: argparse.Namespace) -> None:
    write_spectrum(args.bank, args.to, overwrite=args.overwrite)
    say(f"wrote {args.to}")


def _reproduce(args: argparse.Namespace) -> None:
    overrides = _given(args, "epochs", "seed")
    print(reproduce(args.name, args.out, data=args.data, only=args.only, overrides=overrides).table())


def build_parser() -> Parser:
    parser = Parser(prog="optisim", description="Simulate and train neural networks made of incoherent light.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[[argparse.Namespace], None], help: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=help, description=help)
        sub.set_defaults(action=action)
        return sub

    def on_run(name: str, action: Callable[[argparse.Namespace], None], help: str) -> argparse.ArgumentParser:
        sub = command(name, action, help)
        sub.add_argument("run", type=Path, metavar="RUN", help="a run folder")
        _add_devices(sub)
        return sub

    systems = command("train", _train, "train a device").add_subparsers(dest="system", required=True, metavar="SYSTEM")
    for name, recipe in RECIPES.items():
        summary = recipe.config_type.__doc__
        sub = systems.add_parser(name, help=summary, description=summary)
        sub.add_argument("--preset", metavar="|".join(recipe.config_type.presets), help="where settings start [quick]")
        sub.add_argument("--config", type=Path, metavar="FILE.toml", help="overrides the preset; flags override both")
        sub.add_argument("--out", type=Path, metavar="RUN", help=f"the run folder [runs/{name}, numbered if taken]")
        sub.add_argument("--resume", action="store_true", help="continue the run, if there is one")
        sub.add_argument(
            "--overwrite", action="store_true", help="replace the run in --out, once the new one has finished"
        )
        sub.add_argument(
            "--pictures", action=argparse.BooleanOptionalAction, default=True, help="draw the run's pictures"
        )
        _add_devices(sub, processes=True)
        group = sub.add_argument_group("settings (the quick preset's value in brackets)")
        _add_settings(group, recipe.config_type, recipe.config_type.__dataclass_fields__, with_values=True)

    sub = command("sweep", _sweep, "train a grid of settings and seeds; a second call does what is missing")
    sub.add_argument("file", type=Path, metavar="FILE.toml")
    sub.add_argument("--out", type=Path, metavar="FOLDER", help="for the runs, the table and plots [runs/sweep-FILE]")
    sub.add_argument("--data", metavar="SOURCE", help="train every point on this instead of the file's data")
    sub.add_argument("--epochs", type=int, metavar="N", help="shorten every training, for a first look")
    _add_devices(sub, processes=True)

    sub = on_run("evaluate", _evaluate, "test a run again")
    sub.add_argument("--data", metavar="SOURCE", help="test on this instead of the run's own data")
    sub.add_argument("--json", action="store_true", help="print one JSON object with the keys of metrics.json")
    sub.add_argument("--hardware", metavar="simulated|MODULE:FACTORY", help="measure on this hardware")

    inverting: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "help": "take the images' negatives"}
    sub.add_argument("--invert", **inverting)
    listed_so_far: set[str] = set()
    for name, recipe in RECIPES.items():
        new = set(recipe.config_type.after_training()) - listed_so_far
        group = sub.add_argument_group(f"imperfections for this test alone: {name}, and systems that share them")
        _add_settings(group, recipe.config_type, new, with_values=False)
        listed_so_far |= new

    sub = on_run("predict", _predict, "print each image's path, a tab and its class")
    sub.add_argument("--invert", **inverting)
    sub.add_argument("--hardware", metavar="simulated|MODULE:FACTORY", help="measure on this hardware")
    sub.add_argument("images", nargs="+", metavar="IMAGE")

    sub = on_run("export", _export, "write the trained hardware to a file")
    sub.add_argument(
        "--to",
        type=Path,
        required=True,
        metavar="FILE",
        help=".npz or .csv; .gds or .stl for a metasurface; .png for panels",
    )
    sub.add_argument(
        "--levels", type=int, default=0, metavar="N", help="round thicknesses, drives or weights to N steps"
    )
    sub.add_argument("--data", metavar="SOURCE", help="measure the accuracy on this instead of the run's own data")
    sub.add_argument("--hardware", metavar="simulated|MODULE:FACTORY", help="measure the accuracy on this hardware")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")

    listed: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    sub = on_run("tolerance", _tolerance, "measure accuracy against each imperfection")
    sub.add_argument("--data", metavar="SOURCE", help="test on this instead of the run's own data")
    sub.add_argument("--only", metavar="SETTING", help="sweep only these imperfections", **listed)
    sub.add_argument("--draws", type=int, default=20, metavar="N", help="random devices at each size [20]")
    sub.add_argument("--images", type=int, default=1000, metavar="N", help="test images at most [1000]")
    sub.add_argument("--seed", type=int, default=0, metavar="N", help="seeds the draws [0]")
    sub.add_argument("--out", type=Path, metavar="FOLDER", help="for tolerance.csv and tolerance.png [the run's]")

    sub = command("report", _report, "write one self-contained page on a run, or on several side by side")
    sub.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders")
    help = "the .html page, or a .csv of the comparison alone [report.html]"
    sub.add_argument("--to", "--out", type=Path, default=Path("report.html"), metavar="FILE", help=help)
    help = "measure the tolerances of runs that have none yet"
    sub.add_argument("--tolerances", action=argparse.BooleanOptionalAction, default=True, help=help)
    sub.add_argument("--data", metavar="SOURCE", help="measure every run's tolerances afresh on this data")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    _add_devices(sub)

    sub = command("spectrum", _spectrum, "compute a ring bank's through and drop power")
    sub.add_argument("bank", type=Path, metavar="BANK.toml")
    sub.add_argument("--to", type=Path, required=True, metavar="FILE.csv|FILE.png")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")

    sub = command("reproduce", _reproduce, "measure a paper's results and print ours beside them")
    sub.add_argument("name", metavar="|".join(STUDIES))
    sub.add_argument("--data", metavar="[NAME=]SOURCE", help="data sets to use [download them all]", **listed)
    sub.add_argument("--only", metavar="PART", help="run only these parts", **listed)
    sub.add_argument("--out", type=Path, metavar="FOLDER", help="for runs and plots [runs/reproduce-NAME]")
    sub.add_argument("--epochs", type=int, metavar="N", help="shorten every training, for a first look")
    sub.add_argument("--seed", type=int, metavar="N", help="seed every training with this")
    _add_devices(sub)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # redirected output on Windows has no Greek letters
    try:
        args = build_parser().parse_args(argv)
        _choose_devices(args)
        args.action(args)
    except FAILURES as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        say("stopped; train continues with --resume, and sweep and reproduce when run again")
        return 130
    return 0
