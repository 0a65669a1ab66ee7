"""The list of commands. Only the one that is run is imported, since importing JAX takes seconds."""

import argparse
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn

from optisim.errors import OptisimError, unknown

DRIVER_ALONE = "driver"
# Each command's module, whose `add_NAME` gives it its flags and its action, and its help.
COMMANDS = {
    "train": ("training", "train one of the systems, or your own MODULE:FACTORY"),
    "check-hardware": ("training", "take a few frames before a long run; it has the flags of train"),
    "sweep": ("training", "train a grid of settings and seeds; a second call does what is missing"),
    "evaluate": ("runs", "test a run again"),
    "predict": ("runs", "print each image's path, a tab and its class or value"),
    "export": ("runs", "write the trained hardware to a file"),
    "inspect": ("lab_files", "say and draw what is understood of a lab's file"),
    "tolerance": ("runs", "measure the result against each imperfection, and the yield with all of them"),
    "report": ("runs", "write one self-contained page on a run, or on several side by side"),
    "spectrum": ("lab_files", "compute a ring bank's through and drop power"),
    "fit-ring": ("lab_files", "fit a ring's couplings, loss and group index to a laser sweep"),
    "reproduce": ("training", "measure a paper's results and print ours beside them"),
}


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


def parse(words: list[str]) -> argparse.Namespace:
    """The arguments of a command line, with the `action` that takes them."""
    parser = Parser(prog="optisim", description="Simulate and train neural networks made of incoherent light.")
    parser.add_argument("--version", action="version", version=f"optisim {version('optisim-jax')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, help) in COMMANDS.items():
        sub = commands.add_parser(name, help=help, description=help)
        if words[:1] == [name]:
            import_module("optisim.api")  # which defines the five systems
            getattr(import_module(f"optisim.cli.{module}"), "add_" + name.replace("-", "_"))(sub)
    return parser.parse_args(_in_full(words))


def _in_full(words: list[str]) -> list[str]:
    """A MODULE:FACTORY may stand in place of a system, and a driver may be checked without one."""
    command, first = (*words, "", "")[:2]
    is_check, has_driver = command == "check-hardware", any(word.startswith("--hardware") for word in words)
    if is_check and first.startswith("--") and first != "--help":
        return [command, DRIVER_ALONE, *words[1:]]
    if is_check and ":" in first and not has_driver:
        return [command, DRIVER_ALONE, "--hardware", *words[1:]]
    return [command, "model", "--model", *words[1:]] if (is_check or command == "train") and ":" in first else words
