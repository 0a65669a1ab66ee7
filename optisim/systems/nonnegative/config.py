"""A non-negative network's presets, and building it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jaxtyping import PRNGKeyArray, PyTree

from optisim.data import DataSpec
from optisim.errors import OptisimError
from optisim.systems.nonnegative.model import NonNegativeModel
from optisim.systems.nonnegative.settings import NonNegativeSettings


@dataclass(frozen=True, kw_only=True)
class NonNegativeConfig(NonNegativeSettings):
    """An MLP, CNN or RNN with no negative weight, bias or signal."""

    system = "nonnegative"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 5, "batch_size": 50, "learning_rate": 0.002},
        "paper": {"epochs": 20, "batch_size": 200, "learning_rate": 0.002},
        "cnn": {"architecture": "cnn", "epochs": 6, "batch_size": 100, "learning_rate": 0.004, "fine_tune_epochs": 1},
        "rnn": {"architecture": "rnn", "epochs": 8, "batch_size": 200, "learning_rate": 0.002, "fine_tune_epochs": 1},
        "scratch": {"from_scratch": True, "epochs": 10, "batch_size": 200, "outer_rate": 0.1, "inner_rate": 300.0},
    }

    def build_model(self, spec: DataSpec, params: PyTree = None) -> NonNegativeModel:
        height, width, _ = spec.image_shape
        if self.architecture == "cnn" and min(height, width) < 2 ** len(self.widths):
            raise OptisimError(f"{height}×{width} images are too small to be halved by {len(self.widths)} layers")
        return NonNegativeModel(self, spec.image_shape, len(spec.class_names))

    @property
    def test_key(self) -> PRNGKeyArray:
        return jax.random.key(self.seed)
