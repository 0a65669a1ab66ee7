"""A driver made of slmsuite's modulator and camera objects."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optisim.errors import OptisimError


class SlmsuiteDriver:
    """Phase modulators and a camera from slmsuite, with a function that shows an image. It gives whole frames.

    slmsuite applies the modulator's look-up table and wavefront correction, and the camera's window, orientation,
    averaging and HDR. The exposure stays as you set it.

    Args:
      slm: an slmsuite `SLM`, or a list of them in the order that light meets them.
      camera: an slmsuite `Camera`.
      show: shows an array of `image_shape`, with values from 0 to 1, and returns when the display has changed.
      image_shape: (height, width).
      window: the (rows, columns) of modulator pixels to train, in the middle of the panel.
      binning: drive blocks of so many pixels a side as one, which multiplies the design's `pitch_um`.
      show_settle_s: how long to wait after `show`.
      outside: the phase of the rest of the panel, in radians. By default it is a checkerboard of 0 and π, which sends
        stray light to the steepest angles.
    """

    def __init__(
        self,
        slm: Any,
        camera: Any,
        show: Callable[[np.ndarray], Any],
        image_shape: tuple[int, int] = (28, 28),
        window: tuple[int, int] = (256, 256),
        *,
        binning: int = 1,
        show_settle_s: float = 0.0,
        outside: float | None = None,
    ) -> None:
        self.slms = list(slm) if isinstance(slm, Sequence) else [slm]
        self.camera, self.show, self.show_settle_s, self.outside = camera, show, show_settle_s, outside
        self.window, self.binning = tuple(window), binning
        for one in self.slms:
            if binning < 1 or np.any(np.multiply(window, binning) > one.shape):
                raise OptisimError(f"a window of {window} with binning {binning} does not fit a panel of {one.shape}")
        self.input_shape, self.output_shape = tuple(image_shape), tuple(map(int, camera.shape))
        self.control_shape = (1, *(len(self.slms),) * (len(self.slms) > 1), math.prod(window))

    def _panel(self, shape: tuple[int, int], controls: np.ndarray) -> np.ndarray:
        """Phase delays in radians, as slmsuite takes them. They must be floats: it takes integers for grey levels."""
        panel = np.pi * (np.indices(shape).sum(axis=0) % 2) if self.outside is None else np.full(shape, self.outside)
        mask = np.kron(2 * np.pi * controls.reshape(self.window), np.ones((self.binning,) * 2))
        top, left = np.subtract(shape, mask.shape) // 2
        panel = panel.astype(np.float32)
        panel[top : top + mask.shape[0], left : left + mask.shape[1]] = mask
        return panel

    def capture(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        for slm, own in zip(self.slms, controls.reshape(len(self.slms), -1), strict=True):
            slm.set_phase(self._panel(slm.shape, own), settle=True)
        frames = np.empty((len(inputs), *self.output_shape), np.float32)
        for frame, image in zip(frames, inputs, strict=True):
            self.show(image)
            time.sleep(self.show_settle_s)
            self.camera.flush()  # a frame in its buffer may have been exposed before the change
            frame[:] = self.camera.get_image()
        return frames / self._full_scale

    @property
    def _full_scale(self) -> float:
        """slmsuite's averaging and software binning add counts up, which `bitresolution` allows for."""
        return float(self.camera.bitresolution * (1 - 2.0**-self.camera.bitdepth))
