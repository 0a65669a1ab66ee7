"""A digital linear classifier: the best that any direct-detection incoherent system can hope for."""

import flax.linen as nn
from jaxtyping import Array


class LinearClassifier(nn.Module):
    """Multinomial logistic regression on the pixels."""

    classes: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        return nn.Dense(self.classes, kernel_init=nn.initializers.zeros)(images.reshape(len(images), -1))
