"""The settings of a metasurface classifier."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from optisim.errors import OptisimError
from optisim.layers.detector import Detector
from optisim.learning.config import HardwareConfig
from optisim.physics import diffraction
from optisim.settings import Need, imperfection, setting


@dataclass(frozen=True, kw_only=True)
class MetasurfaceSettings(Detector, HardwareConfig):
    """Subwavelength apertures of trained thickness, between an image and its detectors."""

    subjects = {
        "apertures": "geometry",
        "detection": "readout",
        "logit_scale": "training",
        "layers": "beyond the paper",
        "phase_levels": "imperfections",
    }
    outline = ("apertures", "pitch_um", "wavelength_um", "source_distance_um", "detector_distance_um", "detection")

    apertures: int = setting(
        12544, "apertures on each surface; fastest as (m × the image's side)²", at_least=1, at_most=10**12
    )
    pitch_um: float = setting(10.0, "distance between apertures", above=0)
    wavelength_um: float = setting(10.0, "wavelength of the light", above=0)
    source_distance_um: float = setting(100.0, "distance from the image to the surface (the paper's H_in)", above=0)
    detector_distance_um: float = setting(
        1300.0, "distance from the surface to the detectors (the paper's H_out)", above=0
    )
    detector_spread: float = setting(0.25, "radius of the detector pattern, in surface widths", above=0)
    detection: Literal["direct", "differential"] = setting(
        "direct", "one detector per class, or differential pairs of them"
    )
    pairs: int = setting(1, "differential pairs for each class (the paper's K)", at_least=1)
    surfaces: int = setting(1, "parallel surfaces, which share each class's 2 × pairs detectors evenly", at_least=1)
    coherence: diffraction.Coherence = setting("incoherent", "whether light adds as intensity or as field")
    logit_scale: float = setting(40.0, "multiplies the scores in the loss (the paper's f)", above=0)
    shift_pixels: float = setting(0.0, "augment by moving training images up to this far", at_least=0)

    layers: int = setting(1, "number of surfaces in series", at_least=1, at_most=32)
    layer_spacing_um: float = setting(300.0, "distance between layers", above=0)
    train_apertures: bool = setting(False, "let each aperture move within its cell; takes the slow, dense sum")
    train_detectors: bool = setting(False, "let the detectors move in their plane")
    aperture_width: float = setting(0.5, "side of an aperture, as a share of the pitch", above=0, at_most=0.95)
    index: float = setting(3.42, "refractive index of the dielectric in air; silicon's at 10 µm", above=1)
    dispersion_per_um: float = imperfection(0.0, "dispersion dn/dλ of the refractive index")
    bandwidth: float = imperfection(
        0.0, "width of a flat spectrum, as a share of the wavelength", at_least=0, at_most=1
    )
    wavelengths: int = imperfection(
        0, "wavelengths sampled across the bandwidth; 0 takes one for every 0.4%", at_least=0, at_most=10_000
    )
    coherence_length_um: float = imperfection(
        0.0, "transverse coherence length of a partly coherent source", at_least=0
    )
    brightness_weight: float = setting(
        0.0, "trades accuracy for light: weight of −log(detected light) in the loss", at_least=0
    )

    phase_levels: int = imperfection(
        0, "number of thickness (phase) levels; 0 is continuous", at_least=0, at_most=2**24
    )
    thickness_error_rad: float = imperfection(
        0.0, "standard deviation of each aperture's thickness, as a phase", at_least=0
    )
    wavelength_error: float = imperfection(0.0, "relative error of the light's wavelength", above=-0.5, at_most=1)
    misalignment_um: float = imperfection(
        0.0, "the surface is this far off the axis, in a random direction", at_least=0
    )
    detector_size_um: float = imperfection(0.0, "side of a detector; 0 is a point", at_least=0)

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        yield "layer_spacing_um", self.layers > 1, "there are several layers"
        yield "wavelengths", self.bandwidth, "there is a bandwidth"
        yield "bandwidth", self.wavelengths != 1, "it is sampled at two or more wavelengths"
        yield "dispersion_per_um", self.bandwidth or self.wavelength_error, "there is a bandwidth or a wavelength_error"
        yield (
            "phase_levels thickness_error_rad dispersion_per_um learning_rate schedule",
            self.coherence != "fully-incoherent",
            "the phases matter, which in fully incoherent light they do not",
        )
        optics = "layers train_apertures train_detectors bandwidth coherence coherence_length_um"
        yield f"{optics} brightness_weight shift_pixels", not self.hardware, "the simulator is used alone"

    def check(self) -> None:
        super().check()
        if self.phase_levels == 1:
            raise OptisimError("phase_levels must be 2 or more, or 0 for continuous phases")
        if self.coherence_length_um and self.coherence != "incoherent":
            raise OptisimError("coherence_length_um replaces coherence: give only one of them")
        if self.needs_stack and self.coherence == "fully-incoherent":
            raise OptisimError("fully incoherent light is only computed for one layer of fixed apertures and detectors")
        if self.detection == "direct" and (self.pairs, self.surfaces) != (1, 1):
            raise OptisimError("pairs and surfaces have no effect unless detection is differential: set both to 1")
        if self.rails % self.surfaces:
            raise OptisimError(f"{self.surfaces} surfaces cannot share the {self.rails} detectors of a class evenly")

    @property
    def needs_stack(self) -> bool:
        return self.layers > 1 or self.train_apertures or self.train_detectors

    @property
    def aperture_area_um2(self) -> float:
        return (self.aperture_width * self.pitch_um) ** 2

    @property
    def rails(self) -> int:
        """Detectors for each class, over all surfaces."""
        return 1 if self.detection == "direct" else 2 * self.pairs
