"""Building a light-field network, and training it through the simulator or on hardware."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split
from optisim.data.dataset import Provenance
from optisim.devices import processes, spread
from optisim.errors import OptisimError, unknown
from optisim.experiments.bench import BenchRecipe
from optisim.experiments.lightfield.baselines import calibration_regions
from optisim.experiments.lightfield.config import LightFieldConfig
from optisim.experiments.lightfield.imperfect import imperfect_device, imperfections
from optisim.experiments.lightfield.on_hardware import train_on_hardware
from optisim.experiments.lightfield.placement import place_neurons
from optisim.experiments.lightfield.task import LightFieldTask
from optisim.experiments.recipe import Errors, Imperfection, Inventory, Metrics, count_values
from optisim.export import Writer
from optisim.export.panels import png_bytes
from optisim.hardware.camera import Capture
from optisim.hardware.lightfield_rig import LightFieldRig
from optisim.hardware.protocol import Shapes
from optisim.layers.device import Device, LinearDevice
from optisim.layers.lightfield import LightFieldNetwork
from optisim.learning.functional import traced
from optisim.learning.loop import Problem, Step
from optisim.learning.objectives import dimness, in_batches
from optisim.physics import lightfield
from optisim.report import lightfield as pictures
from optisim.runs.checkpoint import Checkpoints

STATISTICS_IMAGES = 2000


class LightFieldRecipe(BenchRecipe[LightFieldConfig]):
    config_type = LightFieldConfig
    measured_once = (
        "surrogate_accuracy",
        "surrogate_depth_error",
        "surrogate_balanced_accuracy",
        "mean_map_depth_error",
    )

    images_at_once = 2000
    neuron_um: np.ndarray
    task: LightFieldTask

    def __init__(self, config: LightFieldConfig, spec: DataSpec) -> None:
        super().__init__(config, spec)
        self.colours = spec.image_shape[2]
        self.require_memory(
            training_bytes(config, self.colours),
            f"a light field of {config.image_side}² cells a plane",
            "lower image_side",
        )
        self.example: tuple[list[Capture], list[Capture]] | None = None  # predicted and captured, by layer
        self.histories: dict = {}

    @classmethod
    def load_data(cls, config: LightFieldConfig, spec: DataSpec | None = None, **options: Any) -> Dataset:
        data = super().load_data(config, spec, colour=config.colour, depth=config.task == "depth")
        parts = ("train", "validation", "test")
        return replace(data, **{part: _relabelled(getattr(data, part), config, data.spec) for part in parts})  # type: ignore[arg-type]

    def load_test_split(self, source: str | Path, trained_on: Provenance, invert: bool | None = None) -> Split:
        return _relabelled(super().load_test_split(source, trained_on, invert), self.config, self.spec)

    @property
    def class_names(self) -> tuple[str, ...]:
        if self.config.task != "recognise":
            return self.spec.class_names
        name = self.config.target_class or self.spec.class_names[0]
        return f"not {name}", name

    def prepare(self, params: PyTree = None) -> None:
        config, side = self.config, self.config.image_side
        rng = np.random.default_rng(config.seed)
        self.neuron_um = place_neurons(config, rng) if params is None else params["neuron_um"]
        colour_axis = (self.colours,) if self.colours > 1 else ()
        cells = (config.panels, side, side) if config.panels else (len(self.neuron_um),)
        frame = (side, side, *colour_axis)
        self.shapes = Shapes(frame, (*cells, *colour_axis), frame)
        dead = rng.permutation(len(self.neuron_um)) < round(config.dead_fraction * len(self.neuron_um))
        module = LightFieldNetwork(
            frame,
            self.shapes.control_shape,
            config.layers,
            len(self.class_names),
            config.start_spread,
            config.start_open,
        )
        weights = self.class_weights
        if config.task == "recognise":
            # The one class weighs `target_weight` times as much as all the rest. Format 1 took classes to be even.
            counts = np.array(self.spec.class_counts or np.ones(len(self.spec.class_names)))
            share = counts[self.spec.class_names.index(self.class_names[1])] / counts.sum()
            weights = np.array([1 / (1 - share), config.target_weight / share]) / 2
        logit_scale = config.logit_scale * (config.sharpen if config.hardware else 1)
        dead = dead.reshape(*cells, *(1,) * len(colour_axis))
        options = config.freeze_controls, config.train_layout, super().measure
        self.task = LightFieldTask(module, logit_scale, dead, weights, *options)
        if config.method == "calibrated":
            calibration_regions(self)

    @cached_property
    def array(self) -> lightfield.NeuronArray:
        config = self.config
        options: dict[str, Any] = {"leakage": config.leakage, "shared_polarizers": config.shared_polarizers}
        if config.panels:
            return lightfield.plan_panels(config.bench, config.panels, **options)
        return lightfield.plan_loose(config.bench, self.neuron_um, **options)

    def simulator(self, array: lightfield.NeuronArray) -> Device:
        return LinearDevice(partial(lightfield.transfer_matrix, array), self.colours)

    @cached_property
    def nominal(self) -> Device:
        """The ideal optics, compiled."""
        return partial(self.program("nominal", lambda array, *shown: self.simulator(array)(*shown)), self.array)

    def simulated_rig(self) -> LightFieldRig:
        config = self.config
        neuron_um = None if config.panels else self.neuron_um
        return LightFieldRig(config.bench, self.shapes, neuron_um, seed=config.rig_seed, severity=config.severity)

    def scores_through(self, device: Device, params: PyTree, images: Any) -> Any:
        return self.task.outputs(params["network"], device, images, params.get("statistics"))

    @property
    def tables(self) -> lightfield.NeuronArray:
        return self.array

    def imperfections(self) -> dict[str, Imperfection]:
        return imperfections(self.config)

    def perturbed(self, params: PyTree, tables: PyTree, images: Array, key: PRNGKeyArray, errors: Errors) -> Array:
        return self.scores_through(imperfect_device(self.config, tables, images, key, errors), params, images)

    def share_right(self, scores: Array, targets: Array) -> Array:
        return self.task.judge(scores, targets)[1]

    def throughput(self, params: PyTree, images: np.ndarray) -> float:
        """Every layer is one more exposure of as many photons, so the throughput is their harmonic mean."""
        layers = self.layer_frames(self.nominal, params, images[:256])
        losses = [float(layer.inputs.sum() / (layer.frames.sum() + 1e-30)) for layer in layers]
        return self.config.bench.absolute_gain() / max(np.mean(losses).item(), 1e-30)

    def light_needed(self, throughput: float, photons: float) -> Metrics:
        return self.config.budget_metrics(throughput, self.config.wavelength_um, photons, self.config.layers)

    def inventory(self, params: PyTree) -> Inventory:
        cells, pixels = math.prod(self.shapes.control_shape), math.prod(self.shapes.output_shape)
        left_out = ("controls",) if self.config.train_layout else ("controls", "layout")
        digital = count_values([value for name, value in params["network"].items() if name not in left_out])
        live = self.config.layers * self.colours * int(np.sum(~self.task.dead))
        return Inventory(0 if self.config.freeze_controls else live, digital, {"cell": cells, "camera pixel": pixels})

    def untrained(self, data: Dataset) -> PyTree:
        return self.with_statistics(self.initial_params(data), self.nominal, data.train.inputs[:STATISTICS_IMAGES])

    def measure(self, scores: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        return self.task.measure(scores, targets)

    def with_statistics(self, network: PyTree, device: Device, images: np.ndarray) -> PyTree:
        """A run's parameters: the network's, and the relays' statistics as `device` gives them on these images."""
        statistics = self.task.hidden(network, device, images)[1]
        return {"network": network, "neuron_um": self.neuron_um} | ({"statistics": statistics} if statistics else {})

    def initial_params(self, data: Dataset) -> PyTree:
        params = self.task.initial_params(self.config.seed)
        if self.config.task == "depth":
            sample = data.train.take(slice(256))
            estimate = self.task.outputs(params, self.nominal, sample.inputs)
            params["log_amplification"] = jnp.log(sample.targets[sample.targets > 0].mean() / estimate.mean())
        return params

    def problem_through(self, device_of: Any, tables: PyTree, data: Dataset) -> tuple[Problem, Callable]:
        """Training through a differentiable device, `device_of(tables)`, or else the imperfect simulator.

        With it comes the function that makes a run's parameters of the trained network.
        """
        config, initial, task = self.config, self.initial_params(data), self.task
        sample = data.train.inputs[np.random.default_rng(0).permutation(data.train.size)[:STATISTICS_IMAGES]]
        device = (
            partial(spread(lambda tables, *shown: device_of(tables)(*shown)), tables) if device_of else self.nominal
        )
        completed = partial(self.with_statistics, device=device, images=sample)

        def drawn(tables: PyTree, images: Array, key: PRNGKeyArray) -> Device:
            return device_of(tables) if device_of else imperfect_device(config, tables, images, key, self.errors)

        def outputs(tables: PyTree, params: PyTree, images: Array) -> Array:
            return self.scores_through(drawn(tables, images, jax.random.key(0)), params, images)

        def loss(params: PyTree, constants: PyTree, batch: Split, step: Step) -> tuple[Array, Array]:
            tables, floor = constants
            value, accuracy, level = task.loss_and_level(params, drawn(tables, batch.inputs, step.key), batch, step)
            return value + dimness(level, floor), accuracy

        def validate(network: PyTree) -> dict[str, float]:
            scores = partial(compiled, tables, completed(network))
            return task.measure(in_batches(scores, data.validation.inputs, 3000), data.validation.targets)

        compiled = spread(outputs) if device_of else self.program("validation", outputs)
        floor = config.keep_light * traced(task, initial, device, sample[:256])[-1].frames.mean()
        optimiser = task.optimiser(config.learning_rate)
        return Problem(loss, initial, data.train, config, validate, (tables, floor), optimiser, task.project), completed

    def train_through(self, device_of: Any, tables: PyTree, data: Dataset, checkpoints: Checkpoints) -> PyTree:
        problem, completed = self.problem_through(device_of, tables, data)
        return completed(problem.solve(checkpoints))

    def first_problem(self, data: Dataset) -> Problem:
        return self.problem_through(None, self.array, data)[0]

    @classmethod
    def traced_settings(cls, config: LightFieldConfig) -> tuple[str, ...]:
        # The seed also chooses which neurons are dead.
        seed = () if config.dead_fraction else ("seed",)
        return *seed, "learning_rate", "keep_light", "start_spread"

    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        metrics: Metrics = {"neurons": math.prod(self.shapes.control_shape)}
        self.histories = checkpoints.histories
        first_um = checkpoints.restore("positions", self.neuron_um)[0] if self.config.positions else self.neuron_um
        if not np.allclose(first_um, self.neuron_um):
            raise OptisimError(f"the positions in {self.config.positions} have changed since this run was started")
        if self.config.task == "depth":
            mean_map = data.train.targets.sum(axis=0) / np.maximum(np.sum(data.train.targets > 0, axis=0), 1)
            metrics["mean_map_depth_error"] = self.task.measure(mean_map, data.test.targets)["depth_error"]
        if self.hardware is None:
            return self.train_through(None, self.array, data, checkpoints), metrics
        params, on_hardware = train_on_hardware(self, data, checkpoints)
        return params, metrics | on_hardware

    def evaluate(self, params: PyTree, test: Split, scores: np.ndarray) -> Metrics:
        measured = super().evaluate(params, test, scores)
        if self.hardware is not None:
            return measured | {"test_captures": test.size * self.config.layers}
        return measured | self.light_budget(params, test.inputs, self.config.photons)

    def layer_frames(self, device: Device, params: PyTree, images: np.ndarray) -> list[Capture]:
        return traced(self.task, params["network"], device, images, statistics=params.get("statistics"))

    def figures(self, params: PyTree, data: Dataset) -> dict[str, Figure]:
        network = params["network"]
        predicted, captured = self.example or (self.layer_frames(self.nominal, params, data.test.inputs[:1]), None)
        drawn = {
            "array": pictures.neuron_array(self.neuron_um, network["controls"][0], self.config.bench),
            "controls": pictures.controls(network, self.neuron_um, bool(self.config.panels)),
            "layer_outputs": pictures.layer_outputs(predicted, captured),
        }
        if self.class_names:
            drawn["readout_layout"] = pictures.readout_layout(network["layout"], self.class_names)
        if self.hardware is not None:
            drawn["accuracy_against_captures"] = pictures.against_captures({self.config.method: self.histories})
        return drawn

    def result_figures(self, test: Split, scores: np.ndarray) -> dict[str, Figure]:
        if self.class_names:
            return super().result_figures(test, scores)
        return {"depth_maps": pictures.depth_maps(test, scores, Path(self.config.data).name)}

    def design(self, params: PyTree) -> dict[str, np.ndarray]:
        network = params["network"]
        design = {name: network[name] for name in ("controls", "input_gain", "output_gain")}
        design |= {
            "neuron_um": self.neuron_um,
            **{name: np.asarray(value) for name, value in vars(self.config.bench).items()},
        }
        if self.class_names:
            design["class_of_pixel"] = network["layout"].argmax(axis=-1)
        else:
            design["amplification"] = np.exp(network["log_amplification"])
        for i in range(self.config.layers - 1):
            norm = network[f"relays_{i}"]["norm"] | params["statistics"][f"relays_{i}"]["norm"]
            design |= {f"relay_{i}_{name}": value for name, value in norm.items()}
        return design

    def table(self, params: PyTree) -> dict[str, Any]:
        controls = params["network"]["controls"].reshape(self.config.layers, len(self.neuron_um), self.colours)
        layer, neuron, colour = np.indices(controls.shape).reshape(3, -1)
        x_um, y_um, z_um = self.neuron_um[neuron].T
        return {"layer": layer, "x_um": x_um, "y_um": y_um, "z_um": z_um, "colour": colour, "control": controls.ravel()}

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        controls = np.rint(params["network"]["controls"] * (levels - 1)) / (levels - 1)
        return params | {"network": params["network"] | {"controls": controls}}

    def writers(self) -> dict[str, Writer]:
        bits = self.config.drive_bits
        return {".png": Writer(png_bytes, 2**bits if 0 < bits < 8 else 256)} if self.config.panels else {}


def _relabelled(split: Split, config: LightFieldConfig, spec: DataSpec) -> Split:
    if config.task != "recognise":
        return split
    name = config.target_class or spec.class_names[0]
    if name not in spec.class_names:
        raise unknown("target_class", name, spec.class_names)
    return Split(split.inputs, np.int32(split.targets == spec.class_names.index(name)))


def training_bytes(config: LightFieldConfig, colours: int) -> float:
    """Peak memory: some arrays of one value to a ray, for each layer and colour, and a loose array's crossings."""
    rays = float(config.image_side) ** 4
    crossings = 0 if config.panels else (config.neurons or 3 * config.image_side**2) * config.image_side**2
    return rays * (50 + 24 * colours * config.layers / processes() + 200 * bool(config.hardware)) + 50 * crossings
