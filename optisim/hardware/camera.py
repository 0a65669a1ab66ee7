"""The one way to the hardware: it guards what goes in, checks what comes out, and keeps every frame."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optisim.data.formats import read_arrays
from optisim.errors import OptisimError
from optisim.hardware.protocol import Hardware
from optisim.runs.files import write_arrays

# A failure or a kill loses at most the call that was under way.
FRAMES_PER_CALL = 64


class Capture(NamedTuple):
    inputs: Any
    controls: Any
    frames: Any


class Camera:
    """Captures have names. One that is already in `folder` is read back instead of being taken again."""

    def __init__(self, hardware: Hardware, folder: Path | None = None) -> None:
        self.hardware, self.folder = hardware, folder
        self._exposure: Capture | None = None
        stored = [path.stem.rpartition("_") for path in folder.glob("*.npz")] if folder else []
        self._sizes = {name: int(size) for name, _, size in stored if size.isdigit()}

    def frames_taken(self) -> int:
        """Every frame but those of the final test."""
        return sum(size for name, size in self._sizes.items() if not name.startswith("test"))

    def capture(
        self, name: str, inputs: Any, controls: Any, check: Callable[[np.ndarray], None] | None = None
    ) -> Capture:
        """Frames that fail `check` are not kept, so they are taken afresh once the fault is mended."""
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

    def device(self, name: str) -> Callable[[Any, Any], np.ndarray]:
        """The hardware as a network's device. Its calls are numbered under `name`."""
        numbers = count()
        return lambda inputs, controls: self.capture(f"{name}-{next(numbers):04d}", inputs, controls).frames

    def check_exposure(self, inputs: np.ndarray, controls: np.ndarray) -> None:
        """Show two dark frames and some typical inputs, and stop if the camera could not tell them apart."""

        def check(frames: np.ndarray) -> None:
            dark, lit = frames[:2], frames[2:]
            if lit.max() >= 0.99 and np.mean(lit == lit.max()) > 0.5:
                raise OptisimError(
                    "the camera is saturated: over half of its pixels are at full scale. Lower the exposure"
                )
            if np.abs(lit - dark[0]).mean() <= 1.2 * np.abs(dark[1] - dark[0]).mean() + 1e-4:
                raise OptisimError(
                    "the camera is dark: lit inputs look like unlit ones. Check the light and the exposure"
                )

        self._exposure = self.capture(
            "exposure", np.concatenate([np.zeros((2, *inputs.shape[1:])), inputs]), controls, check
        )

    def _has_failed(self, capture: Capture) -> bool:
        """Whether well-lit inputs gave blank frames, or a fiftieth of the light that they gave at the start."""
        inputs, controls, frames = capture
        if len(inputs) < 16 or inputs.mean() < 0.01 or controls.mean() < 0.25:
            return False
        if np.ptp(frames) == 0 or self._exposure is None:
            return bool(np.ptp(frames) == 0)
        dark, again = self._exposure.frames[:2]
        noise, lit = np.abs(again - dark).mean(), np.abs(self._exposure.frames[2:] - dark).mean()
        dimmer = min(1, inputs.mean() / self._exposure.inputs.mean())
        return bool(lit > 5 * noise and np.abs(frames - dark).mean() < 1.1 * noise + 0.02 * lit * dimmer)

    def _read(self, name: str) -> Capture:
        assert self.folder
        return Capture(**read_arrays(self.folder / f"{name}_{self._sizes[name]}.npz"))

    def _call(self, name: str, inputs: np.ndarray, controls: np.ndarray, check: Callable | None) -> Capture:
        if self.folder and name in self._sizes:
            stored = self._read(name)
            if stored.inputs.shape != inputs.shape or not np.allclose(stored.controls, controls, atol=0.05):
                raise OptisimError(f"the stored capture {name} is not the one that this run now asks for")
            return stored
        kept = "; earlier captures are kept, so mend it and --resume" if self.folder else ""
        try:
            with redirect_stdout(sys.stderr):  # standard output is for results
                frames = np.array(self.hardware.capture(inputs.copy(), controls.copy()), np.float32)
        except Exception as error:
            raise OptisimError(f"the hardware's capture raised {type(error).__name__}: {error}{kept}") from error
        if frames.shape != (expected := (len(inputs), *self.hardware.output_shape)):
            raise OptisimError(f"the hardware's capture returned shape {frames.shape} instead of {expected}{kept}")
        if not np.isfinite(frames).all():
            raise OptisimError(f"the hardware's capture returned NaN or infinite values{kept}")
        capture = Capture(inputs, controls, frames)
        if check:
            check(frames)
        elif self._has_failed(capture):
            raise OptisimError(f"the camera went dark or saturated: its mean level is now {frames.mean():.3g}{kept}")
        if self.folder:
            write_arrays(self.folder / f"{name}_{len(inputs)}.npz", capture._asdict())
        self._sizes[name] = len(inputs)
        return capture


def _joined(calls: list[Capture]) -> Capture:
    inputs, controls, frames = zip(*calls, strict=True)
    return Capture(np.concatenate(inputs), controls[0], np.concatenate(frames))


def _safe(values: Any) -> np.ndarray:
    values = np.asarray(values, np.float32)
    if not np.isfinite(values).all():
        raise OptisimError("training diverged: values for the hardware are not finite, and were not sent")
    return np.clip(values, 0, 1)
