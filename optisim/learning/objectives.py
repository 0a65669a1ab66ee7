"""Losses, augmentation and batched inference that the systems share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from optisim.learning.loop import Step


def cross_entropy(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"], class_weights: np.ndarray | None = None
) -> tuple[Array, Array]:
    """The mean loss and the accuracy, as the loop wants them."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    loss = (losses if class_weights is None else jnp.asarray(class_weights, losses.dtype)[labels] * losses).mean()
    return loss, share_right(logits, labels)


def class_accuracies(scores: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    """The accuracy on each class that has examples. Their mean is the balanced accuracy."""
    right = np.asarray(scores).argmax(axis=-1) == labels
    return {int(label): float(right[labels == label].mean()) for label in np.unique(labels)}


def share_right(scores: Any, labels: Any) -> Any:
    """The accuracy, for NumPy's arrays and for JAX's."""
    return (scores.argmax(axis=-1) == labels).mean()


def dimness(level: Array, floor: Array | float) -> Array:
    """A penalty for light below `floor`. Scores are ratios, so nothing else stops the light from fading."""
    return jnp.maximum(0, jnp.log((floor + 1e-30) / jnp.maximum(level, 1e-30))) ** 2


def random_shift(
    step: Step, images: Float[Array, "batch height width channels"], pixels: float
) -> Float[Array, "batch height width channels"]:
    """Move each image by up to `pixels` each way at first, and by less as training goes on, down to nothing."""
    if not pixels:
        return images

    def weights(offset: Array, size: int) -> Array:
        return jnp.maximum(0, 1 - jnp.abs(jnp.arange(size)[:, None] - jnp.arange(size) - offset[:, None, None]))

    down, right = pixels * (1 - step.progress) * jax.random.uniform(step.key, (2, len(images)), minval=-1)
    moved = jnp.einsum("byh,bhwc->bywc", weights(down, images.shape[1]), images)
    return jnp.einsum("bxw,bywc->byxc", weights(right, images.shape[2]), moved)


def in_batches(function: Callable[[Any], Any], inputs: np.ndarray, batch_size: int = 1000) -> np.ndarray:
    """`function` over all inputs, in batches of one shape so that a jitted one compiles once."""
    batch_size = -(-len(inputs) // -(-len(inputs) // batch_size))
    outputs = []
    for start in range(0, len(inputs), batch_size):
        batch = np.take(inputs, np.arange(start, start + batch_size), axis=0, mode="clip")
        outputs.append(np.asarray(function(batch)))
    return np.concatenate(outputs)[: len(inputs)]
