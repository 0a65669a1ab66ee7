"""What optisim asks of hardware."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from optisim.errors import OptisimError

SIMULATED = "simulated"


class Hardware(Protocol):
    """A hardware driver: any object with the three shapes of an `Optics` and a `capture` method.

    Attributes:
      input_shape: of one input, in intensities from 0 to 1.
      control_shape: of the controls, which run from 0 to 1.
      output_shape: of one frame: the optics' readings, or the (rows, columns) of a whole camera.
    """

    input_shape: tuple[int, ...]
    control_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    def capture(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        """Set the controls, show each input, and read a frame for each.

        Args:
          inputs: of shape (batch, *input_shape), from 0 to 1.
          controls: one setting for the whole batch, of shape `control_shape`, from 0 to 1.

        Returns:
          Frames of shape (batch, *output_shape), from 0 to 1.
        """


class Shapes(NamedTuple):
    """The shapes of one input, of the controls and of one frame."""

    input_shape: tuple[int, ...]
    control_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    @classmethod
    def of(cls, optics: Any) -> "Shapes":
        return cls(*(tuple(getattr(optics, name)) for name in cls._fields))


def check_protocol(hardware: Hardware) -> None:
    """Refuse an object that is no driver."""
    for name in (*Shapes._fields, "capture"):
        if not hasattr(hardware, name):
            raise OptisimError(f"the hardware has no {name}")
    for name, shape in ((name, getattr(hardware, name)) for name in Shapes._fields):
        if np.ndim(shape) != 1 or not all(isinstance(size, int | np.integer) and size > 0 for size in shape):
            raise OptisimError(f"the hardware needs its {name} as a tuple of positive sizes, not {shape!r}")


def check_shapes(hardware: Hardware, expected: Shapes, label: str, frames_remedy: str = "") -> None:
    """Refuse a driver that cannot stand in for the optics with this label."""
    for name, shape in expected._asdict().items():
        if not np.array_equal(getattr(hardware, name), shape):
            raise OptisimError(
                f"the hardware's {name} is {getattr(hardware, name)}, but {label} needs {shape}: "
                "change the settings to match the hardware" + frames_remedy * (name == "output_shape")
            )
