"""The commands that train, or prepare for it."""

import argparse
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from optisim import devices
from optisim.cli.flags import (
    LISTED,
    OWN_IMPERFECTIONS,
    SWITCH,
    add_devices,
    add_model,
    add_settings,
    given_again,
    given_flags,
    print_metrics,
    settings_given,
)
from optisim.cli.parser import DRIVER_ALONE
from optisim.errors import OptisimError
from optisim.learning.config import SYSTEMS
from optisim.runs.building import Given
from optisim.runs.claim import latest_folder
from optisim.runs.folder import RunFolder
from optisim.runs.training import folder_to_resume, train_given
from optisim.settings import read_toml
from optisim.studies.hardware_check import check_hardware
from optisim.studies.reproduce import STUDIES, reproduce
from optisim.studies.sweeps import sweep


def _for_system(systems: Any, name: str, add_own: Callable[[argparse.ArgumentParser], None]) -> None:
    config_type = SYSTEMS[name]
    description = f"{config_type.__doc__} Values in brackets are the quick preset's."
    sub = systems.add_parser(name, help=config_type.__doc__, description=description)
    sub.add_argument("--preset", metavar="|".join(config_type.presets), help="where settings start [quick]")
    sub.add_argument("--config", type=Path, metavar="FILE.toml", help="overrides the preset; flags override both")
    add_own(sub)
    if name == "model":
        add_model(sub)
        sub.add_argument("--set", **OWN_IMPERFECTIONS)
    for subject, names in config_type.by_subject().items():
        add_settings(sub.add_argument_group(subject), config_type, names, with_values=True)


def _for_training(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--out", type=Path, metavar="RUN", help="the run folder [runs/SYSTEM, numbered if taken]")
    sub.add_argument("--resume", action="store_true", help="continue the run, if there is one")
    help = "replace the run in --out, once the new one has finished"
    sub.add_argument("--overwrite", action="store_true", help=help)
    sub.add_argument("--pictures", help="draw the run's pictures", **SWITCH)
    add_devices(sub, processes=True)


def _for_checking(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--json", action="store_true", help="print one JSON object")


def add_train(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_train)
    systems = sub.add_subparsers(dest="system", required=True, metavar="SYSTEM")
    for name in SYSTEMS:
        _for_system(systems, name, _for_training)


def _train(args: argparse.Namespace) -> None:
    config_type, flags = SYSTEMS[args.system], settings_given(args)
    with devices.in_step():
        given = Given(**given_again(args), hardware=flags.get("hardware") or None).loaded()
        settings = read_toml(args.config) if args.config else {}
        folder = folder_to_resume(RunFolder(args.out or latest_folder(args.system))) if args.resume else None
        if folder and folder.started and not args.preset:
            settings = folder.config() | settings
        config = config_type.from_file(args.preset or "quick", settings, flags, **given.usual_settings)
    run = train_given(config, given, args.out, resume=args.resume, overwrite=args.overwrite, pictures=args.pictures)
    if devices.leads():
        print_metrics(run.metrics)
        print(f"run folder: {run.path}")


def add_check_hardware(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_check_hardware)
    systems = sub.add_subparsers(dest="system", required=True, metavar="SYSTEM")
    for name in (name for name, config_type in SYSTEMS.items() if "hardware" in config_type.names()):
        _for_system(systems, name, _for_checking)
    _for_checking(sub := systems.add_parser(DRIVER_ALONE, help="a driver on its own, which is the default"))
    add_settings(sub, SYSTEMS["model"], ["hardware"], with_values=False)


def _check_hardware(args: argparse.Namespace) -> None:
    config, flags, own = None, settings_given(args), given_flags(args, "model", "task")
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


def add_sweep(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_sweep)
    sub.add_argument("file", type=Path, metavar="FILE.toml")
    sub.add_argument("--out", type=Path, metavar="FOLDER", help="for the runs, the table and plots [runs/sweep-FILE]")
    sub.add_argument("--data", metavar="SOURCE", help="train every point on this instead of the file's data")
    sub.add_argument("--epochs", type=int, metavar="N", help="shorten every training, for a first look")
    add_model(sub)
    add_devices(sub, processes=True)


def _sweep(args: argparse.Namespace) -> None:
    found = sweep(args.file, args.out, **given_flags(args, "data", "epochs"), **given_again(args))
    if devices.leads():
        print(f"{found.report()}\n\nsweep folder: {found.path}")
    if found.failed:
        share = f"{len(found.failed)} of {len(found.outcomes)} points"
        raise OptisimError(f"{share} failed, as sweep.csv lists; the first: {found.failed[0].error}")


def add_reproduce(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_reproduce)
    sub.add_argument("name", metavar="|".join(STUDIES))
    sub.add_argument("--data", metavar="[NAME=]SOURCE", help="data sets to use [download them all]", **LISTED)
    sub.add_argument("--only", metavar="PART", help="run only these parts", **LISTED)
    sub.add_argument("--out", type=Path, metavar="FOLDER", help="for runs and plots [runs/reproduce-NAME]")
    sub.add_argument("--epochs", type=int, metavar="N", help="shorten every training, for a first look")
    sub.add_argument("--seed", type=int, metavar="N", help="seed every training with this")
    add_devices(sub)


def _reproduce(args: argparse.Namespace) -> None:
    overrides = given_flags(args, "epochs", "seed")
    print(reproduce(args.name, args.out, data=args.data, only=args.only, overrides=overrides).table())
