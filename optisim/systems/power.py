"""Counting the components on a chip, and the power that they draw."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from optisim.layers.ring_chip import RingChip
from optisim.settings import Settings, setting

PAPER_TERMS = ("ring", "detector", "amplifier")


@dataclass(frozen=True, kw_only=True)
class PowerTable(Settings):
    """Milliwatts for one component. The first three are the kernel-pruning paper's; the rest are illustrative."""

    subjects = {"ring_mw": "power"}

    ring_mw: float = setting(19.5, "power of a tuned ring (the paper's)", at_least=0)
    detector_mw: float = setting(2.8, "power of a bank's photodetector (the paper's)", at_least=0)
    amplifier_mw: float = setting(24.0, "power of a bank's amplifier (the paper's)", at_least=0)
    laser_mw: float = setting(100.0, "power of a laser, one per wavelength and layer (illustrative)", at_least=0)
    modulator_mw: float = setting(20.0, "power of a modulator, one per input (illustrative)", at_least=0)
    dac_mw: float = setting(25.0, "power of a modulator's digital-to-analog converter (illustrative)", at_least=0)
    adc_mw: float = setting(75.0, "power of a neuron's analog-to-digital converter (illustrative)", at_least=0)
    symbol_rate_ghz: float = setting(10.0, "symbol rate: input vectors per nanosecond (illustrative)", above=0)

    def power_terms_mw(self, counts: Mapping[str, int]) -> dict[str, float]:
        return {name: round(count * getattr(self, f"{name}_mw"), 6) for name, count in counts.items()}

    def power_metrics(self, counts: Mapping[str, int], symbols: int) -> dict:
        """Power, and energy per inference. Layers are pipelined, so `symbols` is what the busiest one needs."""
        terms = self.power_terms_mw(counts)
        return {
            "power_mw": round(sum(terms[name] for name in PAPER_TERMS), 6),
            "total_power_mw": round(sum(terms.values()), 6),
            "energy_pj": round(sum(terms.values()) * symbols / self.symbol_rate_ghz, 6),
            "power_terms_mw": terms,
            "devices": dict(counts),
        }


def device_counts(chip: RingChip, layers: Iterable[tuple[int, int]]) -> dict[str, int]:
    """The components of each kind, for layers given as (inputs per neuron, neurons)."""
    counts: Counter[str] = Counter()
    for inputs, neurons in layers:
        banks = chip.banks_for(inputs) * neurons
        counts.update(ring=banks * chip.rings, detector=banks, amplifier=banks)
        counts.update(laser=min(inputs, chip.rings), modulator=inputs, dac=inputs, adc=neurons)
    return dict(counts)
