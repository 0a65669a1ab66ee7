"""The spectrum of a ring bank that is described in a TOML file."""

from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from optisim.errors import OptisimError, as_bad_input
from optisim.layers.weight_banks import SPECTRUM_TABLE
from optisim.memory import require_memory
from optisim.output import figures
from optisim.output.files import check_target, write_csv
from optisim.physics import microring
from optisim.settings import Settings, read_toml, setting


@dataclass(frozen=True, kw_only=True)
class BankFile(Settings):
    """The keys of a ring bank's TOML file."""

    wavelength_um: tuple[float, ...] = setting((), "where to compute the spectrum", above=0)
    sweep_um: tuple[float, ...] = setting((), "in its place, the first and last of evenly spaced wavelengths", above=0)
    sweep_points: int = setting(0, "how many wavelengths that sweep has", at_least=0)
    radius_um: tuple[float, ...] = setting((), "radius of each ring", above=0)
    coupling_in: tuple[float, ...] = setting((), "power coupling to the through bus", at_least=0, at_most=1)
    coupling_drop: tuple[float, ...] = setting((), "power coupling to the drop bus", at_least=0, at_most=1)
    tuning_phase_rad: tuple[float, ...] = setting((), "phase added to each ring's round trip; 0 if left out")
    through_bus_um: tuple[float, ...] = setting((), "bus length between neighbouring rings", at_least=0)
    drop_bus_um: tuple[float, ...] = setting((), "bus length between neighbouring rings", at_least=0)
    channel_um: tuple[float, ...] = setting(
        (), "optional: the lasers, checked for aliasing and marked on the plot", above=0
    )
    center_wavelength_um: float = setting(1.55, "wavelength at which n_eff and n_group are given", above=0)
    n_eff: float = setting(2.4, "effective index", above=0)
    n_group: float = setting(4.2, "group index", above=0)
    ring_loss_db_cm: float = setting(3.0, "propagation loss in the rings", at_least=0)
    bus_loss_db_cm: float = setting(3.0, "propagation loss in the buses", at_least=0)

    def check(self) -> None:
        if (self.sweep_um or self.sweep_points) and (
            self.wavelength_um or len(self.sweep_um) != 2 or self.sweep_points < 2
        ):
            raise OptisimError("give either wavelength_um, or sweep_um = [first, last] with 2 or more sweep_points")
        for name in ("sweep_um" if self.sweep_um else "wavelength_um", "radius_um"):
            if not getattr(self, name):
                raise OptisimError(f"{name} is missing or empty")
        with as_bad_input():
            for name in ("wavelength_um", "sweep_um", "channel_um", "center_wavelength_um"):
                microring.check_wavelengths(name, getattr(self, name))
        rings = len(self.radius_um)
        lengths = {"coupling_in": rings, "coupling_drop": rings, "through_bus_um": rings - 1, "drop_bus_um": rings - 1}
        for name, length in (lengths | ({"tuning_phase_rad": rings} if self.tuning_phase_rad else {})).items():
            if (given := len(getattr(self, name))) != length:
                raise OptisimError(f"{name} has {given} values, but the {rings} rings of radius_um need {length}")
        if self.channel_um:
            fsr = microring.free_spectral_range_um(np.mean(self.channel_um), max(self.radius_um), self.n_group)
            if (span := np.ptp(self.channel_um)) >= fsr:
                raise OptisimError(f"channel_um spans {span:.4g} µm, and aliases across the FSR of {fsr:.4g} µm")

    def spectrum(self) -> dict[str, np.ndarray]:
        """Through and drop power for unit input, in float64."""
        points = self.sweep_points or len(self.wavelength_um)
        require_memory(200 * points * len(self.radius_um), "this spectrum", "use fewer wavelengths")
        wavelength_um = np.array(self.wavelength_um or np.linspace(self.sweep_um[0], self.sweep_um[1], points))
        rings = self.radius_um, self.coupling_in, self.coupling_drop
        lists = wavelength_um, *rings, self.through_bus_um, self.drop_bus_um
        with jax.enable_x64(True):
            with as_bad_input():
                bank = microring.plan_bank(
                    *map(np.array, lists),
                    waveguide=microring.Waveguide(self.center_wavelength_um, self.n_eff, self.n_group),
                    ring_loss_db_cm=self.ring_loss_db_cm,
                    bus_loss_db_cm=self.bus_loss_db_cm,
                )
            tuning = np.array(self.tuning_phase_rad or np.zeros(len(self.radius_um)))
            through, drop = np.abs(jax.jit(microring.bank_fields)(bank, tuning)) ** 2
        return {"wavelength_um": wavelength_um, "through": through, "drop": drop}


def read_bank(path: str | Path) -> BankFile:
    """Read and check a ring bank's TOML file, or the bank in a chip's file, such as `fit_ring` writes."""
    content = read_toml(path)
    return BankFile.from_dict(table if isinstance(table := content.get(SPECTRUM_TABLE), dict) else content)


def write_spectrum(bank_file: str | Path, to: str | Path, *, overwrite: bool = False) -> None:
    """Write a bank's through and drop spectra to a .csv table or a .png plot."""
    bank, to = read_bank(bank_file), Path(to)
    suffix, columns = check_target(to, [".csv", ".png"], overwrite), bank.spectrum()
    if suffix == ".csv":
        write_csv(to, columns)
        return
    order = np.argsort(columns["wavelength_um"])
    ports = {name: (columns["wavelength_um"][order], columns[name][order]) for name in ("through", "drop")}
    figure = figures.curves(ports, xlabel="wavelength (µm)", ylabel="power")
    for channel in bank.channel_um:
        figure.axes[0].axvline(channel, color="grey", linewidth=0.5)
    figures.save(figure, to)
