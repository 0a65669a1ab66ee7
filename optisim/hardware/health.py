"""Telling from its frames whether the hardware still works."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from optisim.errors import OptisimError
from optisim.hardware.record import Capture

DARK_FRAMES = 2
ABOVE_FULL_SCALE = "frames go above 1, which should be the camera's full scale: divide them by that"
STALE_RUN = 3  # this many equal frames in a row are looked into, even if the camera then recovers


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.abs(a - b).mean())


def check_exposure(frames: np.ndarray) -> None:
    """Stop if the camera cannot tell the dark frames at the start from the typical ones after them."""
    dark, lit = frames[:DARK_FRAMES], frames[DARK_FRAMES:]
    if lit.max() >= 0.99 and np.mean(lit > lit.max() - 1e-6) > 0.5:
        raise OptisimError("the camera is saturated: over half of its pixels are at full scale. Lower the exposure")
    if _distance(lit, dark[0]) <= 1.2 * _distance(dark[1], dark[0]) + 1e-4:
        raise OptisimError("the camera is dark: lit inputs look like unlit ones. Check the light and the exposure")


@dataclass(frozen=True)
class Health:
    """Detects a dark, saturated or frozen camera, by comparison with the capture that passed `check_exposure`.

    Where frames only look suspicious, it shows a few inputs again to decide.
    """

    exposure: Capture | None = None

    def fault(self, capture: Capture, before: Capture | None, show: Callable[[Any, Any], np.ndarray]) -> str:
        """A description of the fault in this capture, or "" if there is none. `before` is the preceding capture."""
        if self._is_blank(capture):
            return f"the camera went dark or saturated: its mean level is now {capture.frames.mean():.3g}"
        if self._ends_unmoved(capture, before) and (fault := self._no_answer(capture, show)):
            return fault
        stale = _stale_run(capture)
        if stale is not None and np.ptp(show(capture.inputs[stale], capture.controls), 0).any():
            return "the camera gave one frame several times, for different inputs"
        return ""

    def ends_like(self, earlier: Capture, failed: Capture) -> bool:
        """Whether the fault in `failed` had already begun by the end of the `earlier` capture."""
        last, bad = earlier.frames[-1], failed.frames[-1]
        noise = self._noise_and_signal[0] if self.exposure else 0.0
        spread = max(noise, _distance(failed.frames[-min(2, len(failed.frames))], bad))
        repeated = len(earlier.frames) > 1 and (earlier.frames[-2:] == bad).all()
        return 0 < _distance(last, bad) <= 1.5 * spread or repeated

    @property
    def _noise_and_signal(self) -> tuple[float, float]:
        assert self.exposure
        dark, again = self.exposure.frames[:DARK_FRAMES]
        return _distance(again, dark), _distance(self.exposure.frames[DARK_FRAMES:], dark)

    def _is_blank(self, capture: Capture) -> bool:
        """Whether well-lit inputs gave blank frames, or a fiftieth of the light that they gave at the start."""
        inputs, controls, frames = capture
        if len(inputs) < 4 or inputs.mean() < 0.01 or controls.mean() < 0.25:
            return False
        if np.ptp(frames) == 0 or self.exposure is None:
            return bool(np.ptp(frames) == 0)
        (noise, signal), dimmer = self._noise_and_signal, min(1, inputs.mean() / self.exposure.inputs.mean())
        return signal > 5 * noise and _distance(frames, self.exposure.frames[0]) < 1.1 * noise + 0.02 * signal * dimmer

    def _ends_unmoved(self, capture: Capture, before: Capture | None) -> bool:
        """Whether the last frame is much like the one before it, though their inputs differ."""
        if len(capture.inputs) == 1 and before is None:
            return False
        earlier, index = (capture, -2) if len(capture.inputs) > 1 or before is None else (before, -1)
        change = _distance(capture.frames[-1], earlier.frames[index])
        shown = _distance(capture.inputs[-1], earlier.inputs[index])
        if not change or self.exposure is None:
            return bool(shown and not change)
        (noise, signal), (inputs, _, frames) = self._noise_and_signal, self.exposure
        usual_shown, usual_change = (_distance(a[DARK_FRAMES + 1 :], a[DARK_FRAMES:-1]) for a in (inputs, frames))
        level = _distance(capture.frames[-1], frames[0]) / signal
        unmoved = change <= max(1.5 * noise, 0.1 * level * usual_change)
        return unmoved and shown > 0.25 * usual_shown and signal > 5 * noise

    def _no_answer(self, capture: Capture, show: Callable[[Any, Any], np.ndarray]) -> str:
        """Show a dark input and a lit one, which must give different frames."""
        known = self.exposure or capture
        brightest = np.abs(known.frames - known.frames[0]).reshape(len(known.frames), -1).mean(axis=1).argmax()
        lit_input = known.inputs[brightest] if self.exposure else known.inputs.max(axis=0)
        dark, lit = show(np.stack([0 * lit_input, lit_input]), known.controls)
        if np.array_equal(dark, lit) and np.ptp(lit) > 0:
            return "the camera repeats one frame, whatever is shown"
        expected = _distance(known.frames[brightest], known.frames[0]) if self.exposure else 0
        if _distance(dark, lit) <= 0.2 * expected:
            return (
                "the frames no longer follow the inputs: the camera went dark or saturated, or the display has stopped"
            )
        return ""


def _stale_run(capture: Capture) -> slice | None:
    """The first few frames in a row that are equal though their inputs are not, and too detailed to be so by chance."""
    inputs, frames = (array.reshape(len(array), -1) for array in (capture.inputs, capture.frames))
    repeats = (frames[1:] == frames[:-1]).all(axis=1) & (inputs[1:] != inputs[:-1]).any(axis=1)
    for start in np.flatnonzero(repeats):
        if repeats[start : start + STALE_RUN - 1].sum() == STALE_RUN - 1 and len(np.unique(frames[start])) >= 8:
            return slice(start, start + STALE_RUN)
    return None
