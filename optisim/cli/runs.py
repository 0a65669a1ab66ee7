"""The commands on finished runs."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from optisim.cli.flags import (
    LISTED,
    OWN_IMPERFECTIONS,
    SWITCH,
    add_devices,
    add_model,
    add_settings,
    given_again,
    parse_sizes,
    print_metrics,
    settings_given,
)
from optisim.console import say
from optisim.errors import OptisimError
from optisim.learning.config import SYSTEMS
from optisim.output.panel import Panel
from optisim.output.tables import shown
from optisim.runs.run import load_run
from optisim.studies.report import write_report
from optisim.studies.tolerances import tolerance
from optisim.systems.metasurface import MetasurfaceConfig
from optisim.systems.metasurface.gds import MaskRules
from optisim.text import one_line

EXPORT_OPTIONS = (Panel, MaskRules)
INVERTING: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "help": "take the images' negatives"}


def _add_run(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    add_model(sub)
    add_devices(sub)


def _add_hardware(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--hardware", metavar="simulated|MODULE:FACTORY", help="measure on this hardware")
    help = "the hardware gives whole frames, and the run was not trained on its camera"
    sub.add_argument("--camera-pixel-um", type=float, metavar="X", help=help)


def add_evaluate(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_evaluate)
    _add_run(sub)
    sub.add_argument("--data", metavar="SOURCE", help="test on this instead of the run's own data")
    sub.add_argument("--json", action="store_true", help="print one JSON object with the keys of metrics.json")
    _add_hardware(sub)
    sub.add_argument("--invert", **INVERTING)
    sub.add_argument("--set", **OWN_IMPERFECTIONS)
    listed_so_far: set[str] = set()
    for name, config_type in SYSTEMS.items():
        new = set(config_type.after_training()) - listed_so_far
        group = sub.add_argument_group(f"imperfections for this test alone: {name}, and systems that share them")
        add_settings(group, config_type, new, with_values=False)
        listed_so_far |= new


def _evaluate(args: argparse.Namespace) -> None:
    run = load_run(args.run, **given_again(args), camera_pixel_um=args.camera_pixel_um)
    metrics = run.evaluate(args.data, invert=args.invert, **settings_given(args))
    if args.json:
        print(json.dumps(metrics))
    else:
        print_metrics(metrics)


def add_predict(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_predict)
    _add_run(sub)
    sub.add_argument("--invert", **INVERTING)
    _add_hardware(sub)
    sub.add_argument("images", nargs="+", metavar="IMAGE")


def _predict(args: argparse.Namespace) -> None:
    run = load_run(args.run, **given_again(args), camera_pixel_um=args.camera_pixel_um)
    found = run.predict_each(args.images, invert=args.invert)
    for path, in_file in zip(args.images, found, strict=True):
        for page, prediction in enumerate(in_file, 1):
            is_class = isinstance(prediction, str)
            cells = [one_line(prediction)] if is_class else np.float32(prediction).ravel().astype(str)
            print(one_line(path) + f":{page}" * (len(in_file) > 1), *cells, sep="\t")


def add_export(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_export)
    _add_run(sub)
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


def _export(args: argparse.Namespace) -> None:
    files = settings_given(args)
    options = {name: files.pop(name) for kind in EXPORT_OPTIONS for name in kind.names() if name in files}
    run = load_run(args.run, **given_again(args)).changed(**files)
    written = run.export(args.to, levels=args.levels, overwrite=args.overwrite, **options)
    metric = "accuracy" if "test_accuracy" in run.metrics else run.main_metric
    try:
        print(f"test {metric} as written: {shown(metric, run.accuracy_of(written, args.data))}")
    except OptisimError as error:
        say(f"its {metric} was not measured: {error}")


def add_tolerance(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_tolerance)
    _add_run(sub)
    sub.add_argument("--data", metavar="SOURCE", help="test on this instead of the run's own data")
    sub.add_argument("--only", metavar="SETTING", help="sweep only these imperfections", **LISTED)
    help = "your own sizes for an imperfection"
    sub.add_argument("--values", type=parse_sizes, metavar="NAME=X,Y", help=help, **LISTED)
    help = "what a device must reach to count for the yield; an accuracy as a fraction [one point under the run's]"
    sub.add_argument("--threshold", "--min-accuracy", type=float, metavar="X", help=help)
    sub.add_argument("--draws", type=int, default=20, metavar="N", help="random devices at each size [20]")
    sub.add_argument("--images", type=int, default=1000, metavar="N", help="test images at most [1000]")
    sub.add_argument("--seed", type=int, default=0, metavar="N", help="seeds the draws [0]")
    sub.add_argument("--out", type=Path, metavar="FOLDER", help="for tolerance.csv and tolerance.png [the run's]")


def _tolerance(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("data", "only", "threshold", "draws", "images", "seed")}
    run = load_run(args.run, **given_again(args))
    print(tolerance(run, values=dict(args.values), out=args.out or args.run, **options).report())


def add_report(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_report)
    sub.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders")
    help = "the .html page, or a .csv of the comparison alone [report.html]"
    sub.add_argument("--to", "--out", type=Path, default=Path("report.html"), metavar="FILE", help=help)
    sub.add_argument("--tolerances", help="measure the tolerances of runs that have none yet", **SWITCH)
    sub.add_argument("--data", metavar="SOURCE", help="measure every run's tolerances afresh on this data")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    add_model(sub)
    add_devices(sub)


def _report(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("data", "tolerances", "overwrite")}
    write_report(args.runs, args.to, **options, **given_again(args))
    print(args.to)
