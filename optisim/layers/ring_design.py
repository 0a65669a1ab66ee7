"""The optical design of a weight bank: its waveguide, rings and lasers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from optisim.errors import OptisimError, as_bad_input
from optisim.physics import microring
from optisim.physics.grids import centred
from optisim.settings import Need, Settings, setting

LIGHT_UM_GHZ = 299_792.458


@dataclass(frozen=True, kw_only=True)
class RingDesign(Settings):
    """A row of add-drop rings on two buses, in which ring j is sized to resonate on laser j."""

    subjects = {"rings": "the rings and lasers"}

    rings: int = setting(9, "rings, and so wavelengths, in a bank", at_least=1, at_most=128)
    radius_um: float = setting(6.0, "nominal ring radius", at_least=1)
    coupling: float = setting(0.04, "power coupling of both couplers", above=0, below=1)
    coupling_in: tuple[float, ...] = setting(
        (), "in its place, the coupling to the input bus: one value, or one for each ring", above=0, below=1
    )
    coupling_drop: tuple[float, ...] = setting((), "the same for the drop bus", above=0, below=1)
    loss_db_cm: float = setting(3.0, "propagation loss in rings and buses", at_least=0)
    bus_um: float = setting(30.0, "length of bus between neighbouring rings", above=0)
    center_wavelength_um: float = setting(1.55, "middle of the channels, and where the indices are given", above=0)
    n_eff: float = setting(2.4, "effective index of the waveguide", at_least=1)
    n_group: float = setting(4.2, "group index of the waveguide", at_least=1)
    channel_spacing: float = setting(8.0, "distance between channels, in linewidths", above=0)
    channel_spacing_ghz: float = setting(0.0, "in its place, the step of an even grid of frequencies", at_least=0)
    lasers_um: tuple[float, ...] = setting((), "in place of a grid, the wavelength of each ring's laser", above=0)

    def check(self) -> None:
        super().check()
        for name, counts in (("coupling_in", (0, 1)), ("coupling_drop", (0, 1)), ("lasers_um", (0,))):
            if (given := len(getattr(self, name))) not in (*counts, self.rings):
                raise OptisimError(f"{name} has {given} values for {self.rings} rings: give one each, or set rings")
        if self.lasers_um and self.channel_spacing_ghz:
            raise OptisimError("lasers_um and channel_spacing_ghz both place the channels: leave one out")
        if len(set(self.lasers_um)) < len(self.lasers_um):
            raise OptisimError("lasers_um has a wavelength twice, but each ring needs its own")
        with as_bad_input():
            for name in ("center_wavelength_um", "lasers_um"):
                microring.check_wavelengths(name, getattr(self, name))
        if self.rings > 1:
            self._check_aliasing()
        if self.waveguide.wavenumber(self.channel_um).min() * self.radius_um < 1:
            raise OptisimError(
                f"a ring of radius_um {self.radius_um:g} is shorter than a wavelength at {self.channel_um.max():g} µm: "
                "check radius_um, center_wavelength_um and n_eff"
            )

    def _check_aliasing(self) -> None:
        if not (self.lasers_um or self.channel_spacing_ghz):
            if self.rings * self.channel_spacing > self.finesse:
                raise OptisimError(
                    f"{self.rings} channels {self.channel_spacing:g} linewidths apart alias across the free spectral "
                    f"range of {self.finesse:.1f} linewidths: lower rings, channel_spacing or coupling"
                )
        elif (span_um := np.ptp(self.channel_um)) + self.linewidth_um > self.free_spectral_range_um:
            raise OptisimError(
                f"the {self.rings} lasers span {1e3 * span_um:.4g} nm, and alias across the free spectral range of "
                f"{1e3 * self.free_spectral_range_um:.4g} nm: bring them closer, or lower rings or radius_um"
            )

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        yield "coupling", not (self.coupling_in and self.coupling_drop), "coupling_in or coupling_drop is left out"
        own_grid = self.lasers_um or self.channel_spacing_ghz
        yield "channel_spacing", not own_grid, "lasers_um and channel_spacing_ghz are left out"
        yield "channel_spacing_ghz", self.rings > 1, "a bank has several rings"

    @property
    def waveguide(self) -> microring.Waveguide:
        return microring.Waveguide(self.center_wavelength_um, self.n_eff, self.n_group)

    @property
    def couplings(self) -> tuple[Float[np.ndarray, " rings"], Float[np.ndarray, " rings"]]:
        """Each ring's power coupling to the input bus, and to the drop bus."""
        to_input, to_drop = self.coupling_in or self.coupling, self.coupling_drop or self.coupling
        return np.full(self.rings, to_input), np.full(self.rings, to_drop)

    @property
    def alpha(self) -> float:
        return float(microring.field_transmission(2 * math.pi * self.radius_um, self.loss_db_cm))

    @property
    def finesse(self) -> float:
        """That of the ring with the widest resonance."""
        return float(microring.finesse(*self.couplings, self.alpha).min())

    @property
    def free_spectral_range_um(self) -> float:
        middle_um = np.mean(self.lasers_um or self.center_wavelength_um)
        return float(microring.free_spectral_range_um(middle_um, self.radius_um, self.n_group))

    @property
    def linewidth_um(self) -> float:
        return microring.linewidth_um(self.free_spectral_range_um, self.finesse)

    @property
    def channel_um(self) -> Float[np.ndarray, " rings"]:
        if self.lasers_um:
            return np.array(self.lasers_um)
        if self.channel_spacing_ghz:
            middle_ghz = LIGHT_UM_GHZ / self.center_wavelength_um
            return LIGHT_UM_GHZ / (middle_ghz - centred(self.rings, self.channel_spacing_ghz))
        spacing_um = self.channel_spacing * self.free_spectral_range_um / self.finesse
        return self.center_wavelength_um + centred(self.rings, spacing_um)

    @property
    def linewidths_apart(self) -> float:
        """The distance between the two closest channels."""
        if self.rings > 1 and (self.lasers_um or self.channel_spacing_ghz):
            return float(np.diff(np.sort(self.channel_um)).min() / self.linewidth_um)
        return self.channel_spacing

    @property
    def radii_um(self) -> Float[np.ndarray, " rings"]:
        """Each ring is sized to resonate on its own channel, so tuning phases are detunings from it."""
        wavenumber = self.waveguide.wavenumber(self.channel_um)
        return np.round(wavenumber.mean() * self.radius_um) / wavenumber

    def bank(self, wavelength_um: np.ndarray | None = None) -> microring.Bank:
        bus = np.full(self.rings - 1, self.bus_um)
        losses: dict[str, Any] = {"ring_loss_db_cm": self.loss_db_cm, "bus_loss_db_cm": self.loss_db_cm}
        wavelength_um = self.channel_um if wavelength_um is None else wavelength_um
        rings = self.radii_um, *self.couplings
        return microring.plan_bank(wavelength_um, *rings, bus, bus, waveguide=self.waveguide, **losses)

    def shift_rad(self, shift_um: Any) -> Any:
        """The round-trip phase that moves a resonance so far."""
        return 2 * np.pi * shift_um / self.free_spectral_range_um
