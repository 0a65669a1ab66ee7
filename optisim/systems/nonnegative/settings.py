"""The settings of a non-negative network."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Literal

from optisim.errors import OptisimError
from optisim.layers.chip_parts import PoweredBanks
from optisim.layers.detector import Detector
from optisim.layers.weight_banks import WeightBanks
from optisim.learning.config import Config
from optisim.learning.loop import MAX_EPOCHS
from optisim.settings import Need, imperfection, setting
from optisim.systems.nonnegative.signed import Activation, Architecture
from optisim.systems.nonnegative.weights import DROP_FLOOR

Weights = Literal["ideal", "attenuators", "drop-rings", "balanced-rings"]


@dataclass(frozen=True, kw_only=True)
class NonNegativeSettings(PoweredBanks, Detector, Config):
    """An MLP, CNN or RNN with no negative weight, bias or signal."""

    subjects = {
        "architecture": "network",
        "from_scratch": "training",
        "optics": "imperfections",
        "wavelength_um": "detectors",
    }
    outline = ("architecture", "activation", "optics")

    architecture: Architecture = setting("mlp", "the kind of network")
    activation: Activation = setting(
        "sinusoidal", "activation function; sigmoid is the photonic sigmoid, and relu gets an upper bound from the data"
    )
    hidden: tuple[int, ...] = setting(
        (), "width of each hidden layer; by default 256 (mlp), 16 48 (cnn) or 128 (rnn)", at_least=1
    )
    from_scratch: bool = setting(False, "convert before any training, and train only the non-negative network")
    fine_tune_epochs: int = setting(
        2, "epochs of non-negative training after conversion", at_least=0, at_most=MAX_EPOCHS
    )
    update: Literal["multiplicative", "clipped"] = setting(
        "multiplicative", "update rule of non-negative training: multiplicative, or SGD clipped at 0"
    )
    outer_rate: float = setting(
        0.003, "the largest relative step of the multiplicative update (η_out), or clipped SGD's rate", above=0, below=1
    )
    inner_rate: float = setting(300.0, "scales the gradient inside the multiplicative update's tanh (η_in)", above=0)
    rebalance: bool = setting(True, "train the signed bias, and derive the optical one; the paper does not")
    optics: Weights = imperfection(
        "ideal", "optics that set the weights in testing; balanced-rings runs the signed network"
    )
    extinction_db: float = imperfection(20.0, "attenuators: extinction ratio", above=0)
    attenuator_bits: int = imperfection(8, "attenuators: bit depth of their transmission", at_least=1, at_most=24)
    detector_noise: float = imperfection(
        0.0, "standard deviation of each reading, as a share of its layer's full scale", at_least=0
    )
    wavelength_um: float = setting(1.55, "the light's wavelength, for the energy of its photons", above=0)

    def check(self) -> None:
        super().check()
        if self.photons and self.optics == "balanced-rings":
            raise OptisimError("photons are counted on two-rail optics only: use detector_noise with balanced-rings")
        if self.optics == "drop-rings" and self.weight_range <= DROP_FLOOR:
            raise OptisimError(f"weight_range must be above {DROP_FLOOR}, the darkest that a drop port is set to")

    def check_effects(self) -> None:
        super().check_effects()
        self.check_rate()

    @property
    def linewidth_ghz(self) -> float:
        return super().linewidth_ghz if self.optics.endswith("rings") else math.inf

    @property
    def light_um(self) -> float:
        return super().light_um if self.optics.endswith("rings") else self.wavelength_um

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        yield "extinction_db attenuator_bits", self.optics == "attenuators", "optics is attenuators"
        yield "bus_um channel_spacing heater_crosstalk", self.rings > 1, "a bank has several rings"
        yield "drift_um_per_k", self.drift_k or self.crosstalk_matrix.unit == "K/mW", "there is drift_k"
        yield "weight_bits scale_weights", self.optics == "balanced-rings", "optics is balanced-rings"
        chip = " ".join(field.name for field in fields(WeightBanks))
        yield (
            f"{chip} cores core_buses core_neurons reload_us inputs_per_load ring_mw",
            self.optics.endswith("rings"),
            "optics is drop-rings or balanced-rings",
        )
        yield "inner_rate", self.update == "multiplicative", "update is multiplicative"
        yield "fine_tune_epochs learning_rate", not self.from_scratch, "a signed network is trained first"
        without_signs = self.from_scratch or self.fine_tune_epochs
        yield "update outer_rate inner_rate rebalance", without_signs, "there are fine_tune_epochs"

    @property
    def widths(self) -> tuple[int, ...]:
        return self.hidden or {"mlp": (256,), "cnn": (16, 48), "rnn": (128,)}[self.architecture]
