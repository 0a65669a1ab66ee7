"""A whole chip of weight banks: with its converters, noise and drift, and one random draw of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from optisim.errors import OptisimError
from optisim.layers.chip_parts import PoweredBanks
from optisim.layers.optics import Imperfection
from optisim.layers.weight_banks import Programmed
from optisim.physics import microring
from optisim.physics.numerics import is_on
from optisim.settings import Need, imperfection, setting

# The settings that change a calibrated ring's weight, and those that act on the signals. A draw can trace them all.
WEIGHT_ERRORS = ("drift_k", "temperature_k", "unseen_scatter_um", "crosstalk_error", "coupling_error")
SIGNAL_ERRORS = ("input_bits", "output_bits", "symbol_photons", "laser_noise")
TRACEABLE = (*WEIGHT_ERRORS, *SIGNAL_ERRORS, "coupling", "locking", "tuning_bits", "adc_range", "thermal_noise_e")
# With more bits, the heaters' steps are left out of the fast model.
FINE_TUNING_BITS = 13
# Each layer's number, which seeds its fabrication scatter, and how many banks it has.
Layers = Sequence[tuple[Any, int]]


@dataclass(frozen=True, kw_only=True)
class RingChip(PoweredBanks):
    """A chip of identical microring weight banks: its design, heaters, converters, errors and costs.

    Ring j of each bank weights wavelength channel j, and a heater tunes it. Each field is described where it is
    declared, and by `optisim train microring --help`. By default there is no noise or drift, and converters are exact.
    """

    subjects = {"heater_ohm": "export", "temperature_k": "drift and locking", "input_bits": "converters and noise"}

    heater_ohm: float = setting(1000.0, "resistance of a heater, for its current and voltage (illustrative)", above=0)

    temperature_k: float = imperfection(0.0, "standard deviation of the chip's temperature", at_least=0)
    unseen_scatter_um: float = imperfection(
        0.0, "standard deviation of resonance errors that calibration misses", at_least=0
    )
    coupling_error: float = imperfection(0.0, "relative change of all couplings since calibration", above=-1, below=1)
    locking: float = imperfection(
        0.0, "share of each resonance's drift that a feedback loop on its heater takes out", at_least=0, at_most=1
    )
    locking_mw: float = setting(0.5, "power of one ring's feedback loop (illustrative)", at_least=0)

    input_bits: int = imperfection(0, "of the modulators' converters; 0 is exact", at_least=0, at_most=24)
    output_bits: int = imperfection(0, "of the neurons' converters, with the sign; 0 is exact", at_least=0, at_most=24)
    adc_range: float = imperfection(2.0, "their full scale, over the norm of the weights that they sum", above=0)
    symbol_photons: float = imperfection(
        0.0, "photons that a bank detects from a fully lit channel in one symbol; 0 is noiseless", at_least=0
    )
    thermal_noise_e: float = imperfection(
        400.0, "noise of a bank's amplifier in one symbol, in electrons (illustrative)", at_least=0
    )
    laser_noise: float = imperfection(0.0, "relative standard deviation of a laser's power in one symbol", at_least=0)

    @classmethod
    def after_training(cls) -> list[str]:
        of_banks = "tuning_bits", "weight_bits", "drift_k", "scatter_um", "crosstalk_error", "chip_seed"
        return [*super().after_training(), *of_banks]

    def check(self) -> None:
        super().check()
        if self.output_bits == 1:
            raise OptisimError("output_bits must be 2 or more, since one is the sign, or 0 for exact converters")

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        yield "adc_range", self.output_bits, "there are output_bits"
        yield "locking_mw", self.locking, "there is locking"
        yield "thermal_noise_e", self.symbol_photons or not self.laser_mw, "the link budget counts photons"

    def weight_sweeps(self) -> dict[str, Imperfection]:
        """The sizes at which `tolerance` tries the errors of the weights."""
        crosstalk = {"crosstalk_error": Imperfection((0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0))}
        return {
            "temperature_k": Imperfection((0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)),
            "unseen_scatter_um": Imperfection((1e-6, 2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4)),
            **(crosstalk if self.has_crosstalk else {}),
            "tuning_bits": Imperfection((12, 10, 9, 8, 7, 6, 5), off=24, random=bool(self.scatter_um)),
        }

    @staticmethod
    def signal_sweeps() -> dict[str, Imperfection]:
        """The same for the converters and the noise."""
        return {
            "input_bits": Imperfection((8, 6, 4, 3, 2), random=False),
            "output_bits": Imperfection((8, 6, 5, 4, 3), random=False),
            "symbol_photons": Imperfection((1e5, 1e4, 3e3, 1e3, 300)),
            "laser_noise": Imperfection((0.01, 0.03, 0.1, 0.3)),
        }


def drawn_chip_number(key: PRNGKeyArray) -> Array:
    """The `number` of a random chip, which is never the 0 of `chip_seed`'s own."""
    return jax.random.randint(key, (), 1, 2**30)


class ChipDraw(NamedTuple):
    """One chip at one temperature. The methods take the banks of several layers, one after another.

    Attributes:
      key: draws the temperature, and the errors that calibration misses.
      number: draws the fabrication scatter and the crosstalk error. Chip 0 is the one of `chip_seed`.
      sizes: numbers or traced values in place of the chip's `TRACEABLE` settings.
    """

    chip: RingChip
    key: PRNGKeyArray
    number: Any = 0
    sizes: Mapping[str, Any] = {}

    def size(self, name: str) -> Any:
        return self.sizes.get(name, getattr(self.chip, name))

    def has(self, *names: str) -> bool:
        """Whether any of these errors must be computed."""
        return any(is_on(self.size(name)) for name in names)

    def scatter_rad(self, layers: Layers) -> Float[Array, "banks rings"]:
        return jnp.concatenate([self.chip.scatter_rad(banks, layer ^ self.number) for layer, banks in layers])

    def _couplings(self, *, as_calibrated: bool) -> tuple[Array, Array]:
        change = jnp.ones(self.chip.rings) + (0 if as_calibrated else self.size("coupling_error"))
        to_input, to_drop = (self.sizes.get("coupling", each) * change for each in self.chip.couplings)
        return to_input, to_drop

    def _bank(self, *, as_calibrated: bool) -> microring.Bank:
        coupling_in, coupling_drop = self._couplings(as_calibrated=as_calibrated)
        return replace(self.chip.bank(), coupling_in=coupling_in, coupling_drop=coupling_drop)

    def _drift_rad(self, layers: Layers) -> Array:
        """How far each resonance has moved since calibration, before any locking."""
        kelvin = self.size("drift_k") + self.size("temperature_k") * jax.random.normal(self.key)
        moved_um = kelvin * self.chip.drift_um_per_k
        if self.has("unseen_scatter_um"):
            unseen = (
                jax.random.normal(jax.random.fold_in(self.key, n), (banks, self.chip.rings)) for n, banks in layers
            )
            moved_um += self.size("unseen_scatter_um") * jnp.concatenate(list(unseen))
        return self.chip.shift_rad(moved_um)

    def _heating_error(self) -> Array | None:
        return (
            self.chip.heating_error(self.size("crosstalk_error"), self.number) if self.has("crosstalk_error") else None
        )

    def solve(self, target: Float[Array, "banks rings"]) -> Float[Array, "banks rings"]:
        """The detunings that calibration finds. They are alike on every chip, whose heaters then undo its scatter."""
        bank = self._bank(as_calibrated=True)
        detuning = self.chip.solve(target, jax.lax.stop_gradient(bank))
        return microring.with_implicit_gradient(bank, detuning) if "coupling" in self.sizes else detuning

    def program(self, target: Array, layers: Layers, detuning_rad: Array) -> Programmed:
        """The heater powers for solved detunings, and the weights that they give with this draw's errors."""
        scatter_rad = self.scatter_rad(layers)
        heater_mw = self.chip.heaters_for(detuning_rad - scatter_rad)
        reached = microring.bank_weights(self._bank(as_calibrated=True), self.chip.detuning_rad(heater_mw, scatter_rad))
        return Programmed(heater_mw, self.weights(heater_mw, layers), reached - target)

    def weights(self, heater_mw: Float[Array, "banks rings"], layers: Layers) -> Float[Array, "banks rings"]:
        """What calibrated heaters give in the full model, in which a bank's rings interfere."""
        chip, drift_rad = self.chip, self._drift_rad(layers)
        if self.has("locking"):
            wanted_rad = chip.detuning_rad(heater_mw, -self.size("locking") * drift_rad)
            heater_mw = chip.heaters_for(wanted_rad)
        detuning = chip.driven_rad(heater_mw, self.size("tuning_bits"), self._heating_error())
        return microring.bank_weights(self._bank(as_calibrated=False), detuning + self.scatter_rad(layers) + drift_rad)

    def fast_weights(self, target: Float[Array, "banks rings"], layers: Layers) -> Float[Array, "banks rings"]:
        """The same for training: calibration is taken as exact, and each ring answers the errors as if alone."""
        chip, bits = self.chip, self.size("tuning_bits")
        is_stepped = isinstance(bits, jax.Array) or bits < FINE_TUNING_BITS
        if not (self.has(*WEIGHT_ERRORS) or is_stepped):
            return target
        designed, actual = (self._couplings(as_calibrated=own) for own in (True, False))
        detuning = -microring.lorentzian_detuning(target, *designed, chip.alpha)
        if is_stepped or self.has("crosstalk_error"):
            detuning = chip.driven_rad(chip.heaters_for(detuning), bits, self._heating_error())
        moved_rad = (1 - self.size("locking")) * self._drift_rad(layers)
        return microring.ring_weight(detuning + moved_rad, *actual, chip.alpha, lorentzian=True)
