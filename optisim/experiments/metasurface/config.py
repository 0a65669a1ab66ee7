"""The settings and presets of a metasurface classifier."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from optisim.errors import OptisimError
from optisim.experiments.bench import BenchConfig
from optisim.experiments.light_budget import LightBudget
from optisim.experiments.recipe import Need
from optisim.physics import diffraction
from optisim.settings import imperfection, setting


@dataclass(frozen=True, kw_only=True)
class MetasurfaceConfig(LightBudget, BenchConfig):
    """Subwavelength apertures of trained thickness, between an image and its detectors."""

    system = "metasurface"
    outline = ("apertures", "pitch_um", "wavelength_um", "source_distance_um", "detector_distance_um", "detection")

    apertures: int = setting(
        12544, "apertures on each surface; fastest as (m × the image's side)²", at_least=1, at_most=10**12
    )
    pitch_um: float = setting(10.0, "distance between apertures", above=0)
    wavelength_um: float = setting(10.0, "wavelength of the light", above=0)
    source_distance_um: float = setting(100.0, "from the image to the surface (H_in)", above=0)
    detector_distance_um: float = setting(1300.0, "from the surface to the detectors (H_out)", above=0)
    detector_spread: float = setting(0.25, "radius of the detector pattern, in surface widths", above=0)
    detection: Literal["direct", "differential"] = setting("direct", "one detector to a class, or pairs")
    pairs: int = setting(1, "differential pairs for each class (K)", at_least=1)
    surfaces: int = setting(1, "surfaces that share the 2K detectors of a class evenly", at_least=1)
    coherence: diffraction.Coherence = setting("incoherent", "how the sources' and apertures' light adds")
    logit_scale: float = setting(40.0, "multiplies the scores in the loss (f)", above=0)
    shift_pixels: float = setting(0.0, "augment by moving training images up to this far", at_least=0)

    layers: int = setting(1, "surfaces one behind another", at_least=1, at_most=32)
    layer_spacing_um: float = setting(300.0, "distance between layers", above=0)
    train_apertures: bool = setting(False, "let each aperture move within its cell; takes the slow, dense sum")
    train_detectors: bool = setting(False, "let the detectors move in their plane")
    aperture_width: float = setting(0.5, "side of an aperture, as a share of the pitch", above=0, at_most=0.95)
    index: float = setting(3.42, "refractive index of the dielectric in air; silicon's at 10 µm", above=1)
    dispersion_per_um: float = imperfection(0.0, "change of that index with wavelength")
    bandwidth: float = imperfection(
        0.0, "width of a flat spectrum, as a share of the wavelength", at_least=0, at_most=1
    )
    wavelengths: int = imperfection(
        0, "samples of that spectrum; 0 takes one for every 0.4%", at_least=0, at_most=10_000
    )
    coherence_length_um: float = imperfection(0.0, "makes the source partly coherent over this distance", at_least=0)
    brightness_weight: float = setting(
        0.0, "trades accuracy for light: weight of −log(detected light) in the loss", at_least=0
    )

    phase_levels: int = imperfection(0, "imperfection: thickness levels; 0 is continuous", at_least=0, at_most=2**24)
    thickness_error_rad: float = imperfection(
        0.0, "imperfection: random thickness error, as the phase that it adds", at_least=0
    )
    wavelength_error: float = imperfection(
        0.0, "imperfection: the light's wavelength is off by this share", above=-0.5, at_most=1
    )
    misalignment_um: float = imperfection(
        0.0, "imperfection: the surface is this far off the axis, in a random direction", at_least=0
    )
    detector_size_um: float = imperfection(0.0, "imperfection: side of a detector; 0 is a point", at_least=0)

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {
            "apertures": 3136,
            "detection": "differential",
            "logit_scale": 20.0,
            "detector_distance_um": 600.0,
            "epochs": 12,
            "batch_size": 100,
            "learning_rate": 0.2,
        },
        "paper": {"epochs": 30, "learning_rate": 0.2, "logit_scale": 50.0},
        "paper-differential": {
            "detection": "differential",
            "surfaces": 2,
            "detector_spread": 0.4,
            "logit_scale": 35.0,
            "epochs": 60,
            "learning_rate": 0.8,
            "shift_pixels": 0.5,
        },
        "bench": {
            "apertures": 3136,
            "detector_distance_um": 600.0,
            "epochs": 10,
            "batch_size": 300,
            "learning_rate": 0.2,
        },
        "best": {
            "detection": "differential",
            "pairs": 8,
            "surfaces": 16,
            "logit_scale": 40.0,
            "detector_distance_um": 600.0,
            "epochs": 36,
            "batch_size": 750,
            "learning_rate": 0.8,
            "shift_pixels": 1.0,
        },
    }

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
