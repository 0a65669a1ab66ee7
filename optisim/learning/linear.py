"""A digital linear classifier: the best that any direct-detection incoherent system can hope for."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optisim.data import Dataset, Split
from optisim.learning.loop import Step, Training, fit
from optisim.learning.objectives import cross_entropy


def linear_accuracy(data: Dataset, epochs: int = 20) -> float:
    """The test accuracy of multinomial logistic regression on the pixels."""

    def logits(params: Any, images: Any) -> Array:
        return images.reshape(len(images), -1) @ params["weight"] + params["bias"]

    def loss(params: Any, tables: None, batch: Split, step: Step) -> tuple[Array, Array]:
        return cross_entropy(logits(params, batch.inputs), batch.targets)

    def accuracy(params: Any, split: Split) -> float:
        return float(np.mean(np.asarray(logits(params, split.inputs)).argmax(axis=-1) == split.targets))

    classes = len(data.spec.class_names)
    params = {"weight": jnp.zeros((data.train.inputs[0].size, classes)), "bias": jnp.zeros(classes)}
    training = Training(epochs=epochs, batch_size=200, learning_rate=0.005)
    params = fit(
        loss,
        params,
        data.train,
        training,
        stage="linear",
        validate=lambda p: {"accuracy": accuracy(p, data.validation)},
    )
    return accuracy(params, data.test)
