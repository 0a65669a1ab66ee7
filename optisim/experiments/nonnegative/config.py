"""The settings and presets of a non-negative network."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from optisim.errors import OptisimError
from optisim.experiments.light_budget import LightBudget
from optisim.experiments.power import PowerTable
from optisim.experiments.recipe import Need
from optisim.layers.signed import Activation, Architecture
from optisim.learning.loop import MAX_EPOCHS
from optisim.settings import imperfection, setting

Optics = Literal["ideal", "attenuators", "drop-rings", "balanced-rings"]


@dataclass(frozen=True, kw_only=True)
class NonNegativeConfig(PowerTable, LightBudget):
    """An MLP, CNN or RNN with no negative weight, bias or signal."""

    system = "nonnegative"
    outline = ("architecture", "activation", "optics")

    architecture: Architecture = setting("mlp", "the kind of network")
    activation: Activation = setting("sinusoidal", "sigmoid is the photonic one; relu gets a bound from the data")
    hidden: tuple[int, ...] = setting(
        (), "width of each hidden layer; by default 256, 16 48 or 128 by architecture", at_least=1
    )
    from_scratch: bool = setting(False, "convert before any training, and spend the epochs without signs")
    fine_tune_epochs: int = setting(2, "epochs without signs after conversion", at_least=0, at_most=MAX_EPOCHS)
    update: Literal["multiplicative", "clipped"] = setting("multiplicative", "how training without signs steps")
    outer_rate: float = setting(
        0.003, "η_out of the multiplicative update, or the rate of clipped SGD", above=0, below=1
    )
    inner_rate: float = setting(300.0, "η_in of the multiplicative update", above=0)
    rebalance: bool = setting(True, "let each bias follow its inverted weights; without it the update is the paper's")
    optics: Optics = imperfection("ideal", "what the network is tested on; balanced-rings is the signed version")
    extinction_db: float = imperfection(20.0, "attenuators: how dark they can go", above=0)
    attenuator_bits: int = imperfection(8, "attenuators: their resolution", at_least=1, at_most=24)
    detector_noise: float = imperfection(
        0.0, "standard deviation of each reading, as a share of its layer's full scale", at_least=0
    )
    wavelength_um: float = setting(1.55, "the light's wavelength, for the energy of its photons", above=0)

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 5, "batch_size": 50, "learning_rate": 0.002},
        "paper": {"epochs": 20, "batch_size": 200, "learning_rate": 0.002},
        "cnn": {"architecture": "cnn", "epochs": 6, "batch_size": 100, "learning_rate": 0.004, "fine_tune_epochs": 1},
        "rnn": {"architecture": "rnn", "epochs": 8, "batch_size": 200, "learning_rate": 0.002, "fine_tune_epochs": 1},
        "scratch": {"from_scratch": True, "epochs": 10, "batch_size": 200, "outer_rate": 0.1, "inner_rate": 300.0},
    }

    def check(self) -> None:
        super().check()
        if self.photons and self.optics == "balanced-rings":
            raise OptisimError("photons are counted on two-rail optics only: use detector_noise with balanced-rings")

    def needs(self) -> Iterator[Need]:
        yield from super().needs()
        yield "extinction_db attenuator_bits", self.optics == "attenuators", "optics is attenuators"
        yield "inner_rate", self.update == "multiplicative", "update is multiplicative"
        yield "fine_tune_epochs learning_rate", not self.from_scratch, "a signed network is trained first"
        without_signs = self.from_scratch or self.fine_tune_epochs
        yield "update outer_rate inner_rate rebalance", without_signs, "there are fine_tune_epochs"

    @property
    def widths(self) -> tuple[int, ...]:
        return self.hidden or {"mlp": (256,), "cnn": (16, 48), "rnn": (128,)}[self.architecture]
