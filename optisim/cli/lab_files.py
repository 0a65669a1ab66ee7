"""The commands on a lab's files."""

import argparse
import json
from pathlib import Path

from optisim.cli.flags import (
    given_flags,
)
from optisim.console import say
from optisim.studies.inspection import KINDS, inspect_file
from optisim.systems.microring.fitting import fit_ring
from optisim.systems.microring.spectrum import write_spectrum


def add_inspect(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_inspect)
    sub.add_argument("kind", choices=KINDS, metavar="|".join(KINDS))
    sub.add_argument("file", metavar="FILE")
    for option in dict.fromkeys(option for kind in KINDS.values() for option in kind.options):
        kinds, flag = [name for name, kind in KINDS.items() if option in kind.options], option.replace("_", "-")
        as_in_training = (f"--{name}-{flag}" for name in kinds if "-" not in name)
        sub.add_argument(f"--{flag}", *as_in_training, metavar="TEXT", help=KINDS[kinds[0]].options[option])
    sub.add_argument("--to", type=Path, metavar="FILE.png", help="draw it")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def _inspect(args: argparse.Namespace) -> None:
    options = given_flags(args, *{option for kind in KINDS.values() for option in kind.options})
    print(inspect_file(args.kind, args.file, args.to, overwrite=args.overwrite, **options).summary())


def add_spectrum(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_spectrum)
    sub.add_argument("bank", type=Path, metavar="BANK.toml")
    sub.add_argument("--to", type=Path, required=True, metavar="FILE.csv|FILE.png")
    sub.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def _spectrum(args: argparse.Namespace) -> None:
    write_spectrum(args.bank, args.to, overwrite=args.overwrite)
    say(f"wrote {args.to}")


def add_fit_ring(sub: argparse.ArgumentParser) -> None:
    sub.set_defaults(action=_fit_ring)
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


def _fit_ring(args: argparse.Namespace) -> None:
    options = {name: value for name, value in vars(args).items() if name not in ("action", "json")}
    fit = fit_ring(**options)
    print(json.dumps(fit.as_dict()) if args.json else fit.report())
    if args.to:
        say(f"wrote {args.to} and {args.to.with_suffix('.png')}")
