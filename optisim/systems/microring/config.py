"""The presets of a CNN on ring banks, and building it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import PyTree

from optisim.data import DataSpec
from optisim.errors import OptisimError
from optisim.layers.optics import Optics
from optisim.layers.ring_chip import RingChip
from optisim.memory import require_memory
from optisim.systems.microring.model import RingCNN
from optisim.systems.microring.optics import CalibratedBanks, HeaterBanks
from optisim.systems.microring.settings import MicroringSettings


@dataclass(frozen=True, kw_only=True)
class MicroringConfig(MicroringSettings):
    """A CNN whose convolutions run on microring weight banks, pruned to save rings."""

    system = "microring"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"kernels": (14,), "epochs": 2, "batch_size": 50, "learning_rate": 0.01},
        "bench": {"kernels": (4,), "epochs": 4, "batch_size": 100, "learning_rate": 0.018},
        "paper": {"epochs": 3, "batch_size": 100, "learning_rate": 0.006, "shift_pixels": 0.7},
    }

    def optics(self, input_shape: tuple[int, ...], outputs: int, *, calibrated: bool = True) -> Optics:
        """Microring weight banks as a layer for any model: dense for vectors, or a convolution for images.

        Calibrated banks train signed weights w, and give Σ w·x with w as the chip realises it. Uncalibrated banks train
        their heaters and give ½ + Σ w·x / (2n), for n terms in the sum; hardware can stand in for those.

        Args:
          input_shape: (inputs,), or (height, width, channels) to convolve with kernels of side `kernel_size`.
            Uncalibrated banks take images as (height, width).
          outputs: the number of neurons or kernels.
          calibrated: whether the heaters are solved for the weights at every step.

        Returns:
          `Optics` from (batch, *input_shape) to (batch, outputs), or to (batch, height, width, outputs).
        """
        channels = input_shape[2:] or (1,)
        taps = input_shape if len(input_shape) == 1 else (self.kernel_size, self.kernel_size, *channels)
        if calibrated:
            return CalibratedBanks(self, tuple(input_shape), (*taps, outputs))
        return HeaterBanks(self.part(RingChip), tuple(input_shape), (*taps, outputs))

    def build_model(self, spec: DataSpec, params: PyTree = None) -> RingCNN:
        height, width, _ = spec.image_shape
        if min(height, width) < 2 ** len(self.kernels):
            raise OptisimError(f"{height}×{width} images are too small to be halved by {len(self.kernels)} layers")
        maps = sum(count * height * width / 4**i for i, count in enumerate(self.kernels))
        needed = 16 * maps * (max(self.batch_size, 500) + len(spec.class_names))
        require_memory(needed, "this network", "use fewer kernels", on_device=True)
        return RingCNN(self, len(spec.class_names), "heaters" if self.hardware else "calibrated")
