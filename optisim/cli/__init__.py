"""The `optisim` command: parses arguments and prints."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from optisim.cli.parser import parse
from optisim.errors import OptisimError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # redirected output on Windows has no Greek letters
    if "jax" not in sys.modules and version("jaxlib").startswith(("0.10.", "0.11.")):
        # It logs two long errors, about a processor that does match, for each program that it loads from the cache.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        return _run(parse(list(sys.argv[1:] if argv is None else argv)))
    except OptisimError as error:
        return _refuse(error)
    except KeyboardInterrupt:
        print("stopped; train continues with --resume, and sweep and reproduce when run again", file=sys.stderr)
        return 130


def _run(args: argparse.Namespace) -> int:
    # These import JAX, for which `optisim --help` does not wait.
    from optisim.cli.compute import choose_devices, keep_compiled_programs
    from optisim.devices import FAILURES

    try:
        keep_compiled_programs()
        choose_devices(args)
        args.action(args)
    except FAILURES as error:
        return _refuse(error)
    return 0


def _refuse(error: BaseException) -> int:
    print("error:", *str(error).split(), file=sys.stderr)
    return 1
