"""The layout of a run folder, and claiming one without harming what is there."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tomli_w
from flax.traverse_util import flatten_dict, unflatten_dict

from optisim.data import DataSpec
from optisim.data.formats import read_arrays
from optisim.errors import OptisimError, reading
from optisim.runs.files import read_json, write_arrays, write_json, write_text
from optisim.settings import read_toml

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    """`run.json` marks a folder as a run, and `metrics.json`, which is written last, as a finished one."""

    path: Path

    @property
    def exists(self) -> bool:
        manifest = self.path / "run.json"
        return manifest.is_file() and {"format_version", "data_sha256"} <= read_json(manifest).keys()

    @property
    def finished(self) -> bool:
        return (self.path / "metrics.json").is_file()

    @property
    def vacant(self) -> bool:
        return not self.path.exists() or (self.path.is_dir() and all(p.name[0] == "." for p in self.path.iterdir()))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system releases the lock when a process dies."""
        try:
            with filelock.FileLock(self.path / ".lock", blocking=False):
                yield
        except filelock.Timeout as error:
            raise OptisimError(f"another process is training {self.path}") from error

    def create(self, config: Mapping[str, Any], spec: DataSpec, fingerprint: str) -> None:
        """Start a run. A new folder appears with both of its first files or not at all."""
        if self.path.exists():
            self.describe(config, spec, fingerprint)
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".new-run-", dir=self.path.parent) as scratch:
            draft = RunFolder(Path(scratch) / "run")
            draft.describe(config, spec, fingerprint)
            draft.path.rename(self.path)

    def describe(self, config: Mapping[str, Any], spec: DataSpec, fingerprint: str) -> None:
        manifest = {"format_version": FORMAT_VERSION, **vars(spec), "data_sha256": fingerprint, "figures": []}
        write_json(self.path / "run.json", manifest)
        write_text(self.path / "config.toml", tomli_w.dumps(config))

    def clear(self) -> None:
        """Delete what optisim wrote here, and nothing else."""
        figures = [Path(name).name for name in read_json(self.path / "run.json").get("figures", [])]
        for name in ("metrics.json", "params.npz", "history.json", "tolerance.csv", "tolerance.png", *figures):
            (self.path / name).unlink(missing_ok=True)
        for folder in (self.path / "checkpoint", self.path / "captures"):
            if folder.exists():
                shutil.rmtree(folder)
        (self.path / "config.toml").unlink(missing_ok=True)

    @property
    def holds_work(self) -> bool:
        return any((self.path / name).exists() for name in ("config.toml", "params.npz", "checkpoint", "captures"))

    @property
    def started(self) -> bool:
        return self.exists and (self.path / "config.toml").is_file()

    def manifest(self) -> dict[str, Any]:
        if not self.exists:
            raise OptisimError(f"{self.path} is not a run folder: it has no run.json of optisim's")
        manifest = read_json(self.path / "run.json")
        if manifest.get("format_version") != FORMAT_VERSION:
            raise OptisimError(
                f"{self.path} has run format {manifest.get('format_version')}, and this optisim reads "
                f"{FORMAT_VERSION}: upgrade optisim"
            )
        return manifest

    def spec(self) -> DataSpec:
        manifest = self.manifest()
        with reading(self.path / "run.json"):
            return DataSpec(tuple(manifest["image_shape"]), tuple(manifest["class_names"]), manifest["full_scale"])

    def config(self) -> dict[str, Any]:
        return read_toml(self.path / "config.toml")

    def note_figures(self, names: list[str]) -> None:
        write_json(self.path / "run.json", self.manifest() | {"figures": names})

    def write_params(self, params: Any) -> None:
        arrays = flatten_dict(params, sep="/")
        write_json(self.path / "run.json", self.manifest() | {"parameter_shapes": _shapes(arrays)})
        write_arrays(self.path / "params.npz", arrays)

    def params(self) -> Any:
        path = self.path / "params.npz"
        arrays = read_arrays(path)
        if _shapes(arrays) != self.manifest().get("parameter_shapes"):
            raise OptisimError(f"{path} does not hold this run's parameters: the names or shapes differ")
        if not all(array.dtype.kind in "biuf" and np.isfinite(array).all() for array in arrays.values()):
            raise OptisimError(f"{path} holds parameters that are not finite numbers")
        return unflatten_dict(arrays, sep="/")


def _shapes(arrays: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(np.shape(array)) for name, array in arrays.items()}
