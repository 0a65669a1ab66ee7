"""The size of a chip's cores, and what each of their parts draws."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from optisim.errors import OptisimError
from optisim.layers.ring_design import LIGHT_UM_GHZ
from optisim.layers.weight_banks import WeightBanks
from optisim.physics import microring
from optisim.settings import Need, setting

PAPER = "the kernel-pruning paper"
ZHU = "Zhu et al., HPCA 2024"  # the device table in the simulator of their Lightening-Transformer
# Where each default comes from. Those that are not listed are illustrative.
SOURCES = {
    **dict.fromkeys(("ring_mw", "detector_mw", "amplifier_mw"), PAPER),
    **dict.fromkeys(("modulator_mw", "dac_mw", "adc_mw", "wall_plug_efficiency"), ZHU),
}
# The converters' powers are for this rate and these bits.
USUAL_RATE_GHZ, USUAL_BITS = 10.0, 8


@dataclass(frozen=True, kw_only=True)
class PoweredBanks(WeightBanks):
    """Weight banks in cores of a fixed size, with the constants of the cost model."""

    subjects = {"cores": "cost"}

    cores: int = setting(8, "cores on the chip; weights that do not fit are reloaded (illustrative)", at_least=1)
    core_buses: int = setting(8, "banks that a core sums for each neuron (illustrative)", at_least=1, at_most=10**6)
    core_neurons: int = setting(16, "neurons of a core (illustrative)", at_least=1)
    symbol_rate_ghz: float = setting(
        0.0, "input vectors per nanosecond; 0 is 10, or half the rings' linewidth if that is less", at_least=0
    )
    reload_us: float = setting(10.0, "time for the heaters to settle on other weights (illustrative)", at_least=0)
    inputs_per_load: int = setting(1000, "inputs that pass before a core is reloaded (illustrative)", at_least=1)
    link_loss_db: float = setting(5.0, "from a laser to a detector, without the splitting (illustrative)", at_least=0)
    wall_plug_efficiency: float = setting(0.2, f"of a laser ({ZHU})", above=0, at_most=1)
    laser_mw: float = setting(0.0, "electrical power of each laser; 0 takes it from the link budget", at_least=0)
    modulator_mw: float = setting(1.62, f"power of an input's ring modulator ({ZHU})", at_least=0)
    dac_mw: float = setting(35.7, f"power of an input's converter at 8 bits and 10 GHz ({ZHU})", at_least=0)
    adc_mw: float = setting(14.8, f"power of a neuron's converter at 8 bits and 10 GHz ({ZHU})", at_least=0)
    detector_mw: float = setting(2.8, f"power of a bank's photodetector ({PAPER})", at_least=0)
    amplifier_mw: float = setting(24.0, f"power of a bank's amplifier ({PAPER})", at_least=0)
    ring_mw: float = setting(19.5, f"power of a tuned ring, for power_mw alone ({PAPER})", at_least=0)
    digital_pj: float = setting(1.0, "energy of a digital operation (illustrative)", at_least=0)
    digital_per_ns: float = setting(1000.0, "digital operations in a nanosecond (illustrative)", above=0)

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        yield "link_loss_db wall_plug_efficiency", not self.laser_mw, "laser_mw is left to the link budget"

    @property
    def linewidth_ghz(self) -> float:
        """That of the narrowest ring, whose light takes longest to settle."""
        finesse = np.max(microring.finesse(*self.couplings, self.alpha))
        return float(LIGHT_UM_GHZ / (self.n_group * 2 * np.pi * self.radius_um) / finesse)

    @property
    def rate_ghz(self) -> float:
        return min(self.symbol_rate_ghz or min(USUAL_RATE_GHZ, self.linewidth_ghz / 2), self.linewidth_ghz)

    def check_rate(self) -> None:
        """Refuse a new chip whose rings could not follow its symbols. Stored runs get the rate that they allow."""
        if self.symbol_rate_ghz > self.linewidth_ghz:
            raise OptisimError(
                f"rings with a linewidth of {self.linewidth_ghz:.3g} GHz cannot follow symbol_rate_ghz = "
                f"{self.symbol_rate_ghz:g}: lower it, or widen them with more coupling"
            )

    @property
    def light_um(self) -> float:
        """The wavelength for the energy of a photon."""
        return float(self.channel_um.mean())

    @property
    def core_inputs(self) -> int:
        return self.core_buses * self.rings
