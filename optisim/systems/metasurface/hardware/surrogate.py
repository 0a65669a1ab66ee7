"""The surrogate of modulators in real light: the simulator's sums over areas and wavelengths, with fitted faults.

Apart from the response curve, every correction starts at zero. Each is multiplied by the size that it is expected to
have, so that one rate suits all.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, PRNGKeyArray, PyTree
from scipy.ndimage import zoom

from optisim.errors import as_bad_input
from optisim.hardware.camera import Camera
from optisim.hardware.health import DARK_FRAMES
from optisim.hardware.protocol import Shapes
from optisim.hardware.record import Capture
from optisim.hardware.surrogate import Surrogate, ceiling_of, cubic_weights, piecewise_linear, sensor_frames
from optisim.physics import real_light
from optisim.physics.grids import centred
from optisim.physics.numerics import einsum, matmul, phasor
from optisim.physics.quadrature import legendre_modes
from optisim.physics.regions import pixels, rectangles
from optisim.systems.metasurface.areas import on_grid
from optisim.systems.metasurface.hardware.response import PAIRS, measure_response
from optisim.systems.metasurface.hardware.steering import Steering
from optisim.systems.metasurface.layout import Layout

WAVELENGTHS, KNOTS = 5, 9
ORDERS = 9  # of the Legendre polynomials along each axis of the aberration
MARGIN = 1  # pixels around the display, into which its image may be moved
FIT_OPERATIONS = 6e9
BEND = np.sin(np.linspace(0, 2 * np.pi, KNOTS))


def _smooth(coefficients: Array, shape: tuple[int, ...]) -> Array:
    """A map of Legendre polynomials, whose higher orders are expected to be smaller."""
    orders = len(coefficients)
    down, across = (np.stack(legendre_modes(orders, centred(count, 1 / count)), axis=1) for count in shape)
    size = np.maximum(np.add.outer(np.arange(orders), np.arange(orders)) - 1, 1) ** -1.3
    return matmul(down, matmul(size * coefficients, across.T))


def _neighbours(values: Array, axis: int, step: int = 1) -> tuple[Array, Array]:
    """The values so many steps before and after, with the edges continued."""
    padded = jnp.pad(values, [(step * (i == axis),) * 2 for i in range(values.ndim)], "edge")
    return tuple(jax.lax.slice_in_dim(padded, at, at + values.shape[axis], axis=axis) for at in (0, 2 * step))  # type: ignore[return-value]


class BenchSurrogate(Surrogate):
    """A display, phase modulators and regions of a camera. Parallel surfaces have their own `z`."""

    captures = 2048
    warm_up_share = 0.4
    any_brightness = True

    def __init__(self, layout: Layout, shapes: Shapes) -> None:
        self.layout, self.config, self.shapes, self.steering = layout, layout.config, shapes, Steering(layout)
        self.own_captures = len(PAIRS) * len(self.steering.modulators)
        self.learning_rate = 0.03 if self.config.layers == 1 else 0.05

    # Probes.

    def exploring(self, rng: np.random.Generator, controls: np.ndarray, size: float) -> np.ndarray:
        targets_um = self.layout.detector_um[:, 1::-1]
        masks = np.reshape([self.steering.mosaic(rng, targets_um) for _ in controls], controls.shape)
        # Trained masks are rough, which plain gratings are not.
        return np.mod(masks + rng.choice([0, 0.5 * size]) * rng.normal(size=masks.shape), 1)

    def dithered(self, rng: np.random.Generator, controls: np.ndarray, size: float) -> np.ndarray:
        """Smooth and rough changes. Some add a common phase, which wraps the mask and so shows the response curve."""
        masks, shape = controls.reshape(-1, controls.shape[-1]), self.config.surface_shape
        smooth = [zoom(rng.normal(size=(6, 6)), np.divide(shape, 6), order=1)[*self.steering.site.T] for _ in masks]
        masks = np.clip(masks + size * (smooth + 0.3 * rng.normal(size=masks.shape)), 0, 1)
        masks = np.mod(masks + rng.random((len(masks), 1)), 1) if rng.random() < 0.25 else masks
        return masks.reshape(controls.shape)

    def probes(self, rng: np.random.Generator, inputs: np.ndarray) -> np.ndarray:
        """Half are typical. Half are grey blocks anywhere on the display, which other data may light."""
        half, (height, width), block = len(inputs) // 2, inputs.shape[1:], rng.integers(1, 4)
        coarse = (half, height // block + 1, width // block + 1)
        lit = (rng.random(coarse) < np.clip(1.3 * inputs.mean(), 0.1, 0.4)) * rng.uniform(0.3, 1.3, coarse)
        return np.concatenate([lit.repeat(block, 1).repeat(block, 2)[:, :height, :width].clip(0, 1), inputs[half:]])

    # Setting up.

    def _geometry(self, camera: Camera) -> list[dict[str, np.ndarray]]:
        place_um = self.layout.detector_um[:, 1::-1]
        side_um = np.broadcast_to(self.layout.detector_width_um, place_um.shape)[:, ::-1]
        designed = [{"place_um": place_um, "side_um": side_um, "display": np.eye(2)}] * self.config.surfaces
        return list(camera.view.found["surfaces"]) if camera.view else designed

    def _blank_regions(self) -> dict[str, np.ndarray]:
        count = len(self.layout.detector_um)
        return {
            "region_move": np.zeros((count, 2), "f4"),
            "gain": np.zeros(count, "f4"),
            "black": np.zeros(count, "f4"),
        }

    def _dark(self, camera: Camera) -> dict[str, np.ndarray]:
        """For each region, what an unlit display gives, and what the camera's view has already taken off."""
        exposure = camera.recall("exposure", DARK_FRAMES)
        dark = exposure.frames[:DARK_FRAMES].mean(axis=0) if exposure else np.zeros(self.shapes.output_shape, "f4")
        both = {"dark": dark, "taken_off": np.broadcast_to(np.float32(camera.dark), dark.shape)}
        return {name: levels.reshape(self.config.surfaces, -1) for name, levels in both.items()}

    def start(self, key: PRNGKeyArray, camera: Camera, captures: list[Capture]) -> tuple[PyTree, PyTree]:
        # A modulator that is shifted sideways acts as one that tilts the light, which its aberration can.
        modulator = {"range": (), "gamma": (), "curve": (KNOTS,), "response_map": (3, 3), "amplitude": (KNOTS,)}
        modulator |= {"crosstalk": (2, 3), "edge_loss": (2,), "edge_slope": (2, 2), "unmodulated": (2,)}
        modulator |= {"aberration": (ORDERS, ORDERS), "illumination": (5, 5)}
        shapes = {"display_gamma": (), "display_curve": (3,), "display_black": (), "display_map": (4, 4)}
        shapes |= {"display_gain": self.shapes.input_shape, "display_warp": (3, 2), "spectrum": (WAVELENGTHS,)}
        shapes |= {"reflection": (), "blur": (), "distortion": (6, 2), "vignetting": (6,), "veil": (), "exposure": ()}
        shapes |= {"camera_gamma": (), "camera_toe": ()}
        z: Any = {name: np.zeros(shape, "f4") for name, shape in shapes.items()} | self._blank_regions()
        blank, z["modulators"] = {name: np.zeros(shape, "f4") for name, shape in modulator.items()}, []
        for span, gamma, bend in measure_response(self.steering, camera, captures[0].inputs[-1]):
            curve = {"range": np.log(span) / 0.3, "gamma": np.log(gamma) / 0.4, "curve": bend * BEND / 0.025}
            z["modulators"].append(blank | {name: np.asarray(value, "f4") for name, value in curve.items()})

        frames, dark = np.concatenate([capture.frames for capture in captures]), self._dark(camera)
        level = np.abs(frames - dark["dark"].reshape(frames.shape[1:])).mean()
        tables = {"surfaces": self._geometry(camera), **dark, "level": level, "exposure": np.float32(1)}
        tables |= {"peak": frames.max(), "ceiling": ceiling_of(np.round(frames + camera.dark, 5))}
        planned, light = self.plan(tables), jax.jit(self._light)
        nominal = [light(z, planned["surfaces"][0], one.inputs, one.controls[0]).mean() for one in captures[:8]]
        return [z] * self.config.surfaces, tables | {"exposure": np.float32(level / np.mean(nominal))}

    def resume(self, z: PyTree, tables: PyTree, camera: Camera) -> tuple[PyTree, PyTree]:
        """If the camera was registered again, what was fitted of each region is dropped."""
        pairs = list(zip(self._geometry(camera), tables["surfaces"], strict=True))
        if all(np.array_equal(new["place_um"], old["place_um"]) for new, old in pairs):
            return z, tables
        surfaces = [new | {"display": old["display"]} for new, old in pairs]
        return [own | self._blank_regions() for own in z], tables | {"surfaces": surfaces, **self._dark(camera)}

    def plan(self, tables: PyTree) -> PyTree:
        return tables | {"surfaces": list(map(self._plan_surface, tables["surfaces"]))}

    def _plan_surface(self, found: dict[str, np.ndarray]) -> dict[str, Any]:
        layout, scale = self.layout, abs(np.linalg.det(found["display"])) ** 0.5
        scale = scale if abs(scale - 1) > 0.05 else 1  # the nominal pitch often makes the sums cheaper
        is_turned = abs(found["display"][0, 0]) < abs(found["display"][0, 1])
        shape: Any = tuple(side + 2 * MARGIN for side in layout.image_shape[:: -1 if is_turned else 1])
        sources = pixels(shape, scale * layout.source_pitch_um, scale * layout.source_width_um)
        space = layout.space(sources, rectangles(found["place_um"][:, ::-1], found["side_um"][:, ::-1]))
        spectrum = self.config.spectra[0].gauss_rule(WAVELENGTHS)

        def planned(samples: int, most: float = np.inf) -> real_light.Planner | None:
            with as_bad_input():
                planner = real_light.Planner(space, spectrum, samples=samples, wavelengths=WAVELENGTHS)
            return planner if planner.cost <= most else None

        coarse: Any = planned(self.config.samples)
        fine = next(filter(None, (planned(samples, FIT_OPERATIONS) for samples in (3, 2))), coarse)
        fit_plan = fine.plan(self.config.wavelength_um)
        step_plan = fit_plan if fine.cost == coarse.cost else coarse.plan(self.config.wavelength_um)
        drawn = min(step_plan.wavelengths_drawn, self.config.wavelengths or 3)
        clear = np.asarray(on_grid(layout, jnp.ones((1, self.config.layers, self.config.apertures))))
        y, x = (found["place_um"] / (np.abs(found["place_um"]).max() or 1)).T
        return {
            "fit_plan": fit_plan,
            "step_plan": replace(step_plan, wavelengths_drawn=drawn),
            "reflected": jax.jit(real_light.transfer_matrix)(fit_plan, clear, jax.random.key(0)).reshape(*shape, -1),
            "display": found["display"] / scale,
            "terms": np.stack([y, x, y * y, x * y, x * x, (x * x + y * y) ** 2 / 2], axis=1),
        }

    # The model.

    def _modulator(self, z: PyTree, controls: Array) -> Any:
        """One modulator's complex transmission, as a function of the design wavelength over the light's."""
        shape, drive = self.config.surface_shape, on_grid(self.layout, controls)
        turns = drive * jnp.exp(0.3 * z["range"]) * (drive + 0.01) ** (jnp.exp(0.4 * z["gamma"]) - 1)
        turns += 0.025 * piecewise_linear(drive, z["curve"])
        wanted = phase = 2 * np.pi * turns * (1 + 0.03 * _smooth(z["response_map"], shape))
        loss, slopes = 0.05 * piecewise_linear(drive, z["amplitude"]), []
        # The field of one pixel's voltage reaches into its neighbours. That smooths the phase, costs light where the
        # phase is steep, and tilts the wave within a pixel.
        for axis in (0, 1):
            near, far = (_neighbours(wanted, axis, step) for step in (1, 2))
            before, after = (value - wanted for value in near)
            phase += 0.1 * (z["crosstalk"][axis, 0] * before + z["crosstalk"][axis, 1] * after)
            phase += 0.02 * z["crosstalk"][axis, 2] * (sum(far) - 2 * wanted)
            loss += 0.005 * (z["edge_loss"][0] * (after - before) ** 2 + z["edge_loss"][1] * (after + before) ** 2)
            slopes.append(jnp.sin(0.15 * (after - before)))
        amplitude, unmodulated = jnp.exp(-loss), 0.07 * jax.lax.complex(*z["unmodulated"])
        pupil = jnp.exp(jax.lax.complex(0.1 * _smooth(z["illumination"], shape), _smooth(z["aberration"], shape)))
        pupil *= on_grid(self.layout, jnp.ones_like(controls))

        def at(ratio: Array) -> Complex[Array, "rows columns"]:
            field = flat = amplitude * jax.lax.complex(*phasor(ratio * phase))
            for axis, slope in enumerate(slopes):
                for step in (1, 2):
                    before, after = _neighbours(slope * flat, axis, step)
                    field += 0.2j / step * z["edge_slope"][axis, step - 1] * (after - before)
            return (field + unmodulated) * pupil

        return at

    def _transfer(self, z: PyTree, tables: PyTree, controls: Array, key: PRNGKeyArray | None) -> Array:
        """From the pixels of the display, wherever it is, to the regions."""
        config, plan = self.config, tables["fit_plan" if key is None else "step_plan"]
        by_layer = zip(self.steering.modulators, z["modulators"], controls.reshape(-1, config.apertures), strict=True)
        modulators = {layer: self._modulator(own, drive) for layer, own, drive in by_layer}
        clear = on_grid(self.layout, jnp.ones(config.apertures, complex))

        def masks(wavelength_um: Array) -> Array:
            ratio = config.wavelength_um / wavelength_um
            return jnp.stack([modulators[i](ratio) if i in modulators else clear for i in range(config.layers)])[None]

        weight = plan.weight * jnp.exp(0.5 * z["spectrum"][: len(plan.weight)])
        plan = replace(plan, weight=weight * plan.weight.sum() / weight.sum())
        found = real_light.transfer_matrix(plan, masks, jax.random.key(0) if key is None else key)
        found = found.reshape(tables["reflected"].shape) + 0.02 * z["reflection"] * tables["reflected"]

        # A region that is moved or blurred sees what it would of a display that is.
        rows, columns = (centred(count) for count in found.shape[:2])
        move = 0.3 * matmul(tables["terms"], z["distortion"]) + 0.1 * z["region_move"]
        down, across = (cubic_weights(at + by[:, None], at) for at, by in zip((rows, columns), move.T, strict=True))
        found = einsum("pxb,ybp->yxp", across, einsum("pya,abp->ybp", down, found))
        found += 0.1 * z["blur"] * (sum(_neighbours(found, 0)) + sum(_neighbours(found, 1)) - 4 * found)

        pixel = np.stack(np.meshgrid(*map(centred, self.shapes.input_shape), indexing="ij"), axis=-1).reshape(-1, 2)
        y, x = (matmul(pixel, tables["display"] + 0.02 * z["display_warp"][:2]) + 0.3 * z["display_warp"][2]).T
        return einsum("sx,sxp->sp", cubic_weights(x, columns), einsum("sy,yxp->sxp", cubic_weights(y, rows), found))

    def _light(
        self, z: PyTree, tables: PyTree, inputs: Array, controls: Array, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch regions"]:
        level = jnp.clip(inputs, 0, 1)
        level *= (level + 1e-3) ** (jnp.exp(0.5 * z["display_gamma"]) - 1)
        level += sum(
            0.1 * bend * level * (1 - level) * (2 * level - 1) ** k for k, bend in enumerate(z["display_curve"])
        )
        gain = jnp.exp(0.05 * (z["display_gain"] + _smooth(z["display_map"], self.shapes.input_shape)))
        shown = (gain * level + 0.005 * z["display_black"]).reshape(len(inputs), -1)
        light = matmul(shown, self._transfer(z, tables, controls, key))
        light += 0.05 * z["veil"] * light.mean(axis=1, keepdims=True)
        return light * jnp.exp(z["exposure"] + 0.2 * matmul(tables["terms"], z["vignetting"]) + 0.05 * z["gain"])

    def sampled(self, key: PRNGKeyArray | None, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array:
        frames = []
        surfaces = z, tables["surfaces"], controls, tables["dark"], tables["taken_off"]
        for own, planned, drive, dark, taken_off in zip(*surfaces, strict=True):
            signal = tables["exposure"] * self._light(own, planned, inputs, drive, key) / tables["peak"]
            black = dark + taken_off + 0.03 * own["black"] * tables["level"]
            frames.append(sensor_frames(own, tables, signal, black / tables["peak"]) - taken_off)
        return jnp.concatenate(frames, axis=1).reshape(len(inputs), *self.shapes.output_shape)

    def __call__(self, z: PyTree, tables: PyTree, inputs: Array, controls: Array) -> Array:
        return self.sampled(None, z, tables, inputs, controls)

    def penalty(self, z: PyTree) -> Array:
        """Towards the nominal bench, for corrections that others could mimic or that few captures tell of."""
        fine = [own[name] for own in z for name in ("display_gain", "region_move", "black")]
        fine += [one[name] for own in z for one in own["modulators"] for name in ("amplitude", "unmodulated")]
        if self.config.layers > 1:  # layers can undo each other's fine aberrations, and blur can hide a wrong one
            fine += [own[name] for own in z for name in ("spectrum", "blur", "veil")]
            is_fine = np.add.outer(np.arange(ORDERS), np.arange(ORDERS)) > 2
            fine += [3 * is_fine * one["aberration"] for own in z for one in own["modulators"]]
        return 1e-3 * jnp.array([jnp.mean(part**2) for part in fine]).sum()
