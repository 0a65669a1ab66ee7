"""A small modulator bench for tests, in NumPy, which imports nothing of optisim's."""

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates

DESIGN = {
    "image_side": 6,
    "pixel_um": 200.0,
    "apertures": 24**2,
    "pitch_um": 16.0,
    "bandwidth": 0.0,
    "wavelengths": 0,
    "source_distance_um": 100_000.0,
    "detector_distance_um": 100_000.0,
    "focal_lengths_um": (50_000.0,),
    "pairs": 1,
    "detector_pitch_um": 700.0,
    "detector_size_um": 100.0,
    "logit_scale": 15.0,
    "batch_size": 50,
}


class FourierBench:
    """The lens images the display, so each pixel is spread by the pupil's Fourier transform. The camera is askew."""

    input_shape, control_shape, output_shape = (6, 6), (1, 24**2), (80, 96)
    pixel_um, padded = 42.0, 192

    def __init__(self, turn_rad=0.05, mirrored=True, offset=(3.0, -4.0)):
        self.frames, self.rng = 0, np.random.default_rng(0)
        y, x = np.meshgrid(*[np.linspace(-1, 1, 24)] * 2, indexing="ij")
        self.aberration = 2.5 * (x**2 - y**2) + 1.5 * x * y + x**3
        self.aim(turn_rad, mirrored, offset)

    def aim(self, turn_rad, mirrored, offset):
        rows, columns = np.indices(self.output_shape) - (np.array([39.5, 47.5]) + offset)[:, None, None]
        seen_um = self.pixel_um * (columns * (-1 if mirrored else 1) + 1j * rows) * np.exp(1j * turn_rad)
        row, column = 200 * (np.indices((6, 6)).reshape(2, -1, 1, 1) - 2.5)
        self.step_um = 0.532 * 100_000 / 16 / self.padded
        self.at = np.stack([seen_um.imag + row, seen_um.real + column]) / self.step_um

    def capture(self, inputs, controls):
        self.frames += len(inputs)
        phase = gaussian_filter(1.7 * np.pi * controls.reshape(24, 24) ** 1.2, 0.35, mode="nearest")
        pupil = (np.exp(1j * phase) + 0.05) * np.exp(1j * self.aberration)
        spread = np.abs(np.fft.fft2(pupil, (self.padded,) * 2)) ** 2 / 24**4
        spread = gaussian_filter(spread, 200 / 12**0.5 / self.step_um, mode="wrap")
        each = map_coordinates(spread, self.at % self.padded, order=1, mode="nearest")
        each *= np.prod(np.sinc(self.at / self.padded), axis=0) ** 2
        light = 0.02 + 2 * np.tensordot(inputs.reshape(len(inputs), -1) ** 1.5, each, 1)
        return np.rint(4095 * np.clip(light + 2e-4 * self.rng.normal(size=light.shape), 0, 1)) / 4095


class SlowToSettle(FourierBench):
    """A call's first frame still shows the last call's controls."""

    before = np.zeros(24**2)

    def capture(self, inputs, controls):
        frames = super().capture(inputs, controls)
        frames[:1], self.before = super().capture(inputs[:1], self.before), controls
        return frames
