"""A trained device, and what can be done with it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree
from PIL import Image

from optisim.data import Split
from optisim.data.dataset import Provenance, checked_images
from optisim.data.images import fit_images, full_scale, read_image
from optisim.errors import OptisimError, reading, unknown
from optisim.experiments import recipe_for
from optisim.experiments.recipe import Config, Metrics, Recipe
from optisim.hardware import Hardware
from optisim.runs.files import check_target, read_json, write_arrays, write_bytes, write_csv
from optisim.runs.folder import RunFolder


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

    def test_split(self, data: str | Path | None = None) -> Split:
        fingerprint = RunFolder(self.path).manifest()["data_sha256"]
        return self.recipe.load_test_split(data or self.config.data, Provenance(self.config.data, fingerprint))

    def evaluate(self, data: str | Path | None = None) -> Metrics:
        """`metrics`, with the test figures measured again, on the run's own data or on `data`."""
        test = self.test_split(data)
        measured = self.recipe.evaluate(self.params, test, self.recipe.scores(self.params, test.inputs))
        stale = dict.fromkeys(self.metrics.keys() & self.recipe.measured_once) if data else {}
        kept = {name: value for name, value in measured.items() if name in self.metrics or name.startswith("test_")}
        return self.metrics | stale | {"test_size": test.size} | kept

    def scores(self, images: Iterable[str | Path] | np.ndarray) -> np.ndarray:
        """The device's output for image files or a stack of images, resized and made grey as it needs."""
        shape = self.recipe.spec.image_shape
        if isinstance(images, str | Path):
            images = [images]
        items = images if isinstance(images, np.ndarray | jax.Array) else list(images)
        if len(items) and isinstance(items[0], str | Path):
            inputs = np.concatenate([fit_images(read_image(path)[None], shape) for path in items])
        else:
            stack = np.asarray(items)
            alone = stack.ndim == 2 or (
                stack.ndim == 3 and stack.shape[2] in (1, 3, 4) and stack.shape[1:] != shape[:2]
            )
            stack = checked_images(stack[None] if alone else stack, "the input")
            inputs = fit_images(stack, shape, full_scale(stack.max(), self.recipe.spec.full_scale))
        return self.recipe.scores(self.params, inputs)

    def predict(self, images: Iterable[str | Path] | np.ndarray) -> list[str]:
        """The class of each image file, or of each image in a stack."""
        if not self.recipe.class_names:
            raise OptisimError("this run estimates depth and has no classes: its maps come from Run.scores in Python")
        return [self.recipe.class_names[i] for i in self.scores(images).argmax(axis=1)]

    def export(self, to: str | Path, *, levels: int = 0, overwrite: bool = False) -> PyTree:
        """Write the trained hardware in the format of the suffix, and return the parameters as written.

        `levels` rounds the thicknesses, drives or weights to so many steps. Some formats always have levels.
        """
        to, recipe = Path(to), self.recipe
        if to.resolve() == (self.path / "params.npz").resolve():
            raise OptisimError(f"{to} is the run's own parameter file: choose another name")
        if levels < 0 or levels == 1:
            raise OptisimError(f"levels must be 2 or more, not {levels}")
        suffix = check_target(to, [".npz", ".csv", *recipe.writers()], overwrite)
        writer = recipe.writers().get(suffix)
        levels = levels or (writer.default_levels if writer else 0)
        params = recipe.in_levels(self.params, levels) if levels else self.params
        if writer:
            write_bytes(to, writer.encode(recipe.design(params), levels))
        elif suffix == ".csv":
            write_csv(to, recipe.table(params))
        else:
            about = {"class_names": np.array(recipe.class_names, str), "image_shape": np.array(recipe.spec.image_shape)}
            write_arrays(to, recipe.design(params) | about)
        return params

    def accuracy_of(self, params: PyTree, data: str | Path | None = None) -> float:
        """The test accuracy that other parameters, such as those that `export` returns, give on this device."""
        return replace(self, params=params).evaluate(data)["test_accuracy"]


def stored_config(folder: RunFolder) -> Config:
    settings = folder.config()
    return recipe_for(str(settings.pop("system", None))).config_type.from_dict(settings)


def load_run(path: str | Path, *, hardware: Hardware | str | None = None) -> Run:
    """Open a finished run. Nothing in the folder is executed or imported, so a user's `hardware` is given again."""
    folder = RunFolder(Path(path))
    spec = folder.spec()
    if not folder.finished:
        raise OptisimError(f"{path} has not finished training: continue it with optisim train --resume")
    config, params = stored_config(folder), folder.params()
    recipe = recipe_for(config.system)(config, spec)
    recipe.prepare(params)
    recipe.connect(hardware)
    return Run(folder.path, recipe, params, read_json(folder.path / "metrics.json"))
