"""`Optics`: any optical device as a Flax module."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim.errors import OptisimError, ShapeError
from optisim.layers.conditions import Call, Conditions, current_conditions
from optisim.layers.faults import Faults
from optisim.memory import require_memory
from optisim.output import figures
from optisim.physics.numerics import is_on, matmul, rounded, salted, stuck
from optisim.settings import Settings

SHAPES = ("input_shape", "control_shape", "output_shape")


class Imperfection(NamedTuple):
    """A quantity that `optisim.tolerance` sweeps.

    Attributes:
      values: the sizes to try, from mild to severe.
      off: the size at which it has no effect.
      random: whether it differs from one draw of the device to the next.
      replan: whether it changes tables or shapes. Otherwise its size is a traced value, and compiles only once.
    """

    values: Sequence[float]
    off: float = 0
    random: bool = True
    replan: bool = False


class Writer(NamedTuple):
    """A file format.

    Attributes:
      encode: from the exported arrays, the number of levels and any options to bytes. For several files, it gives
        each one's bytes by what is added to the name.
      default_levels: the usual number of levels, or a function that gives it from the options.
      options: the class of its options, if it has any.
    """

    encode: Callable[..., bytes | Mapping[str, bytes]]
    default_levels: int | Callable[[Any], int] = 0
    options: type[Settings] | None = None


PHOTONS = Imperfection([10.0**power for power in range(8, 1, -1)])


class PlainMethods(nn.Module):
    """A module whose methods also work while it is unbound, even if they make other modules.

    Flax would wrap each, and take the modules that it makes for its children.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        for name, method in vars(cls).items():
            if inspect.isfunction(method) and name not in ("__call__", "setup") and not hasattr(method, "compact"):
                nn.nowrap(method)
        super().__init_subclass__(**options)


class Optics(PlainMethods):
    """An optical device with trainable controls, as a layer of any Flax model.

    Incoherent light adds as intensity, so a linear device is a non-negative matrix that depends on its controls:

        frames = inputs @ transfer(controls)

    A subclass sets the three shapes and defines `transfer`, or `light` if it is not linear. Every other method has a
    default that it may replace. The methods that take `params` get this module's own part of a run's parameters.

    Attributes:
      input_shape: of one input, in intensities from 0 to 1.
      control_shape: of the controls, which run from 0 to 1.
      output_shape: of one frame.
      settings: optional. `Faults`, or other `Settings` with a `Detector`'s, give the imperfections their sizes.
      wavelength_um: optional. It turns a count of photons into an energy.

    Examples:
      >>> import jax, numpy as np, optisim
      >>> class Shutters(optisim.Optics):
      ...     input_shape, control_shape, output_shape = (4,), (4,), (1,)
      ...     def transfer(self, controls):
      ...         return controls[:, None] / 4
      >>> Shutters().apply({"params": {"controls": np.array([1, 1, 0, 0.0])}}, np.ones((1, 4))).tolist()
      [[0.5]]
    """

    throughput_images: ClassVar[int] = 256  # on how many test images the throughput is measured
    takes_hardware: ClassVar[bool] = True
    # The imperfections that also describe a real bench, so that they have an effect on hardware.
    describes_hardware: ClassVar[tuple[str, ...]] = ()
    # Whether it can `register` a camera without being told the size of its pixels.
    finds_camera_scale: ClassVar[bool] = False
    # Whether a sum in another order would change its results, as it does where rounding decides random bits.
    keeps_order: ClassVar[bool] = False

    # The physics.

    def transfer(self, controls: Float[Array, "*controls"]) -> Float[Array, "inputs outputs"]:
        """The share of each input's light that reaches each output, with both in row-major order."""
        raise OptisimError(f"{self.label} must define transfer(controls) or light(inputs, controls)")

    def light(self, inputs: Float[Array, "batch *inputs"], controls: Float[Array, "*controls"]) -> Array:
        """The frames of the ideal device, of shape (batch, *output_shape)."""
        matrix, expected = self.transfer(controls), (math.prod(self.input_shape), math.prod(self.output_shape))
        if jnp.shape(matrix) != expected:
            raise OptisimError(
                f"{self.label}: transfer gave shape {jnp.shape(matrix)}, not (inputs, outputs) = {expected}"
            )
        return matmul(inputs.reshape(len(inputs), -1), matrix).reshape(len(inputs), *self.output_shape)

    def plan(self) -> PyTree:
        """Large constant arrays, which the physics reads as `self.tables`. They are made once, and not compiled in."""
        return None

    def training_plan(self) -> PyTree:
        """Coarser tables, or ones to draw samples from, for training. None stands for `plan`'s."""
        return None

    def start_controls(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        """The controls before training."""
        return jax.random.uniform(key, shape, minval=0.2, maxval=0.8)

    def own_controls(self) -> Any:
        """The trained controls. A device may train them in another form, which `drive` converts."""
        return self.param("controls", self.start_controls, tuple(self.control_shape))

    def drive(self, controls: Any) -> Array:
        """The controls as hardware takes them, from 0 to 1."""
        return controls

    def constrain(self, params: PyTree) -> PyTree:
        """The parameters put back within their bounds, after each step of training."""
        return params | ({"controls": jnp.clip(params["controls"], 0, 1)} if "controls" in params else {})

    def training_bytes(self, batch_size: int) -> float:
        """An estimate of the memory for training, by which a design that cannot fit is refused."""
        matrix = math.prod(self.input_shape) * math.prod(self.output_shape) * (type(self).light is Optics.light)
        return 16.0 * (matrix + math.prod(self.control_shape))

    @property
    def images_at_once(self) -> int:
        """The most inputs in one batch of a test."""
        return 1000

    # Imperfections.

    def imperfections(self) -> dict[str, Imperfection]:
        """What `tolerance` sweeps, by name. The physics reads each one's present size with `self.size(name)`."""
        return {
            "control_levels": Imperfection((256, 64, 16, 8, 4, 2), random=False),
            "control_noise": Imperfection((0.005, 0.01, 0.02, 0.05, 0.1, 0.2)),
            "stuck_fraction": Imperfection((0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)),
            "photons": PHOTONS,
        }

    def simulate(self, inputs: Array, controls: Any) -> Array:
        """The light on the detectors in one draw of the imperfect device, for the controls as they were trained."""
        return self.light(inputs, self.as_driven(controls))

    def as_driven(self, controls: Any) -> Array:
        """The controls from 0 to 1, with one draw of their levels, noise and stuck values."""
        controls, (missing, sticking) = jnp.asarray(self.drive(controls)), jax.random.split(self.key)
        if is_on(levels := self.size("control_levels")):
            controls = rounded(controls, 1 / (levels - 1))
        if is_on(noise := self.size("control_noise")):
            controls = jnp.clip(controls + noise * jax.random.normal(missing, controls.shape), 0, 1)
        return stuck(sticking, controls, self.size("stuck_fraction"), 0, 1)

    def detect(self, light: Array) -> Array:
        """The detectors' readings of the light."""
        return (
            self.current.measured(self.exposure_key, light, photons)
            if is_on(photons := self.size("photons"))
            else light
        )

    def throughput(self, inputs: Array, controls: Any) -> tuple[Any, Any] | None:
        """The exposures in one call, and the share of the emitted light that they detect. None if it is not known."""
        if type(self).light is not Optics.light:
            return None
        return 1, self.light(inputs, self.drive(controls)).sum() / jnp.maximum(inputs.sum(), 1e-30)

    @property
    def differs_as_made(self) -> bool:
        """Whether two devices differ even with every imperfection off."""
        return False

    def prepared(self, params: PyTree) -> PyTree:
        """The parameters with anything added that is too slow to compute for every batch of a test."""
        return params

    def response(self, params: PyTree) -> PyTree:
        """What this draw of the device does to any input, if that is too slow to compute for every batch of a test.

        It is compiled, and kept while the parameters stay the same. A test finds it as the parameter "response".
        """
        return None

    def whole_pixels(self) -> dict[str, Any]:
        """The imperfections that give a size to whatever the settings treat as points. Runs report that result too."""
        return {}

    def test_operations(self) -> float:
        """About the operations of `response`. If they are many, validation uses `training_plan` instead."""
        return 0.0

    # Hardware.

    def surrogate(self, params: PyTree) -> Any:
        """A `Surrogate` for functional learning. None stands for the device's own physics with fitted corrections."""
        return None

    def simulated_rig(self, params: PyTree, seed: int, severity: float) -> Any:
        """A `SimulatedRig`. None stands for the device's own physics with hidden faults."""
        return None

    def constrain_on_hardware(self, params: PyTree) -> PyTree:
        """Further bounds on the parameters, while hardware stands in for these optics."""
        return params

    def register(self, camera: Any, pixel_um: float, *, as_designed: bool) -> Any:
        """Probe a `Camera` that gives whole frames, and return the `View` of them that makes these optics' readings.

        Unless the regions must lie `as_designed`, it may choose better ones, which `View.found` tells the surrogate.
        """
        raise OptisimError(f"{self.label} cannot find its readings in whole frames: leave out camera_pixel_um")

    def camera_rig(self, params: PyTree, seed: int, severity: float, pixel_um: float) -> Any:
        """A simulated rig that gives whole frames, for optics that define `register`."""
        raise OptisimError(f"{self.label} has no simulated rig with a whole camera: leave out camera_pixel_um")

    # Files and pictures.

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        """The parameters of a device whose controls have only so many values."""
        if (trained_for := self.size("control_levels")) not in (0, levels):
            raise OptisimError(f"this run was trained for {trained_for} levels, not {levels}")
        return params | {"controls": np.rint(np.asarray(params["controls"]) * (levels - 1)) / (levels - 1)}

    def arrays(self, params: PyTree) -> dict[str, np.ndarray]:
        """The trained device for an `.npz` file, as arrays that make sense without optisim."""
        params = self.in_levels(params, levels) if (levels := self.size("control_levels")) else params
        return {name: np.asarray(value) for name, value in params.items() if not isinstance(value, Mapping)}

    def table(self, params: PyTree) -> dict[str, Any]:
        """The same as the columns of a `.csv` file, with a row for each control."""
        controls = self.arrays(params)["controls"]
        index = np.indices(controls.shape).reshape(controls.ndim, -1)
        return {f"index_{axis}": column for axis, column in enumerate(index)} | {"control": controls.ravel()}

    def writers(self) -> dict[str, Writer]:
        """Further file formats, by suffix."""
        return {}

    def pictures(self, params: PyTree) -> dict[str, Figure]:
        """Figures by file name, without the suffix."""
        return {"controls": figures.control_maps(np.asarray(params["controls"]), tuple(self.input_shape))}

    def components(self, params: PyTree) -> dict[str, int]:
        """The things to build, by kind."""
        return {"control": math.prod(self.control_shape), "detector": math.prod(self.output_shape)}

    # What the methods above can read.

    @property
    def label(self) -> str:
        """Its name in messages and in `hardware={...}`: its path in the model, or else its class."""
        return self.conditions.label or "/".join(self.scope.path if self.scope else ()) or type(self).__name__

    @property
    def conditions(self) -> Conditions:
        return current_conditions()

    @property
    def current(self) -> Any:
        """Its settings, with the imperfections that this test or training asks for."""
        own = getattr(self, "settings", None)
        own = own if isinstance(own, Settings) else _NO_FAULTS
        changes = {name: value for name, value in self.conditions.overrides.items() if name in own.after_training()}
        return own.replace(**changes) if changes else own

    def size(self, name: str) -> Any:
        """The present size of an imperfection: a number, or a traced value while `tolerance` sweeps it.

        Unless a test or training sets it, it is the setting or attribute of that name, or else 0.
        """
        for given in (self.conditions.sizes, self.conditions.overrides):
            if name in given:
                return given[name]
        return getattr(self, name, getattr(self.current, name, 0))

    @property
    def tables(self) -> PyTree:
        """What `plan` gave."""
        if self.label in self.conditions.tables:
            return self.conditions.tables[self.label]
        with jax.ensure_compile_time_eval():
            return self.plan()

    @property
    def key(self) -> PRNGKeyArray:
        """The random key of this draw of the device. Each optics of a model has its own."""
        labels, key = list(self.conditions.tables), self.conditions.key
        key = jax.random.key(0) if key is None else key
        return jax.random.fold_in(key, labels.index(self.label)) if self.label in labels[1:] else key

    @property
    def exposure_key(self) -> PRNGKeyArray:
        """A random key that also differs for each batch, and for each pass through the device."""
        passes, batch = len(self.conditions.calls), self.conditions.model_inputs
        key = self.key if batch is None else salted(self.key, batch)
        return jax.random.fold_in(key, passes) if passes else key

    @nn.compact
    def __call__(self, inputs: Float[Array, "batch *inputs"], controls: Any = None) -> Float[Array, "batch *outputs"]:
        """The frames for a batch. Give `controls` to use one device with several settings."""
        conditions, inputs = self.conditions, self.checked(inputs)
        if batch_size := conditions.finding_for_batch:
            require_memory(self.training_bytes(batch_size), f"training {self.label}", "make it smaller", on_device=True)
        controls = self.own_controls() if controls is None else controls
        conditions.inside, expected = self.label, (len(inputs), *self.output_shape)
        if batch_size and type(self).plan is not Optics.plan:  # its tables are not made yet
            frames = light = jnp.zeros(expected)
        elif stand_in := conditions.stand_ins.get(self.label):
            frames = light = jnp.asarray(stand_in(inputs, self.drive(controls)))
        elif surrogate := conditions.surrogates.get(self.label):
            frames = self.detect(light := surrogate(inputs, self.as_driven(controls)))
        else:
            frames = self.detect(light := self.simulate(inputs, controls))
        if jnp.shape(frames) != expected:
            raise OptisimError(f"{self.label} gave frames of shape {jnp.shape(frames)[1:]}, not its {expected[1:]}")
        if jnp.iscomplexobj(frames):
            raise OptisimError(f"{self.label} gave complex frames: intensity is the field's squared magnitude")
        conditions.inside = ""
        conditions.calls.append(Call(self, inputs, controls, frames, light.mean()))
        return frames

    @nn.compact
    def alone(self, method: str, *arguments: Any) -> Any:
        """Call one method as `__call__` would, so that it can use the module's variables."""
        return getattr(self, method)(*arguments)

    def checked(self, inputs: Any) -> Array:
        """The inputs as an array, if they and the three shapes are valid."""
        for name in SHAPES:
            shape = getattr(self, name, None)
            if not isinstance(shape, tuple | list) or not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
                raise OptisimError(f"{self.label} needs its {name} as a tuple of positive sizes, not {shape!r}")
        if jnp.shape(inputs)[1:] != tuple(self.input_shape):
            hint = ": take images[..., 0]" * (jnp.shape(inputs)[1:] == (*self.input_shape, 1))
            raise ShapeError(
                f"{self.label} takes inputs of shape {tuple(self.input_shape)}, not {jnp.shape(inputs)[1:]}{hint}"
            )
        return jnp.asarray(inputs)


_NO_FAULTS = Faults()
