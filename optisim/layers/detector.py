"""The photodetectors behind any optics, and the light that they need from the source."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from optisim.errors import OptisimError
from optisim.physics.numerics import is_on, safe_ratio
from optisim.physics.photodetector import detect, photon_energy_pj
from optisim.settings import Need, Settings, imperfection


@dataclass(frozen=True, kw_only=True)
class Detector(Settings):
    """Settings for `physics.photodetector.detect`, with each input exposed until `photons` are detected."""

    subjects = {"photons": "detectors"}

    photons: float = imperfection(0.0, "photons detected in all for each image; 0 is noiseless", at_least=0)
    quantum_efficiency: float = imperfection(1.0, "share of the arriving photons that are detected", above=0, at_most=1)
    read_noise_e: float = imperfection(0.0, "each detector's read noise, in electrons", at_least=0)
    dark_e: float = imperfection(0.0, "each detector's dark current, in electrons for each image", at_least=0)
    full_well_e: float = imperfection(0.0, "where a detector saturates, in electrons; 0 is never", at_least=0)
    adc_bits: int = imperfection(
        0, "bits of the analog-to-digital converter over the full well; 0 is exact", at_least=0, at_most=24
    )

    def check(self) -> None:
        super().check()
        if self.adc_bits and not self.full_well_e:
            raise OptisimError("adc_bits needs a full_well_e, which is the converter's full scale")

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        yield "quantum_efficiency read_noise_e dark_e full_well_e adc_bits", self.photons, "photons is set"

    def measured(self, key: PRNGKeyArray, light: Float[Array, "batch *detectors"], photons: Any) -> Array:
        """Noisy readings of `light`, in its own units. `photons` may be traced, and 0 is noiseless."""
        if not is_on(photons):
            return light
        total = light.sum(axis=tuple(range(1, light.ndim)), keepdims=True)
        sensor = {name: getattr(self, name) for name in ("read_noise_e", "dark_e", "full_well_e", "adc_bits")}
        electrons = detect(jax.random.fold_in(key, 1), photons * safe_ratio(light, total), **sensor)
        return electrons / photons * total

    def light_needed(self, throughput: float, wavelength_um: float, photons: float) -> dict[str, float]:
        """What the source emits for `photons` to be detected: photons / (quantum efficiency · throughput).

        Its energy is left out if `wavelength_um` is 0.
        """
        if not photons or not throughput > 0:
            return {"throughput": throughput}
        emitted = photons / (self.quantum_efficiency * throughput)
        energy = {"light_energy_pj": emitted * photon_energy_pj(wavelength_um)} if wavelength_um else {}
        return {"throughput": throughput, "emitted_photons": emitted, **energy}
