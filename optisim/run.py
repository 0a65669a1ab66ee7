"""A trained device, and what can be done with it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.errors import FlaxError
from jaxtyping import PyTree
from PIL import Image

from optisim.console import say
from optisim.data import Split
from optisim.data.dataset import Provenance
from optisim.data.sources import load_inputs
from optisim.errors import OptisimError, reading, unknown
from optisim.experiments import recipe_for
from optisim.experiments.recipe import Config, Metrics, Recipe
from optisim.hardware import Hardware
from optisim.runs.files import arrays_bytes, check_target, csv_bytes, read_json, write_bytes
from optisim.runs.folder import CORE, RunFolder

MAX_LEVELS = 2**24
Images = Iterable[str | Path] | np.ndarray


@dataclass(frozen=True)
class Run:
    path: Path
    recipe: Recipe
    params: PyTree
    metrics: Metrics

    @property
    def config(self) -> Config:
        return self.recipe.config

    @property
    def pictures(self) -> list[str]:
        """The names of the pictures that training drew. Links are left out, since they could lead anywhere."""
        paths = (self.path / Path(str(name)).name for name in RunFolder(self.path).manifest().get("figures", []))
        return [path.stem for path in paths if path.suffix == ".png" and path.is_file() and not path.is_symlink()]

    def picture(self, name: str) -> Image.Image:
        """One of `pictures`, which a notebook shows."""
        if name not in self.pictures:
            raise unknown("picture", name, self.pictures)
        path = self.path / f"{name}.png"
        with reading(path), Image.open(path, formats=["PNG"]) as image:
            return image.copy()

    def test_split(self, data: str | Path | None = None, *, invert: bool | None = None) -> Split:
        """The test images of the run's own data or of `data`, less any that training saw."""
        folder = RunFolder(self.path)
        trained_on = Provenance(self.config.data, folder.manifest()["data_sha256"], folder.seen())
        return self.recipe.load_test_split(data or self.config.data, trained_on, invert)

    def is_own(self, test: Split, data: str | Path | None) -> bool:
        """Whether `test`, which came from `data`, holds just the images that `metrics` reports on."""
        own = RunFolder(self.path).manifest().get("test_sha256")
        return test.fingerprint() == own if own else not data

    def evaluate(self, data: str | Path | None = None, *, invert: bool | None = None, **imperfections: Any) -> Metrics:
        """`metrics`, with the test figures measured again, on the run's own data or on `data`.

        `imperfections` are settings such as `phase_levels=8`, which apply to this test alone.
        """
        recipe = self.recipe.with_imperfections(self.params, **imperfections)
        test = self.test_split(data, invert=invert)
        own = self.is_own(test, data)
        if not own and not data and not invert:
            say(f"the test images in {self.config.data} are no longer those that {self.path} was tested on")
        measured = recipe.evaluate(self.params, test, recipe.scores(self.params, test.inputs))
        if own and not imperfections:
            return self.metrics | {name: measured[name] for name in measured.keys() & self.metrics.keys()}
        stale = [name for name in self.metrics if name in recipe.measured_once or name.startswith("test_")]
        return self.metrics | dict.fromkeys(stale) | {"test_size": test.size} | measured

    def scores(self, images: Images, *, invert: bool | None = None) -> np.ndarray:
        """The device's output for image files or a stack of images, resized and made grey as it needs.

        A file of several pages gives a row for each. `invert` takes the images' negatives. Without a choice, images
        that look like negatives of the training images are refused.
        """
        return self.recipe.scores(self.params, np.concatenate(load_inputs(images, self.recipe.spec, invert)))

    def predict(self, images: Images, *, invert: bool | None = None) -> list[str]:
        """The class of each image that `scores` has a row for."""
        return [name for names in self.predict_each(images, invert=invert) for name in names]

    def predict_each(self, images: Images, *, invert: bool | None = None) -> list[list[str]]:
        """The same, as a list of its pages' classes for each file."""
        if not self.recipe.class_names:
            raise OptisimError("this run estimates depth and has no classes: its maps come from Run.scores in Python")
        stacks = load_inputs(images, self.recipe.spec, invert)
        best = iter(self.recipe.scores(self.params, np.concatenate(stacks)).argmax(axis=1))
        return [[self.recipe.class_names[next(best)] for _ in stack] for stack in stacks]

    def export(self, to: str | Path, *, levels: int = 0, overwrite: bool = False) -> PyTree:
        """Write the trained hardware in the format of the suffix, and return the parameters as written.

        `levels` rounds the thicknesses, drives or weights to so many steps. Some formats always have levels.
        """
        to, recipe = Path(to), self.recipe
        self.refuse_own_file(to)
        if levels and not 2 <= levels <= MAX_LEVELS:
            raise OptisimError(f"levels must be 2 or more, and at most {MAX_LEVELS:,}, not {levels}")
        suffix = check_target(to, [".npz", ".csv", *recipe.writers()], overwrite)
        writer = recipe.writers().get(suffix)
        levels = levels or (writer.default_levels if writer else 0)
        params = recipe.in_levels(self.params, levels) if levels else self.params
        if writer:
            content = writer.encode(recipe.design(params), levels)
        elif suffix == ".csv":
            content = csv_bytes(recipe.table(params))
        else:
            about = {"class_names": np.array(recipe.class_names, str), "image_shape": np.array(recipe.spec.image_shape)}
            content = arrays_bytes(recipe.design(params) | about)
        write_bytes(to, content, overwrite=overwrite)
        return params

    def refuse_own_file(self, path: Path) -> None:
        """Even with --overwrite, an output must not replace a part of the run."""
        path, home = path.resolve(), self.path.resolve()
        if path == home / "params.npz":
            raise OptisimError(f"{path} is the run's own parameter file: choose another name")
        if path.is_relative_to(home) and (path in [home / name for name in CORE] or RunFolder(home).ledger.owns(path)):
            raise OptisimError(f"{path} is a part of the run: choose another name")

    def accuracy_of(self, params: PyTree, data: str | Path | None = None) -> float:
        """The test accuracy that other parameters, such as those that `export` returns, give on this device."""
        return replace(self, params=params).evaluate(data)["test_accuracy"]


def stored_config(folder: RunFolder) -> Config:
    settings = folder.config()
    return recipe_for(str(settings.pop("system", None))).config_type.as_recorded(settings)


def load_run(path: str | Path, *, hardware: Hardware | str | None = None) -> Run:
    """Open a finished run. Nothing in the folder is executed or imported, so a user's `hardware` is given again."""
    folder = RunFolder(Path(path))
    if not folder.finished and folder.exists and folder.is_being_replaced:
        with folder.claimed():
            folder.finish_replacing()
    spec = folder.spec()
    if not folder.finished:
        raise OptisimError(f"{path} has not finished training: continue it with optisim train --resume")
    config, params = stored_config(folder), folder.params()
    recipe = recipe_for(config.system)(config, spec)
    recipe.prepare(params)
    if spec.format_1:
        _check_shapes(recipe, params, folder.path)
    recipe.connect(hardware)
    return Run(folder.path, recipe, params, read_json(folder.path / "metrics.json"))


def _check_shapes(recipe: Recipe, params: PyTree, path: Path) -> None:
    """Format 1 kept no second record of the settings, so only an edit that changes a shape can be seen."""
    images = np.zeros((2, *recipe.spec.image_shape), np.float32)
    try:
        jax.eval_shape(
            partial(recipe.perturbed, errors=recipe.errors), params, recipe.tables, images, jax.random.key(0)
        )
    except (FlaxError, KeyError, TypeError, ValueError) as error:
        raise OptisimError(f"{path / 'config.toml'} was edited: it no longer describes the run's parameters") from error
