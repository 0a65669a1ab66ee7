"""A metasurface classifier's presets, and building it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from jaxtyping import PyTree

from optisim.console import say
from optisim.data import DataSpec
from optisim.data.spectra import MeasuredSpectrum
from optisim.errors import as_bad_input
from optisim.physics.regions import pixels
from optisim.systems.metasurface.layout import Layout
from optisim.systems.metasurface.model import MetasurfaceClassifier
from optisim.systems.metasurface.optics import MetasurfaceOptics
from optisim.systems.metasurface.settings import POINTS, SILICON_INDEX, WHOLE_PIXELS, MetasurfaceSettings

SILICON_OPAQUE_UM = 1.1
# A display lit by a green LED, imaged onto a camera through a lens and a phase modulator.
LED_BENCH = {
    "pixel_um": 100.0,
    "wavelength_um": 0.532,
    "bandwidth": 0.03 / 0.532,
    "line_shape": "gaussian",
    "source_distance_um": 200_000.0,
    "apertures": 256**2,
    "pitch_um": 8.0,
    "aperture_width": 1.0,
    "focal_lengths_um": (100_000.0,),
    "detector_distance_um": 200_000.0,
    "detector_size_um": 100.0,
}


@dataclass(frozen=True, kw_only=True)
class MetasurfaceConfig(MetasurfaceSettings):
    """Trained masks in free space, between an image and its detectors: metasurfaces or a modulator."""

    system = "metasurface"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {
            "apertures": 3136,
            "detection": "differential",
            "logit_scale": 100.0,
            "source_distance_um": 300.0,
            "detector_distance_um": 600.0,
            "detector_spread": 0.7,
            "epochs": 12,
            "batch_size": 100,
            "learning_rate": 0.2,
            "surrogate_steps": 15,
            "control_steps": 54,
        },
        "slm": LED_BENCH
        | {
            "detection": "differential",
            "pairs": 3,
            "detector_pitch_um": 1550.0,
            "logit_scale": 35.0,
            "wavelengths": 2,
            "phase_noise_rad": 0.2,
            "epochs": 50,
            "learning_rate": 0.35,
            "surrogate_steps": 10,
            "control_steps": 48,
        },
        "slm-head": LED_BENCH
        | {
            "detection": "digital",
            "head": (256,),
            "detector_pitch_um": 1000.0,
            "photons": 1e4,
            "wavelengths": 1,
            "shift_pixels": 1.5,
            "epochs": 50,
            "batch_size": 400,
            "learning_rate": 0.2,
            "head_rate": 0.05,
            "surrogate_steps": 10,
            "control_steps": 64,
        },
        "paper": POINTS | {"epochs": 30, "learning_rate": 0.2, "logit_scale": 50.0},
        "paper-differential": POINTS
        | {
            "detection": "differential",
            "surfaces": 2,
            "detector_spread": 0.4,
            "logit_scale": 35.0,
            "epochs": 60,
            "learning_rate": 0.8,
            "shift_pixels": 0.5,
        },
        "bench": POINTS
        | {
            "apertures": 3136,
            "detector_distance_um": 600.0,
            "epochs": 10,
            "batch_size": 300,
            "learning_rate": 0.2,
        },
        "best": POINTS
        | {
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

    @classmethod
    def preset(cls, name: str = "quick", /, **changes: Any) -> Self:
        """A preset's wavelength gives way to the mean of a measured spectrum, if it is not within its FWHM.

        Its points give way to whole pixels before a camera.
        """
        own = {key: changes.pop(key) for key in list(changes) if cls.file_options().get(key, (key,))[0] == "spectrum"}
        if spectrum := MeasuredSpectrum.of("spectrum", cls._as_fields(own).get("spectrum", "")):
            (low_um, high_um), own_um = (
                spectrum.half_maximum_um,
                cls.presets.get(name, {}).get("wavelength_um", cls.wavelength_um),
            )
            if "wavelength_um" not in changes and not low_um <= own_um <= high_um:
                changes["wavelength_um"] = float(f"{spectrum.mean_um:.4g}")
                say(f"wavelength_um, at which phases are given, is {changes['wavelength_um']:g}")
        if changes.get("camera_pixel_um") and cls.presets.get(name, {}).items() >= POINTS.items():
            changes = WHOLE_PIXELS | changes
        return super().preset(name, **changes, spectrum=spectrum)

    def optics(self, image_shape: tuple[int, ...], detectors: int | None = None) -> MetasurfaceOptics:
        """The bench as a layer for any model, from an image to detector readings.

        For one layer in incoherent light, with G the free-space propagator and φ the trained phases,

            reading[d] = Σ_s image[s] · ⟨|Σ_a ⟨G(s, a) · exp(i·φ[a]) · G(a, d)⟩|²⟩

        over source pixels s and apertures a. The inner mean is over an aperture's area, and the outer one over the
        areas of the pixel and the detector, and over the spectrum.

        Args:
          image_shape: (height, width) in pixels, or (height, width, 3) with `colour`.
          detectors: the total over all `surfaces`, which must divide it. By default it is that of `regions_um` or
            `camera_pixels`, or else the setting `detectors`.

        Returns:
          `Optics` from (batch, *image_shape) to (batch, detectors), or to (batch, rows, columns) for a camera. Behind
          random phases, a reading is of the order of the image's mean. Only on the paper's bench, which has no
          `pixel_um`, lens or other part, it is in the paper's tiny units: normalise it before a digital layer.

        Examples:
          >>> import optisim
          >>> bench = optisim.MetasurfaceConfig.preset("slm", camera_pixels=(48, 64), detector_pitch_um=0.0)
          >>> bench.optics((20, 30)).output_shape
          (48, 64)
        """
        count = (self.placed_detectors or self.detectors) if detectors is None else detectors
        return MetasurfaceOptics(self, tuple(image_shape), count)

    def build_model(self, spec: DataSpec, params: PyTree = None) -> MetasurfaceClassifier:
        return MetasurfaceClassifier(self, spec.image_shape, len(spec.class_names))

    def check_effects(self) -> None:
        """A new run is also refused where scalar optics does not hold. Stored ones with points still open."""
        super().check_effects()
        layout, point = Layout(self, (1, 1), self.surfaces), pixels((1, 1), 0.0)
        for spectrum in self.spectra:
            with as_bad_input():
                layout.space(point, point).check_scalar(float(spectrum.wavelength_um.max()))

    @classmethod
    def migrated(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Silicon's index at 10 µm was the default at any wavelength. It is dropped where silicon is opaque."""
        is_wrong = settings.get("index") == SILICON_INDEX and settings.get("wavelength_um", 10) < SILICON_OPAQUE_UM
        index = {"index": 0.0} if is_wrong and not settings.get("dispersion_per_um") else {}
        return super().migrated(settings) | index

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.detection == "digital" else self.logit_scale

    def traced_settings(self) -> tuple[str, ...]:
        # With areas, the distances decide the sampling, and so the arrays' shapes.
        geometry = ("source_distance_um", "detector_spread", "detector_distance_um") * self.is_points
        return *super().traced_settings(), "logit_scale", *geometry
