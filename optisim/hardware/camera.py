"""All access to hardware: it clips what is sent, checks the frames that come back, and stores the good ones."""

import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optisim.errors import OptisimError
from optisim.hardware.agreement import Change, change_between
from optisim.hardware.health import DARK_FRAMES, Health, check_exposure
from optisim.hardware.protocol import Hardware
from optisim.hardware.record import Capture, Record
from optisim.hardware.view import View

# A failure or a kill loses at most the call that was under way. The pixels bound the memory that a call takes.
FRAMES_PER_CALL, PIXELS_PER_CALL = 64, 2**24
# How the names of these captures start.
TEST, REGISTRATION = "test", "register"


class Camera:
    """A hardware driver with a record of its captures, so that a resumed run need not take them again.

    Captures have names. One that is already in `folder` is read back. Cameras that share a folder each start their
    files' names with a `prefix`. With a `view`, whole frames are stored and their readings returned, but the final
    test keeps only its readings.
    """

    def __init__(
        self, hardware: Hardware, folder: Path | None = None, prefix: str = "", view: View | None = None
    ) -> None:
        self.hardware, self.view, self.record, self._health = hardware, view, Record(folder, prefix), Health()
        self._last: tuple[str, Capture] | None = None
        self._at_once = int(np.clip(PIXELS_PER_CALL // math.prod(hardware.output_shape), 1, FRAMES_PER_CALL))

    def through(self, view: View) -> "Camera":
        """The same camera and record, read through a view."""
        camera = Camera(self.hardware, view=view)
        camera.record = self.record
        return camera

    @property
    def dark(self) -> Any:
        """What the view takes off each reading."""
        return self.view.dark if self.view else 0.0

    def frames_taken(self, *only: str) -> int:
        """The number of frames before the final test, or of those whose names start with one of `only`."""
        sizes = self.record.sizes.items()
        return sum(size for name, size in sizes if (name.startswith(only) if only else not name.startswith(TEST)))

    def capture(
        self, name: str, inputs: Any, controls: Any, check: Callable[[np.ndarray], None] | None = None
    ) -> Capture:
        """Capture a frame for each input. Frames that fail `check` are not stored, so a resumed run retakes them."""
        inputs, controls = _safe(inputs), _safe(controls)
        step = FRAMES_PER_CALL if self._keeps_readings(name) else self._at_once
        calls = [
            self._call(f"{name}-{start:06d}", inputs[start : start + step], controls, check)
            for start in range(0, len(inputs), step)
        ]
        return _joined(calls)

    def unchecked(self, name: str, inputs: Any, controls: Any) -> np.ndarray:
        """The frames of probes that may well be dark or alike."""
        return self.capture(name, inputs, controls, lambda frames: None).frames

    def change_since(self, name: str, earlier: Capture) -> Change:
        """Show the one input of an earlier capture again. The first frame gives the devices time to settle."""
        frames = self.unchecked(name, earlier.inputs[[0, 0, 0]], earlier.controls)
        return change_between(earlier.frames, frames[1:], any_brightness=True)

    def recall(self, name: str, frames: int) -> Capture | None:
        """A capture that an earlier attempt stored, if it got so many frames."""
        calls = [call for call in sorted(self.record.sizes) if call.rpartition("-")[0] == name and call in self.record]
        if sum(self.record.sizes[call] for call in calls) < frames:
            return None
        return _joined(list(map(self._read, calls)))

    def forget(self, start: str) -> None:
        """Set aside the captures whose names start so, and a resumed run takes them again."""
        for name in [name for name in self.record.sizes if name.startswith(start)]:
            self.record.set_aside(name)

    def stand_in(self, name: str, taken: list[Capture] | None = None) -> Callable[[Any, Any], np.ndarray]:
        """A function that runs the hardware in place of some optics. It numbers its captures, and lists them."""
        numbers = count()

        def run(inputs: Any, controls: Any) -> np.ndarray:
            capture = self.capture(f"{name}-{next(numbers):04d}", inputs, controls)
            if taken is not None:
                taken.append(capture)
            return capture.frames

        return run

    def check_exposure(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        """Show two dark inputs and some typical ones, and stop if the camera cannot tell them apart. Gives the dark."""
        shown = _safe(np.concatenate([np.zeros((DARK_FRAMES, *inputs.shape[1:])), inputs]))
        if (capture := self.recall("exposure", len(shown))) is None:
            capture = self.capture("exposure", shown, controls, lambda frames: None)
            try:
                check_exposure(capture.frames + self.dark)
                if fault := Health().fault(capture, None, self._readings):
                    raise OptisimError(fault)
            except OptisimError:
                self.forget("exposure")
                raise
        self._health = Health(capture)
        return capture.frames[:DARK_FRAMES]

    @property
    def _remedy(self) -> str:
        return "; the good captures are kept, so mend it and --resume" if self.record.folder else ""

    def _failure(self, what: str) -> OptisimError:
        return OptisimError(f"the hardware's capture {what}{self._remedy}")

    def _keeps_readings(self, name: str) -> bool:
        return bool(self.view and (name.startswith(TEST) or not self.record.folder))

    def _seen(self, frames: np.ndarray) -> np.ndarray:
        return self.view(frames) if self.view else frames

    def _read(self, name: str) -> Capture:
        stored = self.record.read(name)
        return stored if self._keeps_readings(name) else stored._replace(frames=self._seen(stored.frames))

    def _frames(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        try:
            with redirect_stdout(sys.stderr):  # standard output is for results
                frames = np.array(self.hardware.capture(inputs.copy(), controls.copy()), np.float32)
        except Exception as error:
            raise self._failure(f"raised {type(error).__name__}: {error}") from error
        if frames.shape != (expected := (len(inputs), *self.hardware.output_shape)):
            raise self._failure(f"returned shape {frames.shape} instead of {expected}")
        if not np.isfinite(frames).all():
            raise self._failure("returned NaN or infinite values")
        return frames

    def _readings(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        starts = range(0, len(inputs), self._at_once)
        return np.concatenate([self._seen(self._frames(inputs[i : i + self._at_once], controls)) for i in starts])

    def _call(self, name: str, inputs: np.ndarray, controls: np.ndarray, check: Callable | None) -> Capture:
        if name in self.record:
            capture = self._read(name)
            same_inputs = capture.inputs.shape == inputs.shape and np.abs(capture.inputs - inputs).mean() < 0.02
            if not same_inputs or np.mean(np.abs(capture.controls - controls) > 0.05) > 0.001:  # phases may wrap
                raise OptisimError(f"the stored capture {name} is not the one that this run now asks for")
            self._last = None
            return capture
        only_readings, taken = self._keeps_readings(name), list[Capture]()

        def show(inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
            taken.append(
                Capture(inputs, controls, (self._readings if only_readings else self._frames)(inputs, controls))
            )
            return taken[-1].frames if only_readings else self._seen(taken[-1].frames)

        capture = Capture(inputs, controls, show(inputs, controls))
        if check:
            check(capture.frames)
        elif fault := self._health.fault(capture, self._last and self._last[1], show):
            if self._last and self._health.ends_like(self._last[1], capture):
                self.record.set_aside(self._last[0])
            raise OptisimError(fault + self._remedy)
        is_whole = not only_readings and (self.view is not None or name.startswith(REGISTRATION))
        for number, checking in enumerate(taken[1:]):
            self.record.keep(f"{name}.check-{number:06d}", checking, whole=is_whole)
        self.record.keep(name, taken[0], whole=is_whole)
        self._last = name, capture
        return capture


def _joined(calls: list[Capture]) -> Capture:
    inputs, controls, frames = zip(*calls, strict=True)
    return Capture(np.concatenate(inputs), controls[0], np.concatenate(frames))


def _safe(values: Any) -> np.ndarray:
    if isinstance(values, jax.core.Tracer):
        raise OptisimError("hardware cannot stand in for optics inside jit, scan or vmap")
    values = np.asarray(values, np.float32)
    if not np.isfinite(values).all():
        raise OptisimError("training diverged: values for the hardware are not finite, and were not sent")
    return np.clip(values, 0, 1)
