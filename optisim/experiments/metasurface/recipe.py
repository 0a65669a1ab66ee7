"""Training and testing a metasurface classifier, in the simulator or on a phase modulator."""

import math
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from optisim import devices
from optisim.data import Dataset, DataSpec, Split
from optisim.errors import OptisimError
from optisim.experiments.bench import OneLayerRecipe
from optisim.experiments.light_budget import PHOTONS
from optisim.experiments.metasurface.config import MetasurfaceConfig
from optisim.experiments.metasurface.layout import DIRECTIONS, Layout
from optisim.experiments.recipe import Errors, Imperfection, Inventory, Metrics, count_values
from optisim.export import Writer
from optisim.export.masks import gds_bytes, stl_bytes
from optisim.hardware.modulator_rig import ModulatorRig
from optisim.hardware.protocol import Shapes
from optisim.layers.device import Device
from optisim.layers.metasurface import Metasurface, detector_axes
from optisim.learning.loop import Problem, Step
from optisim.learning.objectives import cross_entropy, random_shift
from optisim.learning.surrogates.modulator import ModulatorSurrogate
from optisim.physics import diffraction
from optisim.physics.detection import class_scores
from optisim.physics.grids import grid_points
from optisim.physics.numerics import is_on, salted
from optisim.report.metasurface import detector_plane, phase_map
from optisim.runs.checkpoint import Checkpoints

PLANE_PIXELS = 224
THROUGHPUT_IMAGES = 1000


class MetasurfaceRecipe(OneLayerRecipe[MetasurfaceConfig]):
    config_type = MetasurfaceConfig

    def __init__(self, config: MetasurfaceConfig, spec: DataSpec) -> None:
        super().__init__(config, spec)
        self.layout, self.logit_scale = Layout(config, spec), config.logit_scale
        self.training_bytes = self.layout.training_bytes
        self.layer = Metasurface(config.surfaces, config.layers, config.train_apertures, config.train_detectors)
        detectors = len(spec.class_names) * config.rails
        self.shapes = Shapes(spec.image_shape[:2], (config.surfaces, config.apertures), (detectors,))
        # Every batch builds the transfer matrix again, so the batches are large.
        self.images_at_once = 1000 if config.coherence_length_um else 10_000

    @cached_property
    def tables(self) -> PyTree:
        with devices.on_host():
            plans = self.layout.plans()
        return devices.placed(plans, detector_axes(plans, self.config.surfaces, devices.count()))

    def imperfections(self) -> dict[str, Imperfection]:
        wavelength_um, speckle_um = self.config.wavelength_um, self.layout.speckle_um
        return {
            "wavelength_error": Imperfection((0.001, 0.002, 0.005, 0.01, 0.02), random=False, replan=True),
            "thickness_error_rad": Imperfection((0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0)),
            "phase_levels": Imperfection((64, 32, 16, 12, 8, 4, 2), random=False),
            "misalignment_um": Imperfection([wavelength_um * s for s in (0.02, 0.05, 0.1, 0.2, 0.5)], replan=True),
            "detector_size_um": Imperfection(
                [round(speckle_um * s, 3) for s in (0.2, 0.45, 0.9, 1.4)], random=False, replan=True
            ),
            "photons": PHOTONS,
        }

    def _as_made(self, key: PRNGKeyArray, errors: Errors, ratio: Any, phase: Array) -> Array:
        config, trained = self.config, phase
        if is_on(errors["phase_levels"]):
            phase = diffraction.in_levels(phase, errors["phase_levels"])
        rounding = trained - phase
        if config.bandwidth or config.wavelength_error:
            index_change = config.dispersion_per_um * config.wavelength_um * (ratio - 1) / (config.index - 1)
            phase = diffraction.phase_at(phase, ratio, index_change)
        if is_on(errors["thickness_error_rad"]):
            phase += errors["thickness_error_rad"] * jax.random.normal(key, phase.shape)
        phases_count = config.phase_levels and config.coherence != "fully-incoherent"
        return phase + diffraction.turned_slope(trained, rounding) if phases_count else phase

    def light(
        self, params: PyTree, plans: PyTree, images: Array, key: PRNGKeyArray, errors: Errors
    ) -> Float[Array, "batch detectors"]:
        """The mean intensity on each detector, over its area and the spectrum."""
        config, layout, (making, placing) = self.config, self.layout, jax.random.split(key)
        if config.misalignment_um:
            direction = jax.random.randint(placing, (), 0, DIRECTIONS)
            plans = jax.tree.map(lambda table: table[direction], plans)

        def at(plan: PyTree, ratio: Any) -> Array:
            as_made = partial(self._as_made, making, errors, ratio)
            field: Any = self.layer.apply({"params": params}, plan, as_made, layout.samples**2, method="field")
            field = field[..., : len(layout.detector_um) * layout.samples**2]  # without what fills the last device
            if config.coherence_length_um:
                light = diffraction.partly_coherent_light(
                    field, images[..., 0], config.coherence_length_um / layout.source_pitch_um
                )
            else:
                light = diffraction.light_from(field, images.reshape(len(images), -1), config.coherence)
            # Each aperture's A/(iλ) favours the short wavelengths.
            return light.reshape(len(images), -1, layout.samples**2).mean(axis=2) / ratio**2

        ratios = layout.wavelength_ratios
        if len(ratios) == 1:
            return at(plans, float(ratios[0]))
        return jax.lax.map(lambda each: at(*each), (plans, jnp.asarray(ratios))).mean(axis=0)

    def _read(self, light: Array, key: PRNGKeyArray, errors: Errors) -> Array:
        return class_scores(self.config.measured(key, light, errors["photons"]), self.layout.plus, self.layout.minus)

    def perturbed(self, params: PyTree, tables: PyTree, images: Array, key: PRNGKeyArray, errors: Errors) -> Array:
        return self._read(self.light(params, tables, images, key, errors), salted(key, images), errors)

    def simulated_loss(self, params: PyTree, tables: PyTree, batch: Split, step: Step) -> tuple[Array, Array]:
        (plans, logit_scale), key = tables, jax.random.fold_in(step.key, 1)
        light = self.light(params, plans, random_shift(step, batch.inputs, self.config.shift_pixels), key, self.errors)
        loss, accuracy = cross_entropy(
            logit_scale * self._read(light, key, self.errors), batch.targets, self.class_weights
        )
        if self.config.brightness_weight:
            loss -= self.config.brightness_weight * jnp.log(light.mean() + 1e-37)
        return loss, accuracy

    def project(self, params: PyTree) -> PyTree:
        if not self.config.train_apertures:
            return params
        room_um = 0.45 * (1 - self.config.aperture_width) * self.config.pitch_um  # neighbours never touch
        return params | {"aperture_move_um": jnp.clip(params["aperture_move_um"], -room_um, room_um)}

    def initial_params(self) -> PyTree:
        def initial(key: PRNGKeyArray, plans: PyTree) -> PyTree:
            first = (0,) * (bool(self.config.misalignment_um) + (self.layout.colours > 1))
            plan = jax.tree.map(lambda table: table[first], plans)
            return self.layer.init(key, plan, points_per_detector=self.layout.samples**2, method="field")["params"]

        return self.program("initial", initial)(jax.random.key(self.config.seed), self.tables)

    def untrained(self, data: Dataset) -> PyTree:
        return self.initial_params()

    def first_problem(self, data: Dataset) -> Problem:
        validate, tables = partial(self.validate, split=data.validation), (self.tables, jnp.asarray(self.logit_scale))
        return Problem(
            self.simulated_loss, self.initial_params(), data.train, self.config, validate, tables, project=self.project
        )

    @classmethod
    def traced_settings(cls, config: MetasurfaceConfig) -> tuple[str, ...]:
        # The distance to a detector of some size decides how finely it is sampled.
        distance = () if config.detector_size_um else ("detector_distance_um",)
        return *super().traced_settings(config), "logit_scale", "source_distance_um", "detector_spread", *distance

    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        config = self.config
        counts = {
            "apertures": config.apertures * config.surfaces * config.layers,
            "detectors": self.shapes.output_shape[0],
        }
        if self.hardware is not None:
            params, metrics = self.learn_on_hardware(data, checkpoints)
            return params, counts | metrics
        return self.first_problem(data).solve(checkpoints), counts

    def throughput(self, params: PyTree, images: np.ndarray) -> float:
        """The source's light is split evenly between the surfaces. A point detector counts as one pitch square."""
        config, images = self.config, images[:THROUGHPUT_IMAGES]
        shine = self.program("light", partial(self.light, errors=self.errors))
        light = shine(params, self.tables, images, jax.random.key(0))
        gain = diffraction.absolute_gain(
            config.wavelength_um, config.aperture_area_um2, (config.detector_size_um or config.pitch_um) ** 2
        )
        return float(gain * np.sum(light, dtype=float) / config.surfaces / max(images.sum(dtype=float), 1e-30))

    def light_needed(self, throughput: float, photons: float) -> Metrics:
        return self.config.budget_metrics(throughput, self.config.wavelength_um, photons)

    def inventory(self, params: PyTree) -> Inventory:
        return Inventory(
            count_values(params), 0, {"aperture": params["phase_rad"].size, "detector": self.shapes.output_shape[0]}
        )

    def evaluate(self, params: PyTree, test: Split, scores: np.ndarray) -> Metrics:
        budget = self.light_budget(params, test.inputs, self.config.photons) if self.hardware is None else {}
        return super().evaluate(params, test, scores) | budget

    def start_on_hardware(self, data: Dataset, checkpoints: Checkpoints) -> PyTree:
        return self.initial_params()

    def scores_through(self, device: Device, params: PyTree, images: Any) -> Any:
        readings = device(images[..., 0], jnp.mod(params["phase_rad"] / (2 * np.pi), 1))
        return class_scores(jnp.maximum(readings, 0), self.layout.plus, self.layout.minus)

    def simulated_rig(self) -> ModulatorRig:
        points = self.layout.source_um, self.layout.aperture_um, self.layout.detector_um
        return ModulatorRig(self.shapes, *points, self.config.wavelength_um, self.config.rig_seed, self.config.severity)

    def surrogate(self) -> ModulatorSurrogate:
        points = self.layout.source_um, self.layout.aperture_um, self.layout.detector_um
        return ModulatorSurrogate(self.config.surfaces, *points, self.config.wavelength_um)

    def figures(self, params: PyTree, data: Dataset) -> dict[str, Figure]:
        config, layout, design, image = self.config, self.layout, self.design(params), data.test.inputs[0]
        # The plane's pixels are a whole number of apertures apart, which keeps the sum a convolution.
        width_um = max(layout.width_um, 2.2 * config.detector_spread * layout.width_um)
        pixel_um = min(config.pitch_um * math.ceil(width_um / config.pitch_um / PLANE_PIXELS), layout.width_um)
        side = min(32 if config.train_apertures else PLANE_PIXELS, max(2, round(width_um / pixel_um)))
        pixel_um = width_um / side if config.train_apertures else pixel_um
        lit = image.ravel() >= min(image.max(), np.finfo(np.float32).tiny)
        plane = diffraction.plan_plane(
            layout.source_um[lit],
            design["aperture_um"],
            grid_points((side, side), pixel_um, config.detector_distance_um),
            config.wavelength_um,
            coherence=config.coherence,
            layer_spacing_um=config.layer_spacing_um * (config.layers > 1),
        )
        behind = np.asarray(jax.jit(diffraction.plane_intensity)(plane, design["phase_rad"][0], image.ravel()[lit]))
        scores = self.simulated_scores(params, image[None])[0]
        names, detector_um = self.class_names, design["detector_um"]
        return {
            "phase_map": phase_map(
                design["phase_rad"].reshape(-1, config.apertures), layout.aperture_um, config.pitch_um
            ),
            "detector_plane": detector_plane(
                image,
                names[data.test.targets[0]],
                behind.reshape(side, side),
                side * pixel_um,
                detector_um,
                scores,
                names,
            ),
        }

    def in_levels(self, params: PyTree, levels: int) -> PyTree:
        if self.config.phase_levels not in (0, levels):
            raise OptisimError(f"this run was trained for {self.config.phase_levels} levels, not {levels}")
        return params | {"phase_rad": np.asarray(diffraction.in_levels(jnp.asarray(params["phase_rad"]), levels))}

    def design(self, params: PyTree) -> dict[str, np.ndarray]:
        config, layout = self.config, self.layout
        phase = (self.in_levels(params, config.phase_levels) if config.phase_levels else params)["phase_rad"]
        phase = np.mod(np.asarray(phase, np.float64), 2 * np.pi)

        def placed(name: str, planned_um: np.ndarray) -> np.ndarray:
            return planned_um + np.pad(params[name], ((0, 0), (0, 1))) if name in params else planned_um

        return {
            **{name: np.asarray(getattr(config, name)) for name in ("wavelength_um", "coherence", "pitch_um", "index")},
            **({"layer_spacing_um": np.asarray(config.layer_spacing_um)} if config.layers > 1 else {}),
            "aperture_width_um": np.asarray(config.aperture_width * config.pitch_um),
            "source_um": layout.source_um,
            "aperture_um": placed("aperture_move_um", layout.aperture_um),
            "detector_um": placed("detector_move_um", layout.detector_um),
            "phase_rad": phase,
            "thickness_um": phase * float(diffraction.thickness_um(1.0, config.wavelength_um, config.index)),
            "plus": layout.plus,
            "minus": layout.minus,
        }

    def table(self, params: PyTree) -> dict[str, Any]:
        design = self.design(params)
        surface, layer, aperture = np.indices(
            (self.config.surfaces, self.config.layers, self.config.apertures)
        ).reshape(3, -1)
        x_um, y_um, _ = design["aperture_um"][aperture].T
        made = {name: design[name].ravel() for name in ("phase_rad", "thickness_um")}
        return {"surface": surface, "layer": layer, "x_um": x_um, "y_um": y_um, **made}

    def writers(self) -> dict[str, Writer]:
        levels = self.config.phase_levels
        return {".gds": Writer(gds_bytes, levels or 8), ".stl": Writer(stl_bytes, levels)}
