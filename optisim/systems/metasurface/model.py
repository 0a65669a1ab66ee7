"""A classifier that is metasurfaces and detectors alone, with no trained electronics."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, Split
from optisim.learning.model import Model
from optisim.learning.network import Metrics, Network
from optisim.physics import diffraction
from optisim.physics.detection import class_scores
from optisim.physics.grids import grid_points
from optisim.systems.metasurface.optics import MetasurfaceOptics
from optisim.systems.metasurface.pictures import detector_plane
from optisim.systems.metasurface.settings import MetasurfaceSettings

PLANE_PIXELS = 224


class MetasurfaceClassifier(Model):
    """Each class's score is its detector's share of the light, or the mean contrast of its pairs of detectors."""

    settings: MetasurfaceSettings
    image_shape: tuple[int, ...]
    classes: int

    def setup(self) -> None:
        self.optics = MetasurfaceOptics(self.settings, self.image_shape, self.classes * self.settings.rails)
        nn.share_scope(self, self.optics)

    @property
    def detectors_of_classes(self) -> dict[str, np.ndarray]:
        by_class = np.arange(self.classes * self.settings.rails).reshape(-1, self.classes).T
        return {"plus": by_class[:, 0::2], "minus": by_class[:, 1::2]}

    def __call__(self, images: Float[Array, "batch height width 1"]) -> Float[Array, "batch classes"]:
        light = self.optics(images[..., 0])
        light = jnp.maximum(light, 0) if self.settings.hardware else light  # a surrogate's output can be negative
        return class_scores(light, **self.detectors_of_classes)

    def measurements(self, network: Network, params: PyTree, test: Split) -> Metrics:
        counts = self.inventory(network, params).components
        return super().measurements(network, params, test) | {f"{kind}s": count for kind, count in counts.items()}

    def arrays(self, network: Network, params: PyTree) -> dict[str, np.ndarray]:
        return super().arrays(network, params) | self.detectors_of_classes

    def pictures(self, network: Network, params: PyTree, data: Dataset) -> dict[str, Figure]:
        config, design, image = self.settings, self.arrays(network, params), data.test.inputs[0]
        layout = network.optics[network.order[0]].layout
        # The plane's pixels are a whole number of apertures apart, which keeps the sum a convolution.
        width_um = max(layout.width_um, 2.2 * config.detector_spread * layout.width_um)
        pixel_um = min(config.pitch_um * math.ceil(width_um / config.pitch_um / PLANE_PIXELS), layout.width_um)
        side = min(32 if config.train_apertures else PLANE_PIXELS, max(2, round(width_um / pixel_um)))
        pixel_um = width_um / side if config.train_apertures else pixel_um
        lit = image.ravel() >= min(image.max(), np.finfo(np.float32).tiny)
        plane = diffraction.plan_plane(
            layout.source_um[lit],
            design["aperture_um"],
            grid_points((side, side), pixel_um, config.detector_distance_um),
            config.wavelength_um,
            coherence=config.coherence,
            layer_spacing_um=config.layer_spacing_um * (config.layers > 1),
        )
        behind = np.asarray(jax.jit(diffraction.plane_intensity)(plane, design["phase_rad"][0], image.ravel()[lit]))
        scores, names = network.simulated(params, image[None])[0], network.task.class_names
        shown = image, names[data.test.targets[0]], behind.reshape(side, side), side * pixel_um, design["detector_um"]
        return super().pictures(network, params, data) | {"detector_plane": detector_plane(*shown, scores, names)}
