"""What optisim asks of hardware, and loading a user's driver."""

import importlib
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from optisim.errors import OptisimError

SIMULATED = "simulated"


class Hardware(Protocol):
    input_shape: tuple[int, ...]
    control_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    def capture(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        """Frames (batch, *output_shape) for inputs (batch, *input_shape) at one setting, all in [0, 1]."""


class Shapes(NamedTuple):
    input_shape: tuple[int, ...]
    control_shape: tuple[int, ...]
    output_shape: tuple[int, ...]


def driver_name(hardware: Hardware) -> str:
    return f"{type(hardware).__module__}:{type(hardware).__qualname__}"


def load_driver(name: str) -> Hardware:
    """Call `module:factory`, importing the module from the working directory or the Python path."""
    module, _, factory = name.partition(":")
    if not module or not factory:
        raise OptisimError(f"hardware must be '{SIMULATED}' or module:factory, not '{name}'")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        with redirect_stdout(sys.stderr):
            return getattr(importlib.import_module(module), factory)()
    except Exception as error:
        raise OptisimError(f"cannot load the hardware {name}: {type(error).__name__}: {error}") from error


def check_driver(hardware: Hardware, expected: Shapes) -> None:
    for name in (*Shapes._fields, "capture"):
        if not hasattr(hardware, name):
            raise OptisimError(f"the hardware has no {name}")
    for name, shape in expected._asdict().items():
        if not np.array_equal(getattr(hardware, name), shape):
            raise OptisimError(
                f"the hardware's {name} is {getattr(hardware, name)}, but this design needs {shape}: "
                "change the settings to match the hardware"
            )
