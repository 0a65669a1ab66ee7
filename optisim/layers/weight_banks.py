"""Identical weight banks: their heaters, and calibrating them for weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optisim.data.crosstalk import CrosstalkMatrix
from optisim.errors import OptisimError
from optisim.layers.convolution import convolve
from optisim.layers.ring_design import RingDesign
from optisim.physics import microring
from optisim.physics.numerics import matmul, require_shape, rounded, straight_through
from optisim.physics.platforms import by_platform
from optisim.settings import Need, setting

# A calibrated weight that is further than this from its target counts as not reached.
REACHED = 5e-4
BANKS_AT_ONCE = 256, 16_384  # on a CPU, and on an accelerator
# A chip's TOML file may hold a table of this name, which is for `optisim spectrum` alone.
SPECTRUM_TABLE = "spectrum"


class Programmed(NamedTuple):
    """The result of `RingChip.program`: heater powers in milliwatts, and the weights that they give."""

    heater_mw: Float[Array, "banks rings"]
    weights: Float[Array, "banks rings"]  # what the banks then give, with what calibration does not see
    miss: Float[Array, "banks rings"]  # how far calibration itself ended from each target

    @property
    def unreached(self) -> Array:
        """The number of weights that calibration missed by more than `REACHED`."""
        return jnp.sum(~(jnp.abs(self.miss) <= REACHED))


@dataclass(frozen=True, kw_only=True)
class WeightBanks(RingDesign):
    """Banks of one design, with a heater on each ring. The thermal defaults are illustrative, not measured."""

    subjects = {"heater_mw_per_pi": "the heaters and their calibration"}

    heater_mw_per_pi: float = setting(20.0, "heater power for a round-trip phase of π", above=0)
    heater_bias_mw: float = setting(
        10.0, "heater power that brings a ring onto its channel; the limit is twice this", above=0
    )
    heater_crosstalk: float = setting(
        0.03, "share of a heater's effect on its neighbour; it falls geometrically", at_least=0, below=1
    )
    crosstalk_matrix: CrosstalkMatrix = setting(
        CrosstalkMatrix(), "in its place, a table of each heater's (column) measured effect on each ring (row)"
    )
    crosstalk_error: float = setting(
        0.0, "relative standard deviation of each crosstalk term from what calibration takes it for", at_least=0
    )
    tuning_bits: int = setting(16, "resolution of the heater drivers", at_least=1, at_most=24)
    scatter_um: float = setting(
        2e-4, "standard deviation of the resonances as made; calibration corrects it", at_least=0
    )
    drift_k: float = setting(0.0, "change of temperature since calibration")
    drift_um_per_k: float = setting(8e-5, "red shift of the resonances with temperature")
    chip_seed: int = setting(0, "random seed of the fabrication scatter and the crosstalk error", at_least=0)
    programming: Literal["joint", "ring-by-ring"] = setting(
        "joint", "calibrate each bank as a whole, or each ring as if alone"
    )
    weight_range: float = setting(0.8, "ring weight to which a bank's largest weight is scaled", above=0, at_most=1)
    weight_bits: float = setting(
        10.96, "precision of the weights: steps of 2/2^bits on [−1, 1]", at_least=1, at_most=24
    )
    scale_weights: bool = setting(True, "scale each bank to the full range before rounding its weights")

    @classmethod
    def _as_fields(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: v for name, v in values.items() if not (name == SPECTRUM_TABLE and isinstance(v, Mapping))}
        return super()._as_fields(own)

    def check(self) -> None:
        super().check()
        if (measured := self.crosstalk_matrix) and len(measured.values) != self.rings**2:
            count = math.isqrt(len(measured.values))
            raise OptisimError(f"{measured.file} is the crosstalk of {count} rings, not {self.rings}: set rings")
        if measured.unit == "K/mW" and self.drift_um_per_k <= 0:
            raise OptisimError(f"{measured.file} is in K/mW, so drift_um_per_k must be positive")

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        measured = self.crosstalk_matrix
        yield "heater_crosstalk", not measured, "crosstalk_matrix is left out"
        yield "heater_mw_per_pi", measured.unit == "share", "crosstalk_matrix is in shares"
        yield "crosstalk_error", self.has_crosstalk, "heaters warm other rings"
        yield "chip_seed", self.scatter_um or self.crosstalk_error, "there is scatter_um or crosstalk_error"

    @property
    def heating(self) -> Float[np.ndarray, "heaters rings"]:
        """The thermal crosstalk matrix: radians of round-trip phase on each ring, per milliwatt in each heater."""
        if not (measured := self.crosstalk_matrix):
            distance = np.abs(np.subtract.outer(np.arange(self.rings), np.arange(self.rings)))
            return np.pi / self.heater_mw_per_pi * self.heater_crosstalk**distance
        shifts = {"nm/mW": self.shift_rad(1e-3), "K/mW": self.shift_rad(self.drift_um_per_k)}
        return {"share": np.pi / self.heater_mw_per_pi, "rad/mW": 1.0, **shifts}[measured.unit] * measured.matrix.T

    @property
    def has_crosstalk(self) -> bool:
        return int(np.count_nonzero(self.heating)) > self.rings

    def heating_error(self, size: Any, chip_number: Any = 0) -> Float[Array, "heaters rings"]:
        """How far the chip's crosstalk is from `heating`, for a `crosstalk_error` of this size. All banks share it."""
        key = jax.random.fold_in(jax.random.key(self.chip_seed), 2**31)  # no layer has this number
        draw = jax.random.normal(jax.random.fold_in(key, chip_number), self.heating.shape)
        return size * draw * (self.heating * (1 - np.eye(self.rings)))

    def scatter_rad(self, banks: int, layer: int = 0) -> Float[Array, "banks rings"]:
        """Each ring's fabrication error, in radians of round-trip phase. Each `layer` has its own draw."""
        key = jax.random.fold_in(jax.random.key(self.chip_seed), layer)
        return self.shift_rad(self.scatter_um) * jax.random.normal(key, (banks, self.rings))

    def detuning_rad(self, heater_mw: Array, scatter_rad: Array) -> Array:
        return matmul(heater_mw - self.heater_bias_mw, self.heating) + scatter_rad

    def stepped(self, heater_mw: Array, bits: Any = None) -> Array:
        return rounded(heater_mw, 2 * self.heater_bias_mw / (2 ** (self.tuning_bits if bits is None else bits) - 1))

    def heaters_for(self, detuning_rad: Array) -> Array:
        """The heater powers that calibration takes to give this detuning, within the drivers' range."""
        heater_mw = self.heater_bias_mw + matmul(detuning_rad, np.linalg.inv(self.heating))
        return jnp.clip(heater_mw, 0, 2 * self.heater_bias_mw)

    def driven_rad(self, heater_mw: Array, bits: Any = None, heating_error: Array | None = None) -> Array:
        """The detuning that heater powers really give, with the drivers' steps and an error in the crosstalk."""
        heating = self.heating if heating_error is None else self.heating + heating_error
        return matmul(self.stepped(heater_mw, bits) - self.heater_bias_mw, heating)

    def weights_at(self, heater_mw: Array, scatter_rad: Array, *, balanced: bool = True) -> Array:
        """What banks give for these heater powers, with the drivers' steps, the crosstalk's error and `drift_k`."""
        heating_error = self.heating_error(self.crosstalk_error) if self.crosstalk_error else None
        detuning = self.driven_rad(heater_mw, None, heating_error) + scatter_rad
        drift = self.shift_rad(self.drift_k * self.drift_um_per_k)
        return microring.bank_weights(self.bank(), detuning + drift, balanced=balanced)

    def solve(self, target: Float[Array, "banks rings"], bank: microring.Bank, *, balanced: bool = True) -> Array:
        """The detunings at which a `bank` of this design comes nearest the targets."""
        alone = microring.detuning_for(target, bank.coupling_in, bank.coupling_drop, self.alpha, balanced=balanced)
        halfway = np.pi * self.linewidths_apart / self.finesse
        alone = -jnp.where(jnp.isnan(alone), jnp.where(target > 0.5, 0, halfway), jnp.minimum(alone, halfway))
        if self.programming == "ring-by-ring":
            return alone
        # A ring gives a weight on either side of its channel. Banks that stall try other sides.
        alternate = (-1.0) ** np.arange(self.rings)
        sides = jnp.asarray(np.stack([np.ones(self.rings), -np.ones(self.rings), -alternate, alternate]))

        def miss(detuning: Array, target: Array) -> Array:
            return jnp.abs(microring.bank_weights(bank, detuning, balanced=balanced) - target).max()

        def solved(pair: tuple[Array, Array]) -> Array:
            def retry(state: tuple[Array, ...]) -> tuple[Array, ...]:
                tries, best, least = state
                other = microring.solve_tuning(bank, pair[0], sides[tries] * pair[1], balanced=balanced)
                missed = miss(other, pair[0])
                return tries + 1, jnp.where(missed < least, other, best), jnp.minimum(missed, least)

            start: Any = jnp.asarray(0), pair[1], jnp.asarray(jnp.inf, pair[1].dtype)
            return jax.lax.while_loop(lambda state: (state[0] < len(sides)) & (state[2] > REACHED), retry, start)[1]

        batches = -(-len(target) // by_platform(*BANKS_AT_ONCE))
        size = -(-len(target) // batches)  # equal ones, so that one program serves all
        rows = np.resize(np.arange(len(target)), (-(-len(target) // size), size))
        return jax.lax.map(jax.vmap(solved), (target[rows], alone[rows])).reshape(-1, self.rings)[: len(target)]

    @partial(jax.jit, static_argnames=("self", "balanced"))
    def program(self, target: Float[Array, "banks rings"], scatter_rad: Array, *, balanced: bool = True) -> Programmed:
        """Calibrate banks: find the heater powers that give the target weights.

        Args:
          target: the weights, as drop minus through power, or as drop power alone if not `balanced`.
          scatter_rad: each ring's fabrication error in radians, of shape (banks, rings), from `scatter_rad`.

        Returns:
          `heater_mw` in milliwatts, and the `weights` that result. Targets out of reach raise no error, and show in
          `miss` and `unreached`.
        """
        require_shape("target", target, len(target), self.rings)
        bank, target = self.bank(), jax.lax.stop_gradient(jnp.asarray(target, float))
        heater_mw = self.heaters_for(self.solve(target, bank, balanced=balanced) - scatter_rad)
        reached = microring.bank_weights(bank, self.detuning_rad(heater_mw, scatter_rad), balanced=balanced)
        return Programmed(heater_mw, self.weights_at(heater_mw, scatter_rad, balanced=balanced), reached - target)

    @property
    def window_mw(self) -> float:
        """The heater power that black-box controls span: one channel spacing, centred on the bias."""
        in_shares = self.crosstalk_matrix.unit == "share"
        mw_per_pi = self.heater_mw_per_pi if in_shares else float(np.pi / np.diag(self.heating).mean())
        return self.linewidths_apart / self.finesse * 2 * mw_per_pi

    def heater_mw_for(self, controls: Array) -> Array:
        return self.heater_bias_mw + (controls - 0.5) * self.window_mw

    def controls_for(self, heater_mw: Array) -> Array:
        return jnp.clip(0.5 + (heater_mw - self.heater_bias_mw) / self.window_mw, 0, 1)

    def frames(self, images: Array, weights: Float[Array, "banks rings"], kernel_shape: tuple[int, ...]) -> Array:
        """The frames of ring hardware, for grey images or vectors: 0.5 + weighted sum / (2 · taps), in [0, 1]."""
        kernel = self.from_banks(weights, kernel_shape) / (2 * math.prod(kernel_shape[:-1]))
        if len(kernel_shape) == 2:
            return 0.5 + matmul(images, kernel)
        return 0.5 + convolve(images[..., None], kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def banks_for(self, inputs: int) -> int:
        """The number of banks for a neuron with so many inputs. The outputs of its banks are added."""
        return -(-inputs // self.rings)

    def to_banks(self, kernel: Float[Array, "*inputs outputs"], fill: float = 0.0) -> Float[Array, "banks rings"]:
        by_neuron = kernel.reshape(-1, kernel.shape[-1]).T
        padding = -by_neuron.shape[1] % self.rings
        return jnp.pad(by_neuron, ((0, 0), (0, padding)), constant_values=fill).reshape(-1, self.rings)

    def from_banks(self, banks: Float[Array, "banks rings"], shape: tuple[int, ...]) -> Float[Array, "*inputs outputs"]:
        return banks.reshape(shape[-1], -1)[:, : math.prod(shape[:-1])].T.reshape(shape)

    def targets(self, kernel: Array) -> tuple[Float[Array, "banks rings"], Float[Array, "banks 1"]]:
        """The ring weights for a signed kernel, and the gain of each bank's amplifier."""
        banks, step = self.to_banks(kernel), 2 / 2**self.weight_bits
        if not self.scale_weights:
            banks = rounded(banks, step)
        largest = jax.lax.stop_gradient(jnp.maximum(jnp.abs(banks).max(axis=1, keepdims=True), 1e-20))
        share = banks / largest
        if self.scale_weights:
            share = straight_through(share, jnp.clip(rounded(share, step), -1, 1))
        return self.weight_range * share, largest / self.weight_range

    def calibrate(self, kernel: Array, layer: int = 0) -> Programmed:
        """Program the banks of a signed kernel. Each `layer` has its own fabrication scatter."""
        target = jax.lax.stop_gradient(self.targets(kernel)[0])
        # Calibration compiles once for each chip, and does not depend on how the targets were rounded.
        rings = self.part(WeightBanks).replace(weight_bits=WeightBanks.weight_bits, scale_weights=True)
        return rings.program(target, self.scatter_rad(len(target), layer))

    def as_realised(self, kernel: Array, weights: Float[Array, "banks rings"]) -> Array:
        """The kernel that banks with these ring weights apply, by a straight-through estimator."""
        target, gain = self.targets(kernel)
        return self.from_banks(gain * straight_through(target, weights), kernel.shape)

    def realise(self, kernel: Array, layer: int = 0) -> tuple[Array, Programmed]:
        """The kernel that the calibrated chip applies, and the banks' programming."""
        programmed = self.calibrate(kernel, layer)
        return self.as_realised(kernel, programmed.weights), programmed
