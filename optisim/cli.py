"""The `optisim` command: parses arguments and prints."""

import argparse
import dataclasses
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from optisim import devices
from optisim.console import say
from optisim.errors import FAILURES, OptisimError
from optisim.flags import Parser, add_devices, add_model, add_settings, parse_size, parse_sizes, settings_given
from optisim.learning.config import SYSTEMS
from optisim.learning.network import Metrics
from optisim.output.panel import Panel
from optisim.output.tables import metric_rows, shown
from optisim.runs.building import Given
from optisim.runs.claim import latest_folder
from optisim.runs.folder import RunFolder
from optisim.runs.run import load_run
from optisim.runs.training import folder_to_resume, train_given
from optisim.settings import read_toml
from optisim.studies.hardware_check import check_hardware
from optisim.studies.inspection import KINDS, inspect_file
from optisim.studies.report import write_report
from optisim.studies.reproduce import STUDIES, reproduce
from optisim.studies.sweeps import sweep
from optisim.studies.tolerances import tolerance
from optisim.systems.metasurface import MetasurfaceConfig
from optisim.systems.metasurface.gds import MaskRules
from optisim.systems.microring.fitting import fit_ring
from optisim.systems.microring.spectrum import write_spectrum
from optisim.text import one_line

EXPORT_OPTIONS = (Panel, MaskRules)
DRIVER_ALONE = "driver"


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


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
    for name, value in metric_rows(metrics):
        print(f"{name}: {value}")


def _given_again(args: argparse.Namespace) -> dict[str, Any]:
    return _given(args, "model", "task", "hardware")


def _train(args: argparse.Namespace) -> None:
    config_type, flags = SYSTEMS[args.system], settings_given(args)
    with devices.in_step():
        given = Given(**_given_again(args), hardware=flags.get("hardware") or None).loaded()
        settings = read_toml(args.config) if args.config else {}
        folder = folder_to_resume(RunFolder(args.out or latest_folder(args.system))) if args.resume else None
        if folder and folder.started and not args.preset:
            settings = folder.config() | settings
        config = config_type.from_file(args.preset or "quick", settings, flags, **given.usual_settings)
    run = train_given(config, given, args.out, resume=args.resume, overwrite=args.overwrite, pictures=args.pictures)
    if devices.leads():
        _print_metrics(run.metrics)
        print(f"run folder: {run.path}")


def _check_hardware(args: argparse.Namespace) -> None:
    config, flags, own = None, settings_given(args), _given(args, "model", "task")
    if not (hardware := flags.get("hardware")):
        raise OptisimError("say which hardware to check, with --hardware")
    if args.system != DRIVER_ALONE:
        settings = read_toml(args.config) if args.config else {}
        usual = Given(**own).loaded().usual_settings
        config = SYSTEMS[args.system].from_file(args.preset or "quick", settings, flags, **usual)
    found = check_hardware(hardware, config, **own)
    print(json.dumps(dataclasses.asdict(found)) if args.json else found.report())
    if found.problems:
        raise OptisimError(f"the hardware is not ready: {found.problems[0]}")


def _sweep(args: argparse.Namespace) -> None:
    found = sweep(args.file, args.out, **_given(args, "data", "epochs"), **_given_again(args))
    if devices.leads():
        print(f"{found.report()}\n\nsweep folder: {found.path}")
    if found.failed:
        share = f"{len(found.failed)} of {len(found.outcomes)} points"
        raise OptisimError(f"{share} failed, as sweep.csv lists; the first: {found.failed[0].error}")


def _evaluate(args: argparse.Namespace) -> None:
    run = load_run(args.run, **_given_again(args), camera_pixel_um=args.camera_pixel_um)
    metrics = run.evaluate(args.data, invert=args.invert, **settings_given(args))
    if args.json:
        print(json.dumps(metrics))
    else:
        _print_metrics(metrics)


def _predict(args: argparse.Namespace) -> None:
    run = load_run(args.run, **_given_again(args), camera_pixel_um=args.camera_pixel_um)
    found = run.predict_each(args.images, invert=args.invert)
    for path, in_file in zip(args.images, found, strict=True):
        for page, prediction in enumerate(in_file, 1):
            is_class = isinstance(prediction, str)
            cells = [one_line(prediction)] if is_class else np.float32(prediction).ravel().astype(str)
            print(one_line(path) + f":{page}" * (len(in_file) > 1), *cells, sep="\t")


def _export(args: argparse.Namespace) -> None:
    files = settings_given(args)
    options = {name: files.pop(name) for kind in EXPORT_OPTIONS for name in kind.names() if name in files}
    run = load_run(args.run, **_given_again(args)).changed(**files)
    written = run.export(args.to, levels=args.levels, overwrite=args.overwrite, **options)
    metric = "accuracy" if "test_accuracy" in run.metrics else run.main_metric
    try:
        print(f"test {metric} as written: {shown(metric, run.accuracy_of(written, args.data))}")
    except OptisimError as error:
        say(f"its {metric} was not measured: {error}")


def _inspect(args: argparse.Namespace) -> None:
    options = _given(args, *{option for kind in KINDS.values() for option in kind.options})
    print(inspect_file(args.kind, args.file, args.to, overwrite=args.overwrite, **options).summary())


def _tolerance(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("data", "only", "threshold", "draws", "images", "seed")}
    run = load_run(args.run, **_given_again(args))
    print(tolerance(run, values=dict(args.values), out=args.out or args.run, **options).report())


def _report(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("data", "tolerances", "overwrite")}
    write_report(args.runs, args.to, **options, **_given_again(args))
    print(args.to)


def _spectrum(args: argparse.Namespace) -> None:
    write_spectrum(args.bank, args.to, overwrite=args.overwrite)
    say(f"wrote {args.to}")


def _fit_ring(args: argparse.Namespace) -> None:
    options = {name: value for name, value in vars(args).items() if name not in ("action", "json")}
    fit = fit_ring(**options)
    print(json.dumps(fit.as_dict()) if args.json else fit.report())
    if args.to:
        say(f"wrote {args.to} and {args.to.with_suffix('.png')}")


def _reproduce(args: argparse.Namespace) -> None:
    overrides = _given(args, "epochs", "seed")
    print(reproduce(args.name, args.out, data=args.data, only=args.only, overrides=overrides).table())


def build_parser() -> Parser:
    """The parser of every command."""
    parser = Parser(prog="optisim", description="Simulate and train neural networks made of incoherent light.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[[argparse.Namespace], None], help: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=help, description=help)
        sub.set_defaults(action=action)
        return sub

    def on_run(name: str, action: Callable[[argparse.Namespace], None], help: str) -> argparse.ArgumentParser:
        sub = command(name, action, help)
        sub.add_argument("run", type=Path, metavar="RUN", help="a run folder")
        add_model(sub)
        add_devices(sub)
        return sub

    listed: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": True}
    help = "an imperfection of your own optics"
    own_imperfections = {"type": parse_size, "metavar": "NAME=VALUE", "help": help, **listed}

    def add_hardware(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--hardware", metavar="simulated|MODULE:FACTORY", help="measure on this hardware")
        help = "the hardware gives whole frames, and the run was not trained on its camera"
        sub.add_argument("--camera-pixel-um", type=float, metavar="X", help=help)

    def for_system(systems: Any, name: str, add_own: Callable[[argparse.ArgumentParser], None]) -> None:
        config_type = SYSTEMS[name]
        description = f"{config_type.__doc__} Values in brackets are the quick preset's."
        sub = systems.add_parser(name, help=config_type.__doc__, description=description)
        sub.add_argument("--preset", metavar="|".join(config_type.presets), help="where settings start [quick]")
        sub.add_argument("--config", type=Path, metavar="FILE.toml", help="overrides the preset; flags override both")
        add_own(sub)
        if name == "model":
            add_model(sub)
            sub.add_argument("--set", **own_imperfections)
        for subject, names in config_type.by_subject().items():
            add_settings(sub.add_argument_group(subject), config_type, names, with_values=True)

    def for_training(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--out", type=Path, metavar="RUN", help="the run folder [runs/SYSTEM, numbered if taken]")
        sub.add_argument("--resume", action="store_true", help="continue the run, if there is one")
        help = "replace the run in --out, once the new one has finished"
        sub.add_argument("--overwrite", action="store_true", help=help)
        sub.add_argument("--pictures", help="draw the run's pictures", **switch)
        add_devices(sub, processes=True)

    def for_checking(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--json", action="store_true", help="print one JSON object")

    sub = command("train", _train, "train one of the systems, or your own MODULE:FACTORY")
    systems = sub.add_subparsers(dest="system", required=True, metavar="SYSTEM")
    for name in SYSTEMS:
        for_system(systems, name, for_training)

    sub = command("check-hardware", _check_hardware, "take a few frames before a long run; it has the flags of train")
    systems = sub.add_subparsers(dest="system", required=True, metavar="SYSTEM")
    for name in (name for name, config_type in SYSTEMS.items() if "hardware" in config_type.names()):
        for_system(systems, name, for_checking)
    for_checking(sub := systems.add_parser(DRIVER_ALONE, help="a driver on its own, which is the default"))
    add_settings(sub, SYSTEMS["model"], ["hardware"], with_values=False)

    sub = command("sweep", _sweep, "train a grid of settings and seeds; a second call does what is missing")
    sub.add_argument("file", type=Path, metavar="FILE.toml")
    sub.add_argument("--out", type=Path, metavar="FOLDER", help="for the runs, the table and plots [runs/sweep-FILE]")
    sub.add_argument("--data", metavar="SOURCE", help="train every point on this instead of the file's data")
    sub.add_argument("--epochs", type=int, metavar="N", help="shorten every training, for a first look")
    add_model(sub)
    add_devices(sub, processes=True)

    sub = on_run("evaluate", _evaluate, "test a run again")
    sub.add_argument("--data", metavar="SOURCE", help="test on this instead of the run's own data")
    sub.add_argument("--json", action="store_true", help="print one JSON object with the keys of metrics.json")
    add_hardware(sub)

    inverting: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "help": "take the images' negatives"}
    sub.add_argument("--invert", **inverting)
    sub.add_argument("--set", **own_imperfections)
    listed_so_far: set[str] = set()
    for name, config_type in SYSTEMS.items():
        new = set(config_type.after_training()) - listed_so_far
        group = sub.add_argument_group(f"imperfections for this test alone: {name}, and systems that share them")
        add_settings(group, config_type, new, with_values=False)
        listed_so_far |= new

    sub = on_run("predict", _predict, "print each image's path, a tab and its class or value")
    sub.add_argument("--invert", **inverting)
    add_hardware(sub)
    sub.add_argument("images", nargs="+", metavar="IMAGE")

    sub = on_run("export", _export, "write the trained hardware to a file")
    help = ".npz or .csv; .gds or .stl for a metasurface; .png or .bmp for a modulator or panels"
    sub.add_argument("--to", type=Path, required=True, metavar="FILE", help=help)
    help = "round thicknesses, drives or weights to N steps"
    sub.add_argument("--levels", type=int, default=0, metavar="N", help=help)
    sub.add_argument("--data", metavar="SOURCE", help="measure the accuracy on this instead of the run's own data")
    sub.add_argument("--hardware", metavar="simulated|MODULE:FACTORY", help="measure the accuracy on this hardware")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")

    files = sub.add_argument_group("make the design with other files than it was trained with")
    add_settings(files, MetasurfaceConfig, ("material", "atoms", "lut"), with_values=False)
    for kind in EXPORT_OPTIONS:
        add_settings(sub.add_argument_group(kind.__doc__), kind, kind.names(), with_values=True)

    sub = command("inspect", _inspect, "say and draw what is understood of a lab's file")
    sub.add_argument("kind", choices=KINDS, metavar="|".join(KINDS))
    sub.add_argument("file", metavar="FILE")
    for option in dict.fromkeys(option for kind in KINDS.values() for option in kind.options):
        kinds, flag = [name for name, kind in KINDS.items() if option in kind.options], option.replace("_", "-")
        as_in_training = (f"--{name}-{flag}" for name in kinds if "-" not in name)
        sub.add_argument(f"--{flag}", *as_in_training, metavar="TEXT", help=KINDS[kinds[0]].options[option])
    sub.add_argument("--to", type=Path, metavar="FILE.png", help="draw it")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")

    help = "measure the result against each imperfection, and the yield with all of them"
    sub = on_run("tolerance", _tolerance, help)
    sub.add_argument("--data", metavar="SOURCE", help="test on this instead of the run's own data")
    sub.add_argument("--only", metavar="SETTING", help="sweep only these imperfections", **listed)
    help = "your own sizes for an imperfection"
    sub.add_argument("--values", type=parse_sizes, metavar="NAME=X,Y", help=help, **listed)
    help = "what a device must reach to count for the yield; an accuracy as a fraction [one point under the run's]"
    sub.add_argument("--threshold", "--min-accuracy", type=float, metavar="X", help=help)
    sub.add_argument("--draws", type=int, default=20, metavar="N", help="random devices at each size [20]")
    sub.add_argument("--images", type=int, default=1000, metavar="N", help="test images at most [1000]")
    sub.add_argument("--seed", type=int, default=0, metavar="N", help="seeds the draws [0]")
    sub.add_argument("--out", type=Path, metavar="FOLDER", help="for tolerance.csv and tolerance.png [the run's]")

    sub = command("report", _report, "write one self-contained page on a run, or on several side by side")
    sub.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders")
    help = "the .html page, or a .csv of the comparison alone [report.html]"
    sub.add_argument("--to", "--out", type=Path, default=Path("report.html"), metavar="FILE", help=help)
    sub.add_argument("--tolerances", help="measure the tolerances of runs that have none yet", **switch)
    sub.add_argument("--data", metavar="SOURCE", help="measure every run's tolerances afresh on this data")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    add_model(sub)
    add_devices(sub)

    sub = command("spectrum", _spectrum, "compute a ring bank's through and drop power")
    sub.add_argument("bank", type=Path, metavar="BANK.toml")
    sub.add_argument("--to", type=Path, required=True, metavar="FILE.csv|FILE.png")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")

    sub = command("fit-ring", _fit_ring, "fit a ring's couplings, loss and group index to a laser sweep")
    sub.add_argument("file", type=Path, metavar="FILE", help="a table in columns or rows, or a .mat file")
    sub.add_argument("--radius-um", type=float, required=True, metavar="R", help="or a racetrack's length over 2π")
    sub.add_argument("--through", required=True, metavar="COLUMN", help="a name, or a number from 1")
    sub.add_argument("--drop", metavar="COLUMN", help="the drop port of an add-drop ring")
    sub.add_argument("--add-drop", action="store_true", help="there is a drop bus, though its port was not measured")
    sub.add_argument("--coupled", metavar="under|over", help="which of two rings that give the same sweep [under]")
    help = "the drop port's known efficiency over the through port's; the couplers may then differ"
    sub.add_argument("--drop-gain-db", type=float, metavar="X", help=help)
    sub.add_argument("--n-group", type=float, metavar="X", help="the group index, if the sweep has one resonance")
    sub.add_argument("--wavelength", default="", metavar="COLUMN", help="if it is not found by its name or order")
    sub.add_argument("--wavelength-unit", default="", metavar="nm|um|m", help="if the file does not tell")
    sub.add_argument("--power-unit", default="", metavar="dB|linear", help="if the file does not tell")
    help = "the file for train microring and spectrum; a .png of the fit goes beside it"
    sub.add_argument("--to", type=Path, metavar="FILE.toml", help=help)
    sub.add_argument("--json", action="store_true", help="print one JSON object")
    sub.add_argument("--overwrite", action="store_true", help="replace the files if they exist")

    sub = command("reproduce", _reproduce, "measure a paper's results and print ours beside them")
    sub.add_argument("name", metavar="|".join(STUDIES))
    sub.add_argument("--data", metavar="[NAME=]SOURCE", help="data sets to use [download them all]", **listed)
    sub.add_argument("--only", metavar="PART", help="run only these parts", **listed)
    sub.add_argument("--out", type=Path, metavar="FOLDER", help="for runs and plots [runs/reproduce-NAME]")
    sub.add_argument("--epochs", type=int, metavar="N", help="shorten every training, for a first look")
    sub.add_argument("--seed", type=int, metavar="N", help="seed every training with this")
    add_devices(sub)
    return parser


def _in_full(words: list[str]) -> list[str]:
    """A MODULE:FACTORY may stand in place of a system, and a driver may be checked without one."""
    command, first = (*words, "", "")[:2]
    is_check, has_driver = command == "check-hardware", any(word.startswith("--hardware") for word in words)
    if is_check and first.startswith("--") and first != "--help":
        return [command, DRIVER_ALONE, *words[1:]]
    if is_check and ":" in first and not has_driver:
        return [command, DRIVER_ALONE, "--hardware", *words[1:]]
    return [command, "model", "--model", *words[1:]] if (is_check or command == "train") and ":" in first else words


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # redirected output on Windows has no Greek letters
    try:
        args = build_parser().parse_args(_in_full(list(sys.argv[1:] if argv is None else argv)))
        _choose_devices(args)
        args.action(args)
    except FAILURES as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        say("stopped; train continues with --resume, and sweep and reproduce when run again")
        return 130
    return 0
