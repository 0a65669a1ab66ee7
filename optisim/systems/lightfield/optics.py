"""An array of liquid-crystal neurons as `Optics`: from a display to a camera."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim.devices import processes
from optisim.hardware.camera import Camera
from optisim.hardware.protocol import Shapes
from optisim.hardware.surrogate import Surrogate
from optisim.hardware.view import View
from optisim.layers.conditions import Call
from optisim.layers.lightfield import each_colour, starting_controls
from optisim.layers.optics import PHOTONS, Imperfection, Optics, Writer
from optisim.physics import lightfield, source_rows
from optisim.physics.numerics import is_on, matmul, rounded, salted, stuck
from optisim.systems.lightfield import registration
from optisim.systems.lightfield.drive import picture_writers, through_lut
from optisim.systems.lightfield.pictures import neuron_array
from optisim.systems.lightfield.rig import LightFieldRig, WatchedScreen
from optisim.systems.lightfield.settings import LightFieldSettings
from optisim.systems.lightfield.surrogates.fnn import FnnSurrogate
from optisim.systems.lightfield.surrogates.loose import LooseSurrogate
from optisim.systems.lightfield.surrogates.panels import PanelSurrogate

# The frames that functional learning usually takes for each layer. Relays amplify a surrogate's errors.
PANEL_CAPTURES, DEEP_CAPTURES, LOOSE_CAPTURES = 1024, 3072, 4096


class LightFieldOptics(Optics):
    """Panels or loose neurons between two planes of one size. With 3 `colours`, every shape has a last axis for them.

    Attributes:
      neuron_um: each neuron's (x, y, z).
      dead: whether each is stuck clear.
    """

    settings: LightFieldSettings
    colours: int
    neuron_um: np.ndarray
    dead: np.ndarray
    finds_camera_scale = True
    describes_hardware = ("pixel_fill",)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.settings.image_side,) * 2 + (self.colours,) * (self.colours > 1)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.input_shape

    @property
    def control_shape(self) -> tuple[int, ...]:
        panels = self.settings.panels
        return (panels, *self.input_shape) if panels else (len(self.neuron_um), *self.input_shape[2:])

    @property
    def images_at_once(self) -> int:
        return 2000

    def training_bytes(self, batch_size: int) -> float:
        """Peak memory: a few arrays over all rays for each layer and channel, and a loose array's ray crossings."""
        config = self.settings
        if config.panels and source_rows.is_by_rows(config.image_side) and not config.hardware:
            paths = 8 if config.pixel_fill and config.misalignment_um and config.panels > 2 else 1
            for_each_pixel = 40 * batch_size * self.colours * config.layers + 200 * paths * config.image_side
            return float(config.image_side) ** 2 * for_each_pixel
        for_each_ray = 50 + 24 * self.colours * config.layers / processes() + 200 * bool(config.hardware)
        if config.pixel_fill and config.misalignment_um and config.panels > 2:
            for_each_ray += 110 * self.colours * config.layers  # room for every path that the moving panels could make
        crossings = 0 if config.panels else len(self.neuron_um) * (config.image_side * (1 + config.pixel_fill)) ** 2
        return float(config.image_side) ** 4 * for_each_ray + 50 * crossings

    def plan(self) -> lightfield.NeuronArray:
        config = self.current
        options: dict[str, Any] = {
            "leakage": config.leakage * (not config.lut),
            "shared_polarizers": config.shared_polarizers,
        }
        if config.panels:
            return lightfield.plan_panels(config.bench, config.panels, **options)
        return lightfield.plan_loose(config.bench, self.neuron_um, **options)

    def start_controls(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        start = starting_controls(key, shape, self.settings.start_spread, self.settings.start_open)
        return self.constrain({"controls": start})["controls"]

    def constrain(self, params: PyTree) -> PyTree:
        dead = self.dead.reshape(self.control_shape if self.colours == 1 else (*self.control_shape[:-1], 1))
        return params | {"controls": jnp.where(dead, 1, jnp.clip(params["controls"], 0, 1))}

    def whole_pixels(self) -> dict[str, Any]:
        return {} if self.current.pixel_fill else {"pixel_fill": 1.0}

    def imperfections(self) -> dict[str, Imperfection]:
        shifts = Imperfection([self.settings.bench.pitch_um * cells for cells in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)])
        return {
            **({"misalignment_um": shifts} if self.settings.panels else {}),
            "pixel_fill": Imperfection((0.9, 0.7, 0.5), off=1, random=False, replan=True),
            "stuck_fraction": super().imperfections()["stuck_fraction"],
            "drive_bits": Imperfection((8, 6, 5, 4, 3, 2, 1), random=False),
            "photons": PHOTONS,
        }

    def transfer(self, controls: Array) -> Array:
        """The transfer matrix of one colour channel."""
        return lightfield.transfer_matrix(self.tables, self._as_driven(controls))

    def _as_driven(self, controls: Array) -> Array:
        return through_lut(lut, controls)[1] if (lut := self.current.lut) else controls

    def _as_built(self, controls: Array) -> tuple[lightfield.NeuronArray, Array]:
        """One draw of the imperfect array, and of its controls."""
        array, config, (placing, sticking, _) = self.tables, self.current, jax.random.split(self.key, 3)
        if config.panels and is_on(shift_um := self.size("misalignment_um")):
            angle = jax.random.uniform(placing, (config.panels,), maxval=2 * jnp.pi)
            array = lightfield.shifted_panels(
                array, config.bench, shift_um * jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1)
            )
        if is_on(bits := self.size("drive_bits")):
            controls = rounded(controls, 1 / (2.0**bits - 1))
        controls = stuck(sticking, controls, self.size("stuck_fraction"), 0, 1)
        return array, self._as_driven(controls)

    def _through(self, device: Callable[[Array], tuple[Any, Array]], inputs: Array, controls: Array) -> Array:
        def shine(colour: int, images: Array, controls: Array) -> Array:
            return source_rows.frames(*device(controls), images.reshape(len(images), -1)).reshape(images.shape)

        return each_colour(shine, self.colours, inputs, controls)

    def light(self, inputs: Array, controls: Array) -> Array:
        return self._through(lambda controls: (self.tables, self._as_driven(controls)), inputs, controls)

    def simulate(self, inputs: Array, controls: Array) -> Array:
        return self._through(self._as_built, inputs, controls)

    def weighted_sums(self, inputs: Array, controls: Array, weights: Float[Array, "*frame sums"]) -> Array | None:
        """`frames @ weights` without forming the frames, or None if they are needed. The last sum is their mean."""
        conditions = self.conditions
        if (
            conditions.keep_frames
            or conditions.finding_for_batch
            or conditions.stand_ins
            or is_on(self.size("photons"))
        ):
            return None

        def shine(colour: int, images: Array, controls: Array, weights: Array) -> Array:
            folded = source_rows.weighted_sums(*self._as_built(controls), weights.reshape(len(weights), -1).T)
            return matmul(images.reshape(len(images), -1), folded)

        sums = each_colour(shine, self.colours, inputs, controls, jnp.moveaxis(weights, -1, 0))
        sums = sums if self.colours == 1 else sums.sum(axis=-1)
        conditions.calls.append(Call(self, inputs, controls, None, sums[:, -1].mean()))
        return sums

    @property
    def exposure_key(self) -> PRNGKeyArray:
        key, batch = jax.random.split(self.key, 3)[2], self.conditions.model_inputs
        key = key if batch is None else salted(key, batch)
        for _ in self.conditions.calls:
            key = jax.random.split(key)[0]
        return jax.random.split(key)[1]

    def throughput(self, inputs: Array, controls: Array) -> tuple[int, Array]:
        passed = self.light(inputs, controls).sum() / jnp.maximum(inputs.sum(), 1e-30)
        return 1, self.current.bench.absolute_gain() * passed

    def simulated_rig(self, params: PyTree, seed: int, severity: float) -> LightFieldRig:
        loose_um = None if self.settings.panels else self.neuron_um
        return LightFieldRig(self.settings.bench, Shapes.of(self), loose_um, seed=seed, severity=severity)

    def surrogate(self, params: PyTree) -> Surrogate:
        config = self.settings
        if config.surrogate == "fnn":
            return FnnSurrogate(config.image_side, self.colours, config.panels, config.cnn_depth, config.cnn_width)
        if not config.panels:
            return LooseSurrogate(config.bench, self.colours, LOOSE_CAPTURES, self.neuron_um)
        captures = PANEL_CAPTURES if config.layers == 1 else DEEP_CAPTURES
        return PanelSurrogate(config.bench, self.colours, captures, config.panels)

    def register(self, camera: Camera, pixel_um: float, *, as_designed: bool) -> View:
        light, bench = jax.jit(self.light), self.settings.bench
        return registration.register(bench, self.neuron_um, Shapes.of(self), light, camera, pixel_um)

    def camera_rig(self, params: PyTree, seed: int, severity: float, pixel_um: float) -> WatchedScreen:
        return WatchedScreen(self.simulated_rig(params, seed, severity), pixel_um)

    def arrays(self, params: PyTree) -> dict[str, np.ndarray]:
        """`controls` gets a first axis for the layers that pass through this one device."""
        controls, bench = np.reshape(params["controls"], (-1, *self.control_shape)), vars(self.settings.bench)
        found = {"controls": controls, "neuron_um": self.neuron_um, **bench}
        if lut := self.current.lut:
            found["grey"], found["controls"] = through_lut(lut, controls)
        return {name: np.asarray(value) for name, value in found.items()}

    def table(self, params: PyTree) -> dict[str, Any]:
        design = self.arrays(params)
        layer, neuron, colour = np.indices((len(design["controls"]), len(self.neuron_um), self.colours)).reshape(3, -1)
        x_um, y_um, z_um = self.neuron_um[neuron].T
        driven = {"control": design["controls"].ravel()} | (
            {"grey": design["grey"].ravel()} if "grey" in design else {}
        )
        return {"layer": layer, "x_um": x_um, "y_um": y_um, "z_um": z_um, "colour": colour, **driven}

    def writers(self) -> dict[str, Writer]:
        return picture_writers(self.current) if self.settings.panels else {}

    def pictures(self, params: PyTree) -> dict[str, Figure]:
        return {"array": neuron_array(self.neuron_um, self.arrays(params)["controls"][0], self.settings.bench)}

    def components(self, params: PyTree) -> dict[str, int]:
        return {"cell": math.prod(self.control_shape), "camera pixel": math.prod(self.output_shape)}
