"""A classifier that is a bench's masks and detectors, alone or before a small digital head."""

from functools import partial
from itertools import pairwise

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import path_aware_map
from jaxtyping import Array, Float, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, Split
from optisim.errors import OptisimError
from optisim.learning.model import Model
from optisim.learning.network import Metrics, Network
from optisim.physics.detection import class_scores
from optisim.physics.numerics import safe_ratio
from optisim.systems.metasurface import pictures, plane
from optisim.systems.metasurface.optics import MetasurfaceOptics
from optisim.systems.metasurface.settings import MetasurfaceSettings


class MetasurfaceClassifier(Model):
    """Each class's score is its detector's share of the light, or the mean contrast of its pairs of detectors.

    A digital head instead takes each reading over the mean of all, less 1, through dense layers with ReLUs between.

    Attributes:
      image_shape: (height, width, channels).
    """

    settings: MetasurfaceSettings
    image_shape: tuple[int, ...]
    classes: int

    @property
    def has_head(self) -> bool:
        return self.settings.detection == "digital"

    @property
    def detectors(self) -> int:
        config = self.settings
        return (config.placed_detectors or config.detectors) if self.has_head else self.classes * config.rails

    def setup(self) -> None:
        if self.settings.colour and self.image_shape[2] != 3:
            raise OptisimError(f"colour has no effect, since {self.settings.data} holds no colour images: leave it out")
        self.optics = MetasurfaceOptics(self.settings, self.image_shape[: 2 + self.settings.colour], self.detectors)
        if self.has_head:
            self.head = [nn.Dense(width, precision="highest") for width in (*self.settings.head, self.classes)]
        else:
            nn.share_scope(self, self.optics)

    @property
    def detectors_of_classes(self) -> dict[str, np.ndarray]:
        by_class = np.arange(self.classes * self.settings.rails).reshape(-1, self.classes).T
        return {} if self.has_head else {"plus": by_class[:, 0::2], "minus": by_class[:, 1::2]}

    def __call__(self, images: Float[Array, "batch height width channels"]) -> Float[Array, "batch classes"]:
        light = self.optics(images if self.settings.colour else images[..., 0]).reshape(len(images), -1)
        light = jnp.maximum(light, 0) if self.settings.hardware else light  # a surrogate's output can be negative
        if not self.has_head:
            return class_scores(light, **self.detectors_of_classes)
        signal = safe_ratio(light, jnp.abs(light).mean(axis=1, keepdims=True)) - 1
        for layer in self.head[:-1]:
            signal = nn.relu(layer(signal))
        return self.head[-1](signal)

    def optimiser(self, network: Network, learning_rate: float) -> optax.GradientTransformation:
        """Phases move by radians, and the head's weights by far less."""
        adam = super().optimiser(network, learning_rate)
        digital = partial(path_aware_map, lambda path, _: not network.is_optical(path))
        return optax.chain(adam, optax.masked(optax.scale(self.settings.head_rate), digital)) if self.has_head else adam

    def measurements(self, network: Network, params: PyTree, test: Split) -> Metrics:
        counts = {f"{kind}s": count for kind, count in self.inventory(network, params).components.items()}
        if self.has_head:
            products = (a * b for a, b in pairwise((self.detectors, *self.settings.head, self.classes)))
            counts["digital_multiplications"] = self.detectors + sum(products)
        return super().measurements(network, params, test) | counts

    def arrays(self, network: Network, params: PyTree) -> dict[str, np.ndarray]:
        return super().arrays(network, params) | self.detectors_of_classes

    def pictures(self, network: Network, params: PyTree, data: Dataset) -> dict[str, Figure]:
        design, image, names = self.arrays(network, params), data.test.inputs[0], network.task.class_names
        behind = plane.detector_plane(network.optics[network.order[0]].layout, design, image)
        scores = network.simulated(params, image[None])[0]
        shown = pictures.detector_plane(image, names[data.test.targets[0]], behind, design, scores, names)
        return super().pictures(network, params, data) | {"detector_plane": shown}
