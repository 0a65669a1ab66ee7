"""A model that was converted to ring banks, as `Optics` and a `Model`: to fine-tune, test, export and report on."""

import math
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split
from optisim.errors import OptisimError, ShapeError
from optisim.layers import ring_files
from optisim.layers.chip_program import Call, layer_number
from optisim.layers.cost import Cost, Load, cost_of
from optisim.layers.on_banks import OnBanks
from optisim.layers.optics import Imperfection, Optics
from optisim.layers.ring_chip import TRACEABLE, WEIGHT_ERRORS, ChipDraw, RingChip, drawn_chip_number
from optisim.layers.weight_banks import Programmed, WeightBanks
from optisim.learning.batches import in_batches
from optisim.learning.model import Inventory, Model, count_values
from optisim.learning.network import Metrics, Network
from optisim.learning.trainer import Trained, Trainer
from optisim.output.figures import panels, plain

SOLUTION = "chip solution"
# A test's batch holds about so many values of its widest layer.
VALUES_AT_ONCE = 2e7
# A drift moves all weights alike, which can multiply a deep network's outputs. So the errors of the weights grow over
# this share of the training, and the rare, huge gradients are clipped to this norm.
RAMP, LARGEST_GRADIENT = 0.5, 5.0
COST_INPUTS, MOST_BARS = 64, 30


class ChipOptics(Optics):
    """The whole model on one chip. It trains the model's own variables, from the values that it was converted with."""

    converted: OnBanks
    takes_hardware = False
    control_shape = ()

    @property
    def settings(self) -> RingChip:
        return self.converted.chip

    @property
    def example(self) -> tuple[PyTree, tuple[Any, ...], dict[str, Any]]:
        return self.converted.example.arguments()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.example[1][0])[1:]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.converted.survey(self.converted.example).outputs.shape[1:]

    @property
    def images_at_once(self) -> int:
        program = self.converted.survey(self.converted.example)
        widest = max(
            layer.multiplications / min(program.matrices[layer.name].shape[1], self.settings.core_inputs)
            for layer in program.layers
            if layer.optical
        )
        return int(np.clip(VALUES_AT_ONCE // widest, 1, 1000))

    def imperfections(self) -> dict[str, Imperfection]:
        return self.settings.weight_sweeps() | self.settings.signal_sweeps()

    def own_controls(self) -> PyTree:
        for collection, tree in self.converted.as_collections().items() if self.is_initializing() else ():
            for name, value in tree.items():
                self.put_variable(collection, name, jax.tree.map(jnp.asarray, value))
        return dict(self.variables)

    def call_of(self, collections: PyTree, inputs: Any) -> Call:
        _, (example, *others), kwargs = self.example
        dtype = jnp.asarray(example).dtype
        inputs = (inputs if jnp.issubdtype(dtype, jnp.floating) else jnp.rint(inputs)).astype(dtype)
        return Call.of(self.converted.variables_from(collections), (inputs, *others), kwargs)

    def on_chip(self, collections: PyTree) -> OnBanks:
        """The model on the present settings, calibrated for these variables. The last one is kept."""
        converted, chip = self.converted, self.current
        variables = converted.variables_from(collections)
        asked = chip.part(WeightBanks), [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(collections)]
        if converted.compiled.get("last asked") != asked:
            is_same = chip.part(WeightBanks) == converted.chip.part(WeightBanks)
            design = converted if is_same else replace(converted, chip=chip, solution=None)
            placed = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, variables)
            converted.compiled.update({"last asked": asked, "last solved": design.solved(placed)})
        return replace(converted.compiled["last solved"], chip=chip)

    def prepared(self, params: PyTree) -> PyTree:
        return params | {SOLUTION: self.on_chip({"params": params}).solution}

    def simulate(self, inputs: Array, controls: PyTree) -> Array:
        conditions = self.conditions
        if conditions.finding_for_batch or self.is_initializing():
            return jnp.zeros((len(inputs), *self.output_shape))
        number = drawn_chip_number(self.key) if conditions.new_device else 0
        draw = ChipDraw(self.current, self.key, number, {n: s for n, s in conditions.sizes.items() if n in TRACEABLE})
        if conditions.training and conditions.progress is not None:
            share = jnp.minimum(1, conditions.progress / RAMP)
            draw = draw._replace(sizes={name: share * draw.size(name) for name in WEIGHT_ERRORS if draw.has(name)})
        program = self.converted.traced(self.call_of(controls, inputs), draw)
        banks = None if conditions.training else program.calibration(controls["params"].get(SOLUTION))
        return program.outputs_on_chip(banks)

    def detect(self, light: Array) -> Array:
        return light

    def throughput(self, inputs: Array, controls: Any) -> None:
        return None  # its lasers are in the cost


class ConvertedModel(Model):
    """What `fit` trains in place of an `OnBanks`.

    Attributes:
      input_scale: undoes the scaling of pictures to 0 to 1, for a model that takes their counts.
    """

    converted: OnBanks
    input_scale: float = 1.0
    as_given = "unscaled"
    usual_settings = {"learning_rate": 1e-3}

    def setup(self) -> None:
        self.chip = ChipOptics(self.converted)
        nn.share_scope(self, self.chip)

    @property
    def optics(self) -> ChipOptics:
        return ChipOptics(self.converted, parent=None)

    def __call__(self, inputs: Array) -> Array:
        return self.chip(self._as_example(inputs))

    def _as_example(self, inputs: Any) -> Any:
        """Axes of one value may come and go, and either shape may be flat. Any other change would mix the values up."""
        shape = self.optics.input_shape
        given, wanted = ([size for size in sizes if size > 1] for sizes in (inputs.shape[1:], shape))
        if given != wanted and not (math.prod(given) == math.prod(wanted) and min(len(given), len(wanted)) == 1):
            raise ShapeError(
                f"the model was converted with inputs of shape {shape}, and the data has {inputs.shape[1:]}"
            )
        return self.input_scale * inputs.reshape(-1, *shape)

    def for_data(self, spec: DataSpec) -> "ConvertedModel":
        args, outputs = self.optics.example[1], self.converted.survey(self.converted.example).outputs
        if not args or jnp.ndim(args[0]) < 2 or not hasattr(outputs, "shape") or outputs.shape[:1] != args[0].shape[:1]:
            raise OptisimError(
                "to fit a converted model, it must take a batch as its first argument, and give one array"
            )
        others = Call.of(None, args[1:], self.optics.example[2]).arrays
        if any(
            array.ndim and array.dtype != np.uint32 for array in others
        ):  # numbers and random keys are the same for all
            raise OptisimError("fit gives a model one array of inputs: join the others to it, or close over constants")
        if self.converted.sizes or self.converted.key is not None:
            raise OptisimError("fit draws its own chips: give it the model from convert, and the sizes as its settings")
        scale, is_float = max(spec.full_scales.values()), jnp.issubdtype(args[0].dtype, jnp.floating)
        takes_counts = not spec.scale_is_set and (not is_float or np.abs(args[0]).max() > scale / 16)
        return self.clone(input_scale=scale if takes_counts else 1.0)

    def _call(self, network: Network, params: PyTree, inputs: Any) -> Call:
        trained, others = network.split(params)
        return self.optics.call_of({"params": trained, **others}, self._as_example(inputs))

    def _on_chip(self, network: Network, params: PyTree) -> OnBanks:
        return network.ask(network.order[0], "on_chip", {"params": network.split(params)[0]})

    def digital_metrics(self, network: Network, params: PyTree, test: Split, prefix: str) -> Metrics:
        """The task's metrics without the chip."""

        def outputs(params: PyTree, inputs: Array) -> Array:
            variables, args, kwargs = self._call(network, params, inputs).arguments()
            return network.task.read_outputs(self.converted.function(variables, *args, **kwargs))

        program = network.program("digital", outputs)
        found = in_batches(lambda batch: program(params, batch), test.inputs, network.images_at_once)
        return network.measure(found, test.targets, prefix)

    def optimiser(self, network: Network, learning_rate: float) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(LARGEST_GRADIENT), super().optimiser(network, learning_rate))

    def stages(self, trainer: Trainer) -> Trained:
        before = self.digital_metrics(trainer.network, self.start(trainer), trainer.data.test, "test_original_")
        return super().stages(trainer)._replace(metrics=before)

    def cost(self, network: Network, params: PyTree, inputs: np.ndarray) -> Cost:
        on_chip = self._on_chip(network, params)
        _, args, kwargs = self._call(network, params, inputs[:COST_INPUTS]).arguments()
        return on_chip.cost(on_chip.example.arguments()[0], *args, **kwargs)

    def _banks(self, network: Network, params: PyTree) -> dict[str, Programmed]:
        variables, args, kwargs = (on_chip := self._on_chip(network, params)).example.arguments()
        return on_chip.calibration(variables, *args, **kwargs)

    def measurements(self, network: Network, params: PyTree, test: Split) -> Metrics:
        return {
            **self.digital_metrics(network, params, test, "digital_"),
            "unreached_weights": sum(int(layer.unreached) for layer in self._banks(network, params).values()),
            **self.cost(network, params, test.inputs).metrics(),
            "layers": [layer._asdict() for layer in self.converted.layers],
        }

    def inventory(self, network: Network, params: PyTree) -> Inventory:
        program = self.converted.survey(self.converted.example)
        optical = sum(layer.weights for layer in program.layers if layer.optical)
        loads = [Load(*each.shape, 1, 0, each.groups * math.prod(each.stack)) for each in program.matrices.values()]
        digital = max(0, count_values(network.split(params)[0]) - optical)
        return Inventory(optical, digital, cost_of(self.converted.chip, loads, 0).devices)

    def pictures(self, network: Network, params: PyTree, data: Dataset) -> dict[str, Figure]:
        layers = sorted(self.converted.layers, key=lambda layer: layer.multiplications)[-MOST_BARS:]
        figure, (work, energy) = panels(2, size=(6.2, max(3.6, 0.22 * len(layers) + 1)))
        colours = ["tab:orange" if layer.optical else "tab:grey" for layer in layers]
        work.barh(
            [plain(layer.name[-50:]) for layer in layers], [layer.multiplications for layer in layers], color=colours
        )
        work.set(xlabel="multiplications for one input", title="optical (orange) and digital (grey)")
        terms = self.cost(network, params, data.test.inputs).energy_terms_pj
        energy.barh(list(terms), list(terms.values()))
        energy.set(xlabel="energy for one input (pJ)", title="with partly illustrative constants")
        return {"cost": figure}

    def in_levels(self, network: Network, params: PyTree, levels: int) -> PyTree:
        raise OptisimError("--levels does not apply to ring banks, whose heaters have the steps of tuning_bits")

    def _layer_arrays(self, network: Network, params: PyTree) -> dict[str, dict[str, np.ndarray]]:
        on_chip, banks = self._on_chip(network, params), self._banks(network, params)
        program = on_chip.traced(on_chip.example, ChipDraw(on_chip.chip, jax.random.key(0)))
        return {
            name: ring_files.layer_arrays(on_chip.chip, matrix.values, banks[name], layer_number((name,)))
            for name, matrix in program.matrices.items()
        }

    def arrays(self, network: Network, params: PyTree) -> dict[str, np.ndarray]:
        """Each optical layer's rings, and all the variables by their paths after `variables_`."""
        layers = {name.replace("/", "_"): own for name, own in self._layer_arrays(network, params).items()}
        found = flatten_dict(layers | {"variables": params}, sep="_")
        return ring_files.chip_arrays(self.converted.chip) | {name: np.asarray(value) for name, value in found.items()}

    def table(self, network: Network, params: PyTree) -> dict[str, Any]:
        return ring_files.ring_table(self.converted.chip, self._layer_arrays(network, params))
