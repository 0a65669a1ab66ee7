"""A metasurface classifier's presets, and building it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import PyTree

from optisim.data import DataSpec
from optisim.systems.metasurface.model import MetasurfaceClassifier
from optisim.systems.metasurface.optics import MetasurfaceOptics
from optisim.systems.metasurface.settings import MetasurfaceSettings


@dataclass(frozen=True, kw_only=True)
class MetasurfaceConfig(MetasurfaceSettings):
    """Subwavelength apertures of trained thickness, between an image and its detectors."""

    system = "metasurface"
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

    def optics(self, image_shape: tuple[int, int], detectors: int) -> MetasurfaceOptics:
        """The metasurfaces as a layer for any model, from a grey image to detector readings.

        For one layer in incoherent light, with G the free-space propagator and φ the trained phases,

            reading[d] = Σ_s image[s] · |Σ_a G(s, a) · exp(i·φ[a]) · G(a, d)|²

        over source pixels s and apertures a.

        Args:
          image_shape: (height, width) in pixels.
          detectors: the total over all `surfaces`, which must divide it.

        Returns:
          `Optics` from (batch, height, width) to (batch, detectors). The readings are tiny relative intensities:
          normalise them before a digital layer.
        """
        return MetasurfaceOptics(self, tuple(image_shape), detectors)

    def build_model(self, spec: DataSpec, params: PyTree = None) -> MetasurfaceClassifier:
        return MetasurfaceClassifier(self, spec.image_shape[:2], len(spec.class_names))

    def traced_settings(self) -> tuple[str, ...]:
        # A finite detector's number of samples depends on its distance, which then changes array shapes.
        distance = () if self.detector_size_um else ("detector_distance_um",)
        return *super().traced_settings(), "logit_scale", "source_distance_um", "detector_spread", *distance
