"""A simulated bench of phase modulators at small angles, by Fresnel integrals that share no code with the simulator.

A pixel is resolved into smaller squares, over which its voltage spreads. That, the ripple of the backplane, the curved
cover glass, the camera's ghost and the lamp's flicker have no exact term in the surrogate.
"""

import itertools
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax.scipy.ndimage import map_coordinates
from scipy.ndimage import convolve1d, gaussian_filter

from optisim.hardware.protocol import Shapes
from optisim.hardware.simulated import CameraPose, rng_for, sensed
from optisim.memory import require_memory
from optisim.systems.metasurface.layout import Layout, grid_sites

PARTS = 2  # squares along each side of a modulator's pixel
WAVELENGTHS = 6
# Behind random phases, a display that is all lit brings the camera to this share of its full scale.
EXPOSURE = 0.25
LARGEST_SINE = 0.15


def is_paraxial(layout: Layout) -> bool:
    """Whether this rig can stand for a bench: its angles are small, and its light grey and its masks phases."""
    space, config = layout.space(), layout.config
    sines = (space.reach_um(i, i + 1, axis) / gap_um for i, gap_um in enumerate(space.gaps_um) for axis in (0, 1))
    return max(sines) < LARGEST_SINE and config.surfaces == 1


def _steps(count: int, pitch: float) -> np.ndarray:
    return (np.arange(count) - (count - 1) / 2) * pitch


def _box(width: float) -> np.ndarray:
    """The weights that average over a width, in samples."""
    weights = np.clip((max(width, 1) + 1) / 2 - np.abs(_steps(2 * int(width / 2) + 3, 1)), 0, 1)
    return weights / weights.sum()


def _turned(phase: np.ndarray) -> np.ndarray:
    return np.cos(phase) + np.complex64(1j) * np.sin(phase)


def _chirp(to_um: np.ndarray, from_um: np.ndarray, area_um2: float) -> np.ndarray:
    return _turned(np.pi * (np.subtract.outer(to_um, from_um) ** 2 / area_um2 % 2).astype("f4"))


class FresnelRig:
    """With `pixel_um` it gives a whole camera's frames, and otherwise the design's readings. Severity 3 is harsh."""

    def __init__(self, layout: Layout, shapes: Shapes, seed: int, severity: float, pixel_um: float = 0.0) -> None:
        self.layout, self.config, self.seed, self.severity = layout, (config := layout.config), seed, severity
        self.input_shape, self.control_shape, self.output_shape = shapes
        rng, spectrum = np.random.default_rng(seed), config.spectra[0]
        # The lamp is redder and broader than its data sheet says.
        at = np.interp(_steps(WAVELENGTHS, 1 / WAVELENGTHS) + 0.5, np.cumsum(spectrum.weight), spectrum.wavelength_um)
        self.wavelength_um = np.unique(at.mean() * (1 + 0.004 * severity) + (at - at.mean()) * (1 + 0.1 * severity))
        self.axes_um = [_steps(PARTS * count, config.pitch_um / PARTS) for count in config.surface_shape]
        self.sites = grid_sites(layout.aperture_um, config.surface_shape, config.pitch_um)
        self.layers = [self._layer(rng, i) for i in range(config.layers)]

        turn, pitch_um = np.radians(0.5 * severity) * rng.uniform(-1, 1), layout.source_pitch_um
        display = np.stack(np.meshgrid(*(_steps(n, pitch_um) for n in layout.image_shape), indexing="ij"), -1)
        self.source_um = display.reshape(-1, 2) @ [[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]
        self.source_um += 0.3 * severity * pitch_um * rng.uniform(-1, 1, 2)
        self.source_gain = np.exp(0.015 * severity * rng.normal(size=layout.image_shape))

        self.magnification = sum(layout.gaps_um[1:]) / layout.gaps_um[0]
        self.step_um = min(layout.speckle_um, 2 * self.magnification * pitch_um) / 1.3
        if pixel_um:
            reach_um = (np.abs(layout.detector_um[:, :2]) + layout.detector_width_um).max(axis=0)[::-1]
            pose = CameraPose(reach_um, pixel_um, seed, severity)
            # A fine camera's frames are interpolated from every so many of its pixels.
            self.every = max(1, int(2 * self.step_um / pixel_um))
            self.output_shape, self.place_um, self.detector_um = pose.shape, pose.place_um(self.every), pixel_um
        else:
            self.place_um = layout.detector_um[:, 1::-1] + 0.1 * severity * layout.speckle_um * rng.normal(size=2)
            self.every, self.detector_um = 1, float(np.mean(layout.detector_width_um))
        radius = np.sum(self.place_um**2, axis=-1) / np.sum(self.place_um**2, axis=-1).max()
        self.vignetting = np.float32(1 - 0.1 * severity * radius).ravel()
        self.pixel_gain = np.exp(0.01 * severity * rng.normal(size=self.output_shape)).astype(np.float32)
        self.black = np.float32(0.01 + 0.3 * (rng.random(self.output_shape) < 1e-3 * severity * bool(pixel_um)))

        shift_um = self.magnification * np.abs(self.source_um).max(axis=0) * (config.layers == 1)
        reach_um = np.abs(self.place_um.reshape(-1, 2)).max(axis=0) + shift_um + self.detector_um
        self.plane_um = [_steps(2 * int(reach / self.step_um) + 5, self.step_um) for reach in reach_um]
        require_memory(6.0 * len(self.source_um) * self.place_um.size, "the simulated rig", "raise camera_pixel_um")
        self.gaps = list(map(self._gaps, self.wavelength_um))
        self._cached: tuple[bytes, np.ndarray] = b"", np.zeros(0)
        self.reflection = 0.01 * severity * self._transfer(None)
        self.gain = EXPOSURE / np.median(self._transfer(rng.random(self.control_shape)).sum(axis=0))

    def _layer(self, rng: np.random.Generator, index: int) -> dict[str, Any]:
        """A layer's flaws. Optical paths are in µm."""
        config, severity = self.config, self.severity
        y, x = np.meshgrid(*(axis / np.abs(axis).max() for axis in self.axes_um), indexing="ij")
        radius = x**2 + y**2
        shapes = radius, x**2 - y**2, 2 * x * y, (radius - 1) * x, (radius - 1) * y, radius**2 / 3, x**3 - 3 * x * y**2
        waves = np.tensordot(rng.choice([-1, 1], 7) * [0.3, 0.2, 0.1, 0.1, 0.08, 0.1, 0.04], shapes, 1)
        waves += 0.015 * sum(np.sin(a * y + b * x + c) for a, b, c in rng.normal(0, 8, (3, 3)))
        within = np.abs(_steps(PARTS, 1 / PARTS)) <= config.aperture_width / 2 + 0.25
        site = np.zeros(config.surface_shape)
        site[self.sites] = 1
        shift_um = 0.4 * severity * config.pitch_um * rng.uniform(-1, 1, 2) * (index > 0)
        axes_um = [axis + by for axis, by in zip(self.axes_um, shift_um, strict=True)]
        lens = 1 / focal_um if (focal_um := (*config.focal_lengths_um[index:], 0)[0]) else 0
        lamp = np.exp(-0.08 * severity * ((y - 0.2) ** 2 + (x + 0.1) ** 2) * (index == 0))
        return {
            "path_um": severity * config.wavelength_um * waves * (index in config.layers_with("phase")),
            "glass_um": 0.2 * severity * config.wavelength_um * radius,
            "amplitude": np.kron(site, np.outer(within, within)) * lamp,
            "response": 1 + 0.015 * severity * (rng.normal() * x + rng.normal() * y),
            "axes_um": axes_um,
            "lens": lens,
            "lens_um": -lens * np.add.outer(axes_um[0] ** 2, axes_um[1] ** 2) / 2,
        }

    def _masks(self, controls: np.ndarray | None) -> list[list[np.ndarray]]:
        """Each layer's amplitude, undelayed share, delay and other paths in µm. With no controls, its cover glass's."""
        config, severity, masks = self.config, self.severity, []
        drives = iter(() if controls is None else controls.reshape(-1, config.apertures))
        for index, layer in enumerate(self.layers):
            amplitude, leak, turns = layer["amplitude"], 0.0, np.zeros(())
            if controls is not None and index in config.layers_with("phase"):
                grey = np.zeros(config.surface_shape)
                grey[self.sites] = np.rint(255 * next(drives)) / 255
                turns = (1 - 0.08 * severity) * np.kron(grey ** (1 + 0.15 * severity), np.ones((PARTS, PARTS)))
                turns = gaussian_filter(turns, PARTS * 0.13 * severity, mode="nearest") * layer["response"]
                amplitude, leak = amplitude * (1 - 0.04 * severity * np.sin(np.pi * turns)), 0.03 * severity
            fixed_um = layer["glass_um" if controls is None else "path_um"] + layer["lens_um"]
            masks.append([np.asarray(part, "f4") for part in (amplitude, leak, config.wavelength_um * turns, fixed_um)])
        return masks

    def _gaps(self, wavelength_um: float) -> list[list[np.ndarray]]:
        """For each gap behind a layer, the Fresnel integral as a matrix along y and one along x."""
        gaps = []
        for layer, there, gap_um in zip(
            self.layers,
            [*(layer["axes_um"] for layer in self.layers[1:]), self.plane_um],
            self.layout.gaps_um[1:],
            strict=True,
        ):
            matrices = []
            for start, end in zip(layer["axes_um"], there, strict=True):
                # A square's own diffraction pattern narrows the light that leaves it.
                aside = np.subtract.outer(end, start * (1 - layer["lens"] * gap_um / 2)) * (start[1] - start[0])
                envelope = np.float32(np.sinc(aside / (wavelength_um * gap_um)) / len(start) / wavelength_um**0.5)
                matrices.append(envelope * _chirp(end, start, wavelength_um * gap_um))
            gaps.append(matrices)
        return gaps

    def _spread(self, masks: list, sources_um: np.ndarray) -> np.ndarray:
        """The intensity on a grid of the detector plane from each source point, over the spectrum."""
        total = np.zeros((len(sources_um), *map(len, self.plane_um)), np.float32)
        for wavelength_um, gaps in zip(self.wavelength_um, self.gaps, strict=True):
            arriving = zip(sources_um.T, self.layers[0]["axes_um"], strict=True)
            down, across = (_chirp(*pair, wavelength_um * self.layout.gaps_um[0]) for pair in arriving)
            field, wave = down[:, :, None] * across[:, None], np.float32(2 * np.pi / wavelength_um)
            for (amplitude, leak, delay_um, fixed_um), (down, across) in zip(masks, gaps, strict=True):
                field *= amplitude * (_turned(wave * delay_um) + leak) * _turned(wave * fixed_um)
                field = down @ (field.reshape(-1, field.shape[-1]) @ across.T).reshape(len(field), -1, len(across))
            total += field.real**2 + field.imag**2
        return total

    def _transfer(self, controls: np.ndarray | None) -> np.ndarray:
        """The light from each display pixel on each place. Behind one layer, all see one pattern, shifted."""
        masks, width_um = self._masks(controls), self.layout.source_width_um
        if len(self.layers) == 1:
            spread, image_um = self._spread(masks, np.zeros((1, 2))), self.magnification * width_um
        else:
            gauss_points = width_um / 12**0.5 * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
            spread, image_um = reduce(np.add, (self._spread(masks, self.source_um + by) for by in gauss_points)), 0
        for axis, side_um in itertools.product((1, 2), (self.detector_um, image_um)):
            spread = convolve1d(spread, _box(side_um / self.step_um), axis)
        index = (self.place_um.reshape(-1, 2) - [axis[0] for axis in self.plane_um]) / self.step_um
        return np.asarray(_sampled(spread, index, self.magnification * self.source_um / self.step_um))

    def capture(self, inputs: np.ndarray, controls: np.ndarray) -> np.ndarray:
        if self._cached[0] != controls.tobytes():
            self._cached = (
                controls.tobytes(),
                self.gain * self.vignetting * (self._transfer(controls) + self.reflection),
            )
        rng, severity = rng_for(self.seed, inputs, controls), self.severity
        shown = self.source_gain * (np.rint(255 * inputs) / 255) ** (1 + 0.4 * severity) + 0.001 * severity
        shown *= 1 + 0.002 * severity * rng.normal(size=(len(inputs), 1, 1))
        light = (np.float32(shown).reshape(len(inputs), -1) @ self._cached[1]).reshape(
            len(inputs), *self.place_um.shape[:-1]
        )
        if self.every > 1:
            down, across = (
                np.float32(np.maximum(0, 1 - np.abs(np.arange(fine)[:, None] / self.every - np.arange(coarse))))
                for fine, coarse in zip(self.output_shape, light.shape[1:], strict=True)
            )
            light = down @ light @ across.T
        light = light.reshape(len(inputs), *self.output_shape)
        light += np.float32(0.003 * severity) * np.flip(light, axis=tuple(range(1, light.ndim)))
        return sensed(rng, self.pixel_gain * light + self.black, full_well=3e4, read_noise=6, bits=12)


@jax.jit
def _sampled(spread: jax.Array, index: jax.Array, moves: jax.Array) -> jax.Array:
    """Each source's pattern, or the one that they share, at the places moved by that source's shift."""
    at = partial(map_coordinates, order=1)
    if len(spread) == 1:
        return jax.vmap(lambda move: at(spread[0], list((index + move).T)))(moves)
    return jax.vmap(lambda own: at(own, list(index.T)))(spread)
