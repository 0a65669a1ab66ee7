"""The settings of a CNN on ring banks."""

from collections.abc import Iterator
from dataclasses import dataclass

from optisim.errors import OptisimError
from optisim.layers.detector import Detector
from optisim.layers.ring_chip import SIGNAL_ERRORS, RingChip
from optisim.learning.config import HardwareConfig
from optisim.learning.loop import MAX_EPOCHS
from optisim.settings import Need, setting


@dataclass(frozen=True, kw_only=True)
class MicroringSettings(RingChip, Detector, HardwareConfig):
    """A CNN whose convolutions run on microring weight banks, pruned to save rings."""

    subjects = {
        "kernels": "network and pruning",
        "freeze_controls": "training",
    }
    outline = ("kernels", "keep_kernels", "kernel_size", "rings", "radius_um", "coupling", "channel_spacing")

    kernels: tuple[int, ...] = setting((64,), "kernels in each convolution layer before pruning", at_least=1)
    kernel_size: int = setting(3, "side of a kernel", at_least=1, at_most=31)
    keep_kernels: int = setting(4, "total kernels left after pruning; 0 prunes none", at_least=0)
    prune_step: int = setting(10, "kernels removed at a time", at_least=1)
    fine_tune_epochs: int = setting(
        2, "epochs after each pruning step; the last step gets 6 × epochs", at_least=1, at_most=MAX_EPOCHS
    )
    bank_epochs: int = setting(
        1, "final epochs of fine-tuning through the ring banks; 0 skips them", at_least=0, at_most=MAX_EPOCHS
    )
    freeze_controls: bool = setting(False, "keep the random starting kernels, to see what the electronics alone do")
    shift_pixels: float = setting(0.0, "augment by moving training images up to this far", at_least=0)

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        calibration = "drift_k scatter_um crosstalk_error chip_seed tuning_bits temperature_k unseen_scatter_um photons"
        calibration += f" coupling_error locking {' '.join(SIGNAL_ERRORS)}"
        calibration += " drift_um_per_k" * (self.crosstalk_matrix.unit != "K/mW")
        yield f"bank_epochs freeze_controls {calibration}", not self.hardware, "the simulator is used alone"
        yield "bus_um channel_spacing heater_crosstalk", self.rings > 1 or self.hardware, "a bank has several rings"
        pruned = sum(self.kernels) - self.keep_kernels if self.keep_kernels else 0
        yield "prune_step", pruned > 1, "several kernels are pruned"
        yield "fine_tune_epochs", pruned > self.prune_step, "pruning takes several steps"

    def check_effects(self) -> None:
        super().check_effects()
        self.check_rate()

    def check(self) -> None:
        super().check()
        if self.hardware and len(self.kernels) > 1:
            raise OptisimError("ring hardware runs one convolution layer")
        if self.photons and (given := [name for name in SIGNAL_ERRORS if getattr(self, name)]):
            raise OptisimError(
                f"photons, which is for a whole image, and {given[0]} are two models of the detectors: give one"
            )
        if not self.kernels:
            raise OptisimError("kernels must list at least one layer")
        if self.keep_kernels and not len(self.kernels) <= self.keep_kernels <= sum(self.kernels):
            raise OptisimError(f"keep_kernels must be from {len(self.kernels)}, one to a layer, to {sum(self.kernels)}")
