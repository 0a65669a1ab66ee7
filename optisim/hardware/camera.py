"""All access to hardware: it clips what is sent, checks the frames that come back, and stores the good ones."""

import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optisim.errors import OptisimError
from optisim.hardware.health import DARK_FRAMES, Capture, Health, check_exposure
from optisim.hardware.protocol import Hardware
from optisim.output.files import arrays_bytes, read_arrays
from optisim.output.ledger import Ledger

# A failure or a kill loses at most the call that was under way.
FRAMES_PER_CALL = 64
STORED = re.compile(r"(.+-\d{6})_(\d+)\.npz")


class Camera:
    """A hardware driver with a record of its captures, so that a resumed run need not take them again.

    Captures have names. One that is already in `folder` is read back. Cameras that share a folder each start their
    files' names with a `prefix`.
    """

    def __init__(self, hardware: Hardware, folder: Path | None = None, prefix: str = "") -> None:
        self.hardware, self.folder, self.prefix, self._health = hardware, folder, prefix, Health()
        self._last: tuple[str, Capture] | None = None
        files = folder.glob(f"{prefix}*.npz") if folder else ()
        stored = (STORED.fullmatch(path.name.removeprefix(prefix)) for path in files)
        self._sizes = {match[1]: int(match[2]) for match in stored if match}

    def frames_taken(self) -> int:
        """The number of frames captured, apart from those of the final test."""
        return sum(size for name, size in self._sizes.items() if not name.startswith("test"))

    def capture(
        self, name: str, inputs: Any, controls: Any, check: Callable[[np.ndarray], None] | None = None
    ) -> Capture:
        """Capture a frame for each input. Frames that fail `check` are not stored, so a resumed run retakes them."""
        inputs, controls = _safe(inputs), _safe(controls)
        calls = [
            self._call(f"{name}-{start:06d}", inputs[start : start + FRAMES_PER_CALL], controls, check)
            for start in range(0, len(inputs), FRAMES_PER_CALL)
        ]
        return _joined(calls)

    def recall(self, name: str) -> Capture:
        """A capture that an earlier attempt stored."""
        calls = [self._read(call) for call in sorted(self._sizes) if call.rpartition("-")[0] == name]
        if not calls:
            raise OptisimError(f"the capture {name} is missing from {self.folder}")
        return _joined(calls)

    def stand_in(self, name: str) -> Callable[[Any, Any], np.ndarray]:
        """A function that runs the hardware in place of some optics. Its captures are numbered under `name`."""
        numbers = count()
        return lambda inputs, controls: self.capture(f"{name}-{next(numbers):04d}", inputs, controls).frames

    def check_exposure(self, inputs: np.ndarray, controls: np.ndarray) -> None:
        """Show two dark frames and some typical inputs, and stop if the camera could not tell them apart."""

        def check(frames: np.ndarray) -> None:
            check_exposure(frames)
            if fault := Health().fault(Capture(shown, _safe(controls), frames), None, self._frames):
                raise OptisimError(fault)

        shown = _safe(np.concatenate([np.zeros((DARK_FRAMES, *inputs.shape[1:])), inputs]))
        self._health = Health(self.capture("exposure", shown, controls, check))

    @property
    def _remedy(self) -> str:
        return "; the good captures are kept, so mend it and --resume" if self.folder else ""

    def _failure(self, what: str) -> OptisimError:
        return OptisimError(f"the hardware's capture {what}{self._remedy}")

    def _path(self, name: str) -> Path:
        assert self.folder
        return self.folder / f"{self.prefix}{name}_{self._sizes[name]}.npz"

    def _read(self, name: str) -> Capture:
        return Capture(**read_arrays(self._path(name)))

    def _keep(self, name: str, capture: Capture) -> None:
        self._sizes[name] = len(capture.inputs)
        if self.folder:
            Ledger(self.folder.parent).write(self._path(name), arrays_bytes(capture._asdict()))

    def _set_aside(self, name: str) -> None:
        """Move a stored capture to where a resumed run does not look."""
        if self.folder:
            ledger, path = Ledger(self.folder.parent), self._path(name)
            aside = self.folder / "set-aside"
            ledger.write(aside / f"{len(list(aside.glob('*')))}-{path.name}", path.read_bytes())
            path.unlink()
        del self._sizes[name]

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

    def _call(self, name: str, inputs: np.ndarray, controls: np.ndarray, check: Callable | None) -> Capture:
        if self.folder and name in self._sizes:
            capture = self._read(name)
            same_inputs = capture.inputs.shape == inputs.shape and np.abs(capture.inputs - inputs).mean() < 0.02
            if not same_inputs or not np.allclose(capture.controls, controls, atol=0.05):
                raise OptisimError(f"the stored capture {name} is not the one that this run now asks for")
            self._last = None
            return capture
        capture, extra = Capture(inputs, controls, self._frames(inputs, controls)), []

        def show(inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
            extra.append(Capture(inputs, controls, self._frames(inputs, controls)))
            return extra[-1].frames

        if check:
            check(capture.frames)
        elif fault := self._health.fault(capture, self._last and self._last[1], show):
            if self._last and self._health.ends_like(self._last[1], capture):
                self._set_aside(self._last[0])
            raise OptisimError(fault + self._remedy)
        for number, checking in enumerate(extra):
            self._keep(f"{name}.check-{number:06d}", checking)
        self._keep(name, capture)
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
