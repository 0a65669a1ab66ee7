"""What a network costs on a chip: energy, time and area, from its calibrated heaters and a link budget."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optisim.layers.chip_parts import SOURCES, USUAL_BITS, USUAL_RATE_GHZ, ZHU, PoweredBanks
from optisim.layers.ring_chip import RingChip
from optisim.output.tables import markdown_table
from optisim.physics.photodetector import photon_energy_pj

# From the same table as the converters' powers. A ring takes the square of the bus between two.
AREAS_UM2 = {"laser": 120_000, "modulator": 93, "dac": 11_000, "adc": 2_850, "detector": 2 * 40, "amplifier": 50}
SPLITTER_DB = 0.1
PAPER_TERMS = ("ring", "detector", "amplifier")
# These draw power only while symbols pass. The rest stay on while their core waits or is reloaded.
SWITCHING = ("modulator", "dac", "adc")
CONSTANTS = (
    *("cores", "core_buses", "core_neurons", "reload_us", "inputs_per_load", "heater_mw_per_pi", "heater_bias_mw"),
    *("locking_mw", "thermal_noise_e", "link_loss_db", "wall_plug_efficiency", "modulator_mw", "dac_mw", "adc_mw"),
    *("detector_mw", "amplifier_mw", "digital_pj", "digital_per_ns"),
)


class Load(NamedTuple):
    """One layer's work on the optics, for one input of the network.

    Attributes:
      inputs, neurons: the shape of its weights.
      vectors: how many pass through each weight.
      heater_mw: the sum over its calibrated heaters.
      groups: of neurons that have other inputs than the rest, and so cores of their own.
      visits: how often it is called, as a recurrent layer is at every step.
      signed: the share of the vectors that take a second pass for their negative values.
    """

    inputs: int
    neurons: int
    vectors: float
    heater_mw: float
    groups: int = 1
    visits: int = 1
    signed: float = 0.0


@dataclass(frozen=True)
class Cost:
    """The cost of one input of a network. Printing it gives a table, with the constants and their sources.

    Attributes:
      digital_operations: all that electronics do: their multiplications, other arithmetic, scaling and partial sums.
      energy_terms_pj: by part, with inputs in batches of `inputs_per_load`.
      latency_us: of one input alone.
      devices: the parts to build.
      tiles: how many cores the weights would fill.
      symbol_photons: those that the lasers are sized for.
      power_mw: the kernel-pruning paper's sum of rings, detectors and amplifiers, if every weight had its own.
      constants: each one's value and its source.
    """

    optical_multiplications: int
    digital_multiplications: int
    digital_operations: int
    energy_terms_pj: dict[str, float]
    inputs_per_second: float
    latency_us: float
    area_mm2: float
    devices: dict[str, int]
    tiles: int
    symbol_rate_ghz: float
    symbol_photons: float
    power_mw: float
    constants: dict[str, tuple[float, str]]

    @property
    def energy_pj(self) -> float:
        return sum(self.energy_terms_pj.values())

    @property
    def pj_per_multiplication(self) -> float:
        """All the energy, over the optical and the digital multiplications."""
        return self.energy_pj / (self.optical_multiplications + self.digital_multiplications)

    @property
    def total_power_mw(self) -> float:
        return 1e-9 * self.energy_pj * self.inputs_per_second

    def metrics(self) -> dict[str, Any]:
        """For `metrics.json`."""
        names = "optical_multiplications digital_multiplications digital_operations tiles symbol_rate_ghz latency_us "
        names += "inputs_per_second energy_pj pj_per_multiplication total_power_mw area_mm2 power_mw devices"
        illustrative = [name for name, (_, source) in self.constants.items() if source == "illustrative"]
        return {name: getattr(self, name) for name in names.split()} | {
            "power_terms_mw": {name: 1e-9 * pj * self.inputs_per_second for name, pj in self.energy_terms_pj.items()},
            "illustrative_constants": ", ".join(illustrative),
        }

    def __str__(self) -> str:
        figures = self.metrics() | {"symbol_photons": self.symbol_photons}
        figures["power_mw, in the paper's terms"] = figures.pop("power_mw")
        rows = [
            (name, f"{value:,.0f}" if value >= 1000 else f"{value:.4g}")
            for name, value in figures.items()
            if isinstance(value, int | float)
        ]
        parts = [
            (
                name,
                f"{self.devices[name]:,}" if name in self.devices else "",
                f"{pj:,.1f}",
                f"{pj / self.energy_pj:.1%}",
            )
            for name, pj in self.energy_terms_pj.items()
        ]
        constants = [(name, f"{value:g}", source) for name, (value, source) in self.constants.items()]
        return "\n\n".join(
            (
                markdown_table(("for one input", "value"), rows),
                markdown_table(("part", "built", "energy (pJ)", "share"), parts),
                markdown_table(("constant", "value", "source"), [*constants, ("areas", "", ZHU)]),
            )
        )


def _option(chip: PoweredBanks, name: str) -> Any:
    """A setting of a whole `RingChip`, which is at its default for bare banks."""
    return getattr(chip, name, getattr(RingChip, name))


def photons_needed(chip: PoweredBanks, channels: int) -> float:
    """The photons N from each channel at which a fully lit detector's noise is one step of the output converter.

    With c channels and a thermal noise σ, that is c·N + σ² = (c·N · 2·weight_range / 2^bits)².
    """
    step = channels * 2 * chip.weight_range / 2 ** (_option(chip, "output_bits") or USUAL_BITS)
    return (channels + math.hypot(channels, 2 * step * _option(chip, "thermal_noise_e"))) / (2 * step**2)


def parts_in_use(chip: PoweredBanks, load: Load, *, passive: bool = False) -> Counter[str]:
    """What a layer takes if all its weights are there at once. A `passive` mask in free space is one tile."""
    if passive:
        by_neuron = dict.fromkeys(("detector", "amplifier", "adc"), load.neurons)
        return Counter(
            tile=1, attenuator=load.inputs * load.neurons, laser=1, modulator=load.inputs, dac=load.inputs, **by_neuron
        )
    along, banks = -(-load.inputs // chip.core_inputs), chip.banks_for(load.inputs) * load.neurons
    across = load.groups * -(-load.neurons // load.groups // chip.core_neurons)
    return Counter(
        tile=along * across,
        ring=banks * chip.rings,
        laser=along * across * min(load.inputs, chip.rings),
        **dict.fromkeys(("modulator", "dac"), load.inputs * across),
        **dict.fromkeys(("detector", "amplifier"), banks),
        adc=along * load.neurons,
    )


def _powers_mw(chip: PoweredBanks, load: Load, parts: Counter[str], photons: float) -> dict[str, float]:
    """With all of the layer's tiles at work."""
    # Every weight takes its share of a laser's light, through a tree of splitters.
    loss_db = chip.link_loss_db + SPLITTER_DB * math.log2(max(1, load.inputs * load.neurons / parts["laser"]))
    detected_mw = load.inputs * load.neurons * photons * photon_energy_pj(chip.light_um) * chip.rate_ghz
    lasers_mw = parts["laser"] * chip.laser_mw or detected_mw * 10 ** (loss_db / 10) / chip.wall_plug_efficiency
    bits_in, bits_out = (_option(chip, name) or USUAL_BITS for name in ("input_bits", "output_bits"))
    faster = chip.rate_ghz / USUAL_RATE_GHZ
    each_mw = {
        "modulator": chip.modulator_mw,
        "dac": chip.dac_mw * faster * 2.0 ** (bits_in - USUAL_BITS) * USUAL_BITS / bits_in,
        "adc": chip.adc_mw * faster * bits_out / USUAL_BITS,
        "detector": chip.detector_mw,
        "amplifier": chip.amplifier_mw,
    }
    locking = {"locking": parts["ring"] * _option(chip, "locking_mw")} if _option(chip, "locking") else {}
    rings = {"ring": load.heater_mw} if parts["ring"] else {}
    return {**rings, **locking, "laser": lasers_mw, **{name: parts[name] * mw for name, mw in each_mw.items()}}


def cost_of(
    chip: PoweredBanks, loads: Sequence[Load], multiplications: float, operations: float = 0, *, passive: bool = False
) -> Cost:
    """The cost of these optical layers, with so many digital multiplications and other digital operations beside them.

    If the chip has a core for every tile, the weights stay in place and the layers work at once on successive inputs.
    Otherwise the layers take turns, and each tile is loaded once for each of its visits by a batch.
    """
    parts = [parts_in_use(chip, load, passive=passive) for load in loads]
    used, symbols = sum(parts, Counter[str]()), [load.vectors * (1 + load.signed) for load in loads]
    tiles, channels = used.pop("tile"), min(load.inputs for load in loads) if passive else chip.rings
    stays, photons = passive or tiles <= chip.cores, _option(chip, "symbol_photons") or photons_needed(chip, channels)
    scaling = sum(
        load.vectors * load.inputs * load.groups + n * own["adc"]
        for load, n, own in zip(loads, symbols, parts, strict=True)
    )
    operations += multiplications + scaling
    digital_ns, busy_ns = operations / chip.digital_per_ns, [count / chip.rate_ghz for count in symbols]
    loading_ns = [0 if stays else 1e3 * chip.reload_us * load.visits for load in loads]
    turns = [1 if stays else -(-own["tile"] // chip.cores) for own in parts]

    def time_ns(batch: int) -> float:
        return digital_ns + sum(n * (a + b / batch) for n, a, b in zip(turns, busy_ns, loading_ns, strict=True))

    period_ns = max(digital_ns, *busy_ns) if stays else time_ns(chip.inputs_per_load)
    energy_pj = dict[str, float]()
    for load, own, busy, loading in zip(loads, parts, busy_ns, loading_ns, strict=True):
        held_ns = period_ns if stays else busy + loading / chip.inputs_per_load
        for name, mw in _powers_mw(chip, load, own, photons).items():
            energy_pj[name] = energy_pj.get(name, 0) + float(mw * (busy if name in SWITCHING else held_ns))

    core = parts_in_use(chip, Load(chip.core_inputs, chip.core_neurons, 0, 0))
    built = dict(used) if stays else {name: chip.cores * core[name] for name in used}
    weight_um2 = dict.fromkeys(("ring", "attenuator"), max(chip.bus_um, 3 * chip.radius_um) ** 2)
    return Cost(
        optical_multiplications=round(sum(load.inputs * load.neurons * load.vectors for load in loads)),
        digital_multiplications=round(multiplications),
        digital_operations=round(operations),
        energy_terms_pj=energy_pj | {"digital": operations * chip.digital_pj},
        inputs_per_second=1e9 / period_ns,
        latency_us=1e-3 * time_ns(1),
        area_mm2=1e-6 * sum(count * (AREAS_UM2 | weight_um2)[name] for name, count in built.items()),
        devices=built,
        tiles=tiles,
        symbol_rate_ghz=chip.rate_ghz,
        symbol_photons=photons,
        power_mw=round(sum(used[name] * getattr(chip, f"{name}_mw") for name in PAPER_TERMS), 6),
        constants={
            name: (value, SOURCES.get(name, "illustrative") if value == getattr(RingChip, name) else "yours")
            for name in CONSTANTS
            if (value := getattr(chip, name, None)) is not None and name not in chip.idle_settings()
        },
    )
