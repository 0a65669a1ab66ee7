"""A classifier made of metasurfaces and point detectors."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree
from matplotlib.figure import Figure

from optisim.data import Dataset, DataSpec, Split
from optisim.errors import OptisimError, require_memory
from optisim.experiments.recipe import Config, Metrics, Recipe
from optisim.layers.metasurface import Metasurface
from optisim.learning.loop import Step, fit
from optisim.learning.objectives import cross_entropy, in_batches, random_shift
from optisim.physics import diffraction
from optisim.physics.detection import class_scores
from optisim.physics.grids import filled_square, grid_points, square_side
from optisim.physics.propagation import TABLE_ENTRIES
from optisim.report.metasurface import detector_plane, phase_map
from optisim.runs.checkpoint import Checkpoints
from optisim.settings import setting

PLANE_PIXELS = 224


@dataclass(frozen=True, kw_only=True)
class MetasurfaceConfig(Config):
    """Subwavelength apertures of trained thickness, between an image and its detectors."""

    system = "metasurface"

    apertures: int = setting(12544, "apertures on each surface; fastest as (m × the image's side)²", at_least=1)
    pitch_um: float = setting(10.0, "distance between apertures", above=0)
    wavelength_um: float = setting(10.0, "wavelength of the light", above=0)
    source_distance_um: float = setting(100.0, "from the image to the surface (H_in)", above=0)
    detector_distance_um: float = setting(1300.0, "from the surface to the detectors (H_out)", above=0)
    detector_spread: float = setting(0.25, "radius of the detector pattern, in surface widths", above=0)
    detection: Literal["direct", "differential"] = setting("direct", "one detector to a class, or pairs")
    pairs: int = setting(1, "differential pairs for each class (K)", at_least=1)
    surfaces: int = setting(1, "surfaces that share the 2K detectors of a class evenly", at_least=1)
    coherence: diffraction.Coherence = setting("incoherent", "how the sources' and apertures' light adds")
    logit_scale: float = setting(40.0, "multiplies the scores in the loss (f)", above=0)
    shift_pixels: float = setting(0.0, "augment by moving training images up to this far", at_least=0)

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {
            "apertures": 3136,
            "detection": "differential",
            "logit_scale": 20.0,
            "detector_distance_um": 600.0,
            "epochs": 12,
            "batch_size": 100,
            "learning_rate": 0.2,
        },
        "paper": {"epochs": 30, "learning_rate": 0.2, "logit_scale": 50.0},
        "paper-differential": {
            "detection": "differential",
            "surfaces": 2,
            "logit_scale": 20.0,
            "epochs": 40,
            "learning_rate": 0.3,
        },
        "best": {
            "detection": "differential",
            "pairs": 8,
            "surfaces": 16,
            "logit_scale": 40.0,
            "detector_distance_um": 600.0,
            "epochs": 36,
            "batch_size": 750,
            "learning_rate": 0.8,
            "shift_pixels": 1.0,
        },
    }

    def check(self) -> None:
        if self.detection == "direct" and (self.pairs, self.surfaces) != (1, 1):
            raise OptisimError("pairs and surfaces have no effect unless detection is differential: set both to 1")
        if self.rails % self.surfaces:
            raise OptisimError(f"{self.surfaces} surfaces cannot share the {self.rails} detectors of a class evenly")

    @property
    def rails(self) -> int:
        """Detectors for each class, over all surfaces."""
        return 1 if self.detection == "direct" else 2 * self.pairs


class MetasurfaceRecipe(Recipe[MetasurfaceConfig]):
    config_type = MetasurfaceConfig

    def __init__(self, config: MetasurfaceConfig, spec: DataSpec) -> None:
        super().__init__(config, spec)
        classes, (height, width, _) = len(spec.class_names), spec.image_shape
        require_memory(
            training_bytes(config, height, width, classes),
            f"a design of {config.apertures:,} apertures and {classes * config.rails:,} detectors",
            "use fewer apertures, pairs or pixels",
        )
        self.width_um = square_side(config.apertures) * config.pitch_um
        self.source_um = grid_points((height, width), self.width_um / max(height, width), -config.source_distance_um)
        self.aperture_um = filled_square(config.apertures, config.pitch_um)
        self.detector_um = detector_pattern(
            classes * config.rails // config.surfaces,
            config.detector_spread * self.width_um,
            config.detector_distance_um,
        )
        by_class = np.arange(classes * config.rails).reshape(config.rails, classes).T
        self.plus, self.minus = by_class[:, 0::2], by_class[:, 1::2]
        self.layer = Metasurface(config.surfaces)
        self._jitted_scores = jax.jit(self._scores)

    @cached_property
    def geometry(self) -> diffraction.Geometry:
        points = self.source_um, self.aperture_um, self.detector_um
        return diffraction.plan_geometry(*points, self.config.wavelength_um, coherence=self.config.coherence)

    def _scores(self, params: PyTree, geometry: diffraction.Geometry, images: Array) -> Float[Array, "batch classes"]:
        intensity: Any = self.layer.apply({"params": params}, geometry, images.reshape(len(images), -1))
        return class_scores(intensity.reshape(len(images), -1), self.plus, self.minus)

    def scores(self, params: PyTree, images: np.ndarray) -> np.ndarray:
        # Every batch builds the transfer matrix again, so the batches are large.
        return in_batches(partial(self._jitted_scores, params, self.geometry), images, 10_000)

    def loss(self, params: PyTree, geometry: diffraction.Geometry, batch: Split, step: Step) -> tuple[Array, Array]:
        images = random_shift(step, batch.inputs, self.config.shift_pixels)
        return cross_entropy(self.config.logit_scale * self._scores(params, geometry, images), batch.targets)

    def initial_params(self) -> PyTree:
        dark = np.zeros((1, len(self.source_um)), np.float32)
        return jax.jit(self.layer.init)(jax.random.key(self.config.seed), self.geometry, dark)["params"]

    def train(self, data: Dataset, checkpoints: Checkpoints) -> tuple[PyTree, Metrics]:
        params = fit(
            self.loss,
            self.initial_params(),
            data.train,
            self.config,
            tables=self.geometry,
            validate=partial(self.validate, split=data.validation),
            checkpoints=checkpoints,
        )
        return params, {
            "apertures": self.config.apertures * self.config.surfaces,
            "detectors": self.plus.size + self.minus.size,
        }

    def figures(self, params: PyTree, data: Dataset) -> dict[str, Figure]:
        config, phase, image = self.config, np.asarray(params["phase_rad"]), data.test.inputs[0]
        # The plane's pixels are a whole number of apertures apart, which keeps the sum a convolution.
        width_um = max(self.width_um, 2.2 * config.detector_spread * self.width_um)
        pixel_um = config.pitch_um * math.ceil(width_um / config.pitch_um / PLANE_PIXELS)
        pixel_um = min(pixel_um, self.width_um)
        side = min(PLANE_PIXELS, max(2, round(width_um / pixel_um)))
        lit = image.ravel() >= min(image.max(), np.finfo(np.float32).tiny)
        plane = diffraction.plan_plane(
            self.source_um[lit],
            self.aperture_um,
            grid_points((side, side), pixel_um, config.detector_distance_um),
            config.wavelength_um,
            coherence=config.coherence,
        )
        intensity = np.asarray(jax.jit(diffraction.plane_intensity)(plane, phase[0], image.ravel()[lit]))
        names, scores = self.spec.class_names, self.scores(params, image[None])[0]
        return {
            "phase_map": phase_map(phase, self.aperture_um, config.pitch_um),
            "detector_plane": detector_plane(
                image,
                names[data.test.targets[0]],
                intensity.reshape(side, side),
                side * pixel_um,
                self.detector_um,
                scores,
                names,
            ),
        }

    def design(self, params: PyTree) -> dict[str, np.ndarray]:
        return {
            "wavelength_um": np.asarray(self.config.wavelength_um),
            "coherence": np.asarray(self.config.coherence),
            "source_um": self.source_um,
            "aperture_um": self.aperture_um,
            "detector_um": self.detector_um,
            "phase_rad": np.mod(np.asarray(params["phase_rad"], np.float64), 2 * np.pi),
            "plus": self.plus,
            "minus": self.minus,
        }


def detector_pattern(count: int, radius_um: float, z_um: float) -> np.ndarray:
    """The paper's one on the axis and the rest on a circle; past ten, a sunflower that fills the circle."""
    index = np.arange(count)
    if count <= 10:
        radius, angle = radius_um * (index > 0), 2 * np.pi * (index - 1) / max(1, count - 1)
    else:
        radius, angle = radius_um * np.sqrt(index / (count - 1)), index * np.pi * (3 - np.sqrt(5))
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), np.full(count, z_um)], axis=1)


def training_bytes(config: MetasurfaceConfig, height: int, width: int, classes: int) -> float:
    """Peak memory: a few fields for each detector over the apertures and sources, and the stored table."""
    fields, sources, side = classes * config.rails, height * width, square_side(config.apertures)
    periods = math.gcd(side, max(height, width))
    table = min(TABLE_ENTRIES, config.apertures * sources * min(1, 4 / periods**2))
    return 100.0 * fields * (config.apertures + sources) + 500.0 * config.apertures + 24.0 * table
