"""Pruning a CNN's kernels by the first-order Taylor criterion (Molchanov et al., 2017)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from optisim.data import Split
from optisim.errors import OptisimError
from optisim.learning.batches import in_batches
from optisim.systems.microring.convnet import ConvNet


def kernel_counts(params: PyTree) -> tuple[int, ...]:
    """The number of kernels in each convolution layer."""
    return tuple(params[f"Conv_{i}"]["bias"].size for i in range(sum(name.startswith("Conv") for name in params)))


def network_for(params: PyTree) -> ConvNet:
    """The `ConvNet` that these parameters fit."""
    classes, kernel_size = params["Dense_0"]["bias"].size, len(params["Conv_0"]["kernel"])
    return ConvNet(kernel_counts(params), classes, kernel_size, fused=True)


def taylor_importance(params: PyTree, examples: Split) -> list[np.ndarray]:
    """For each kernel, the mean over examples of |mean over positions of z·∂C/∂z|, L2-normalised in each layer."""
    model = network_for(params)

    @jax.jit
    def gradients(batch: Split) -> Array:
        # A gate's gradient is Σ z·∂C/∂z over positions. Their number is the same throughout a layer, and cancels.
        def loss(gates: list[Array]) -> Array:
            logits: Any = model.apply({"params": params}, batch.inputs, gates)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()

        return jnp.concatenate(jax.grad(loss)([jnp.ones((batch.size, count)) for count in model.kernels]), axis=1)

    by_example = in_batches(lambda index: gradients(examples.take(index)), np.arange(examples.size), 250)
    importance = np.abs(by_example).mean(axis=0)
    return [layer / (np.linalg.norm(layer) or 1) for layer in np.split(importance, np.cumsum(model.kernels)[:-1])]


def prune(params: PyTree, importance: list[np.ndarray], count: int) -> PyTree:
    """Remove the `count` least important kernels over all layers, with the channels that read them.

    Every layer keeps its best kernel.
    """
    ranked = np.concatenate([np.where(np.arange(len(layer)) == layer.argmax(), np.inf, layer) for layer in importance])
    if not 0 <= count <= len(ranked) - len(importance):
        raise OptisimError(
            f"cannot remove {count} of {len(ranked)} kernels and leave one in each of {len(importance)} layers"
        )
    kept = np.ones(len(ranked), bool)
    kept[np.argsort(ranked, kind="stable")[:count]] = False

    pruned, incoming = {}, np.ones(params["Conv_0"]["kernel"].shape[2], bool)
    for i, outgoing in enumerate(np.split(kept, np.cumsum(kernel_counts(params))[:-1])):
        layer = jax.device_get(params[f"Conv_{i}"])
        kernel = layer["kernel"][:, :, incoming][..., outgoing]
        pruned[f"Conv_{i}"] = {"kernel": kernel, "bias": layer["bias"][outgoing]}
        incoming = outgoing
    dense = jax.device_get(params["Dense_0"])
    by_channel = dense["kernel"].reshape(-1, len(incoming), dense["bias"].size)
    return pruned | {"Dense_0": dense | {"kernel": by_channel[:, incoming].reshape(-1, dense["bias"].size)}}
