"""Ring banks as `Optics`: calibrated for signed weights, or driven by their heaters as a black box."""

import math
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim.errors import OptisimError
from optisim.hardware.protocol import Shapes
from optisim.layers import ring_files
from optisim.layers.chip_program import layer_number
from optisim.layers.convolution import convolve, convolve_and_pool, patches, pooled
from optisim.layers.cost import Load, cost_of
from optisim.layers.optics import PHOTONS, Imperfection, Optics
from optisim.layers.ring_chip import SIGNAL_ERRORS, TRACEABLE, ChipDraw, RingChip, drawn_chip_number
from optisim.layers.signal_path import detected_sums
from optisim.layers.weight_banks import Programmed
from optisim.physics.microring import bank_weights
from optisim.physics.numerics import is_on, matmul, salted
from optisim.systems.microring import pictures
from optisim.systems.microring.detectors import detected_product, passed_share
from optisim.systems.microring.rig import RingRig
from optisim.systems.microring.settings import MicroringSettings
from optisim.systems.microring.surrogate import RingSurrogate


class CalibratedBanks(Optics):
    """A dense layer or a same-size convolution, without a bias. It trains a signed `kernel`.

    The banks are calibrated for the kernel at every step. The forward pass uses the chip's weights, and the gradient
    is a straight-through estimator over calibration and rounding.

    Attributes:
      control_shape: the kernel's: (inputs, outputs), or (size, size, channels, outputs).
      pool: whether to take the 2 × 2 maximum too, which is several times faster than taking it afterwards.
    """

    settings: MicroringSettings
    input_shape: tuple[int, ...]
    control_shape: tuple[int, ...]
    pool: bool = False
    takes_hardware = False

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *(size // (1 + self.pool) for size in self.input_shape[:-1]), self.control_shape[-1]

    @property
    def chip(self) -> RingChip:
        return self.current.part(RingChip)

    @property
    def wavelength_um(self) -> float:
        return float(self.chip.channel_um.mean())

    @property
    def images_at_once(self) -> int:
        return 500

    @property
    def differs_as_made(self) -> bool:
        return bool(self.current.scatter_um)

    def own_controls(self) -> Array:
        return self.param("kernel", nn.initializers.lecun_normal(), self.control_shape, float)

    def imperfections(self) -> dict[str, Imperfection]:
        counts_symbols = any(getattr(self.current, name) for name in SIGNAL_ERRORS)
        return self.chip.weight_sweeps() | (self.chip.signal_sweeps() if counts_symbols else {"photons": PHOTONS})

    @property
    def chip_key(self) -> PRNGKeyArray:
        """The random key that all layers share, since they are on one chip at one temperature."""
        return self.key if self.conditions.key is None else self.conditions.key

    @property
    def chip_number(self) -> Any:
        """Each draw of a tolerance study is another chip, calibrated afresh. The run's own is number 0."""
        return drawn_chip_number(self.chip_key) if self.conditions.new_device else 0

    @property
    def banks_number(self) -> Any:
        """The seed of the fabrication scatter."""
        return layer_number((self.label,)) ^ self.chip_number

    def realise(self, kernel: Any) -> tuple[Array, Programmed]:
        """The kernel as the banks give it just after calibration, and their heaters."""
        return self.chip.realise(jnp.asarray(kernel), self.banks_number)

    def prepared(self, params: PyTree) -> PyTree:
        """Calibrate once, outside the programs that test: each would otherwise compile and repeat the calibration."""
        return params | {"calibration": self.chip.calibrate(jnp.asarray(params["kernel"]), self.banks_number)}

    def calibration(self, kernel: Array) -> Programmed:
        """The one that `prepared` made, unless this is another kernel or another chip."""
        if self.conditions.finding_for_batch:  # only shapes matter, and calibration is slow to trace
            return Programmed(*[self.chip.to_banks(kernel)] * len(Programmed._fields))
        own = self.variables.get("params", {}) if self.scope else {}
        if "calibration" in own and kernel is own["kernel"] and not self.conditions.new_device:
            return own["calibration"]
        return self.chip.calibrate(kernel, self.banks_number)

    def simulate(self, inputs: Array, controls: Array) -> Array:
        chip, key, number, banks = self.chip, self.chip_key, self.banks_number, self.calibration(controls)
        sizes = {name: size for name, size in self.conditions.sizes.items() if name in TRACEABLE}
        draw, layer = ChipDraw(chip, key, self.chip_number, sizes), layer_number((self.label,))
        has_moved = sizes or draw.has(
            "temperature_k", "unseen_scatter_um", "crosstalk_error", "coupling_error", "locking"
        )
        weights = draw.weights(banks.heater_mw, [(layer, len(banks.weights))]) if has_moved else banks.weights
        kernel = chip.as_realised(controls, weights)
        if draw.has(*SIGNAL_ERRORS):
            taps = inputs if kernel.ndim == 2 else patches(inputs, kernel, (1, 1), "SAME", inputs.shape[1:-1])
            matrix, gain = (
                kernel.reshape(1, taps.shape[-1], -1),
                chip.targets(controls)[1].reshape(kernel.shape[-1], -1),
            )
            noise = jax.random.fold_in(salted(key, inputs), layer)
            sums = detected_sums(draw, noise, taps.reshape(1, -1, taps.shape[-1]), matrix, gain.T[None], fast=False)
            maps = sums.reshape(*inputs.shape[:-1], -1)
            return pooled(maps) if self.pool else maps
        if is_on(photons := self.size("photons")):
            batch = self.conditions.model_inputs
            exposure = jax.random.fold_in(salted(key, inputs if batch is None else batch), len(self.conditions.calls))
            measure = partial(self.current.measured, exposure, photons=photons)
            passed, gain = passed_share(chip, banks, number), chip.targets(controls)[1]
            maps = detected_product(chip, passed, gain, measure, inputs, kernel)
            return pooled(maps) if self.pool else maps
        if kernel.ndim == 2:
            return matmul(inputs, kernel)
        product: Any = convolve_and_pool if self.pool else convolve
        return product(inputs, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def detect(self, light: Array) -> Array:
        return light  # `simulate` has counted the photons at both ports of each bank

    def throughput(self, inputs: Array, controls: Array) -> tuple[int, Array]:
        """From the modulators on, with lossless splitters."""
        return 1, passed_share(self.chip, self.calibration(controls), self.banks_number).mean()

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        raise OptisimError("--levels does not apply to ring banks, whose heaters have the steps of tuning_bits")

    def arrays(self, params: PyTree) -> dict[str, np.ndarray]:
        return ring_files.layer_arrays(
            self.chip, params["kernel"], self.realise(params["kernel"])[1], self.banks_number
        )

    def table(self, params: PyTree) -> dict[str, Any]:
        return ring_files.ring_table(self.chip, {self.label: self.arrays(params)})

    def pictures(self, params: PyTree) -> dict[str, Figure]:
        chip, banks = self.chip, self.realise(params["kernel"])[1]
        detuning = chip.detuning_rad(banks.heater_mw, chip.scatter_rad(len(banks.heater_mw), self.banks_number))
        kernels = {"kernels": pictures.kernels(params["kernel"])} if len(self.control_shape) == 4 else {}
        return kernels | {"bank_spectrum": pictures.bank_spectrum(chip, detuning[0], banks.weights[0])}

    def components(self, params: PyTree) -> dict[str, int]:
        return cost_of(self.chip, [Load(math.prod(self.control_shape[:-1]), self.control_shape[-1], 1, 0)], 0).devices


class BiasedBanks(CalibratedBanks):
    """Calibrated banks and then an electronic bias, with the parameters of `nn.Conv` or `nn.Dense`."""

    @nn.compact
    def __call__(self, inputs: Array, controls: Any = None) -> Array:
        sums = super().__call__(inputs, controls)
        return sums + self.param("bias", nn.initializers.zeros, self.control_shape[-1:], float)


class HeaterBanks(Optics):
    """Banks whose controls are their heaters' powers over one channel spacing, with 0.5 at the bias.

    A frame is ½ + Σ w·x / (2 · taps) for each kernel, over a vector or over each patch of a grey image.

    Attributes:
      kernel_shape: (inputs, outputs), or (size, size, 1, outputs).
    """

    chip: RingChip
    input_shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]

    @property
    def control_shape(self) -> tuple[int, ...]:
        return self.kernel_shape[-1] * self.chip.banks_for(math.prod(self.kernel_shape[:-1])), self.chip.rings

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.input_shape * (len(self.kernel_shape) == 4), self.kernel_shape[-1]

    def start_controls(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, shape, minval=0.41, maxval=0.47)  # on the resonances' flanks

    def imperfections(self) -> dict[str, Imperfection]:
        return {name: fault for name, fault in super().imperfections().items() if name != "photons"}

    def light(self, inputs: Array, controls: Array) -> Array:
        detuning = self.chip.detuning_rad(self.chip.heater_mw_for(controls), jnp.zeros(()))
        return self.chip.frames(inputs, bank_weights(self.chip.bank(), detuning), self.kernel_shape)

    def controls_for(self, kernel: Array) -> dict[str, Array]:
        """The controls, and each kernel's gain, that give a signed kernel on a chip that is exactly as designed."""
        target, gain = self.chip.targets(jnp.asarray(kernel))
        by_kernel = gain.reshape(self.kernel_shape[-1], -1).max(axis=1)
        target = target * gain / jnp.repeat(by_kernel, len(gain) // len(by_kernel))[:, None]
        heater_mw = self.chip.program(target, jnp.zeros_like(target)).heater_mw
        return {"controls": self.chip.controls_for(heater_mw), "gain": by_kernel}

    def simulated_rig(self, params: PyTree, seed: int, severity: float) -> RingRig:
        return RingRig(Shapes.of(self), self.chip, self.kernel_shape, seed, severity)

    def surrogate(self, params: PyTree) -> RingSurrogate:
        return RingSurrogate(self.chip, self.kernel_shape)

    def arrays(self, params: PyTree) -> dict[str, np.ndarray]:
        arrays = super().arrays(params)
        return arrays | {"heater_mw": np.asarray(self.chip.heater_mw_for(arrays["controls"]))}  # type: ignore[arg-type]

    def pictures(self, params: PyTree) -> dict[str, Figure]:
        return {"controls": pictures.controls(params["controls"])}
