"""The layout of a run folder, and replacing one run by another without harming what else is there."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from flax.traverse_util import flatten_dict, unflatten_dict

from optisim.data import Dataset, DataSpec, Split
from optisim.data.sources import IN_MEMORY
from optisim.errors import OptisimError, reading
from optisim.hardware.record import Record
from optisim.learning.config import Config
from optisim.output.files import arrays_bytes, read_arrays, read_json, write_arrays, write_json, write_text
from optisim.output.ledger import Ledger
from optisim.runs.claim import claimed
from optisim.settings import read_toml

FORMAT_VERSION = 4
SEEN, TEST_DATA = "training_images.npz", "test_data.npz"
# The files that every run has. `metrics.json` marks it as finished, so it is deleted first and written last.
CORE = ("metrics.json", "params.npz", "history.json", SEEN, "config.toml", "run.json")
SUBFOLDERS = ("checkpoint", "captures")
# An overwriting run trains in REPLACEMENT, which is renamed ARRIVING while its files move into the old run's place.
REPLACEMENT, ARRIVING = ".replacement", ".arriving"
# The files of a run that has no ledger, beside its pictures.
UNLISTED = re.compile(
    r"checkpoint/(train|functional|fine-tune|true-gradient|positions|signed|non-negative|banks|\d+-kernels"
    r"|(first|last)-readout)\.npz|captures/.+-\d{6}_\d+\.npz"
)
# Format 1 kept a light field's and a percolation network's parameters one level down.
FORMAT_1_PARAMS = re.compile(r"^(?:network|params|(statistics))/")
TOLERANCE_HEADER = b"imperfection,value,mean_accuracy,low_accuracy,high_accuracy,accuracy_without"


@dataclass(frozen=True)
class RunFolder:
    """`run.json` marks a folder as a run, `config.toml` as a started one, and `metrics.json` as a finished one."""

    path: Path

    @property
    def exists(self) -> bool:
        manifest = self.path / "run.json"
        return manifest.is_file() and {"format_version", "data_sha256"} <= read_json(manifest).keys()

    @property
    def started(self) -> bool:
        return self.exists and (self.path / "config.toml").is_file()

    @property
    def finished(self) -> bool:
        return (self.path / "metrics.json").is_file()

    @property
    def holds_work(self) -> bool:
        return any((self.path / name).exists() for name in ("config.toml", "params.npz", *SUBFOLDERS))

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.path)

    @property
    def replacement(self) -> "RunFolder":
        return RunFolder(self.path / REPLACEMENT)

    def claimed(self, *, made: bool = False) -> AbstractContextManager[None]:
        return claimed(self.path, lambda: self.exists, "a run folder", made=made)

    def create(self, config: Mapping[str, Any], data: Dataset, **more: Any) -> None:
        """Start a run. `more` goes into its manifest."""
        spec = dataclasses.asdict(data.spec)
        del spec["format_1"]
        about = {"data_sha256": data.fingerprint, "test_sha256": data.test.fingerprint(), "figures": []}
        manifest = {"format_version": FORMAT_VERSION, **spec, **about, "settings": config, **more}
        write_json(self.path / "run.json", manifest)
        write_arrays(self.path / SEEN, {"hashes": data.seen})
        self.ledger.path.touch()
        if config["data"] == IN_MEMORY:
            self.ledger.write(self.path / TEST_DATA, arrays_bytes(data.test._asdict()))
        self.write_config(config)

    def write_config(self, config: Mapping[str, Any]) -> None:
        # A measured curve would take a line for each number.
        text = re.sub(
            r"\[\n(    [-\d].*,\n)+\]", lambda found: f"[{' '.join(found[0][1:-3].split())}]", tomli_w.dumps(config)
        )
        write_text(self.path / "config.toml", text)

    def manifest(self) -> dict[str, Any]:
        if not self.exists:
            raise OptisimError(f"{self.path} is not a run folder: it has no run.json of optisim's")
        manifest = read_json(self.path / "run.json")
        if manifest["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise OptisimError(
                f"{self.path} has run format {manifest['format_version']}, and this optisim reads up to "
                f"{FORMAT_VERSION}: upgrade optisim"
            )
        return manifest

    def spec(self) -> DataSpec:
        manifest = self.manifest()
        with reading(self.path / "run.json"):
            shape, names = tuple(manifest["image_shape"]), tuple(manifest["class_names"])
            if manifest["format_version"] == 1:
                maps: dict[str, Any] = {} if names else {"targets": "depths", "target_shape": shape[:2]}
                return DataSpec(shape, names, {"": manifest["full_scale"]}, format_1=True, **maps)
            stored: Any = {f.name: manifest[f.name] for f in dataclasses.fields(DataSpec) if f.name != "format_1"}
            return DataSpec(**stored | {name: tuple(v) for name, v in stored.items() if isinstance(v, list)})

    def test_data(self) -> Split:
        """The test split of a run whose data was only in memory."""
        with reading(self.path / TEST_DATA):
            return Split(**read_arrays(self.path / TEST_DATA))

    def seen(self) -> np.ndarray | None:
        """The hashes of the images that training saw. Format 1 did not keep them."""
        with reading(self.path / SEEN):
            return None if self.manifest()["format_version"] == 1 else read_arrays(self.path / SEEN)["hashes"]

    def config(self) -> dict[str, Any]:
        """The settings. Only `data` may have been edited, since data is known by its content."""
        path = self.path / "config.toml"
        settings, manifest = read_toml(path), self.manifest()
        trained = manifest.get("settings", settings)
        if manifest["format_version"] < 3:
            settings, trained = map(Config.of_system(trained.get("system")).migrated, (settings, trained))
        if manifest["format_version"] < 4 and trained.get("hardware"):
            # Hardware then had points for whatever has a width, in any metasurface's settings.
            points = Config.of_system(trained["system"]).before_format_3 if trained["system"] == "metasurface" else {}
            settings, trained = settings | dict(points), trained | dict(points)
        for name in (name for name in trained | settings if name != "data" and trained.get(name) != settings.get(name)):
            now, then = (json.dumps(values.get(name), default=str)[:80] for values in (settings, trained))
            raise OptisimError(
                f"{path} was edited: it has {name} = {now}, and the run was trained with {then}. Undo that. "
                "optisim evaluate takes imperfections as flags, and optisim train --config trains a new run"
            )
        return settings

    def note(self, **entries: Any) -> None:
        write_json(self.path / "run.json", self.manifest() | entries)

    def write_params(self, params: Any) -> None:
        arrays = flatten_dict(params, sep="/")
        self.note(parameter_shapes=_shapes(arrays))
        write_arrays(self.path / "params.npz", arrays)

    def params(self) -> Any:
        path = self.path / "params.npz"
        arrays = read_arrays(path)
        if _shapes(arrays) != self.manifest().get("parameter_shapes"):
            raise OptisimError(f"{path} does not hold this run's parameters: the names or shapes differ")
        if not all(array.dtype.kind in "biuf" and np.isfinite(array).all() for array in arrays.values()):
            raise OptisimError(f"{path} holds parameters that are not finite numbers")
        if self.manifest()["format_version"] == 1:
            arrays = {
                FORMAT_1_PARAMS.sub(lambda match: "batch_stats/" * bool(match[1]), name): a
                for name, a in arrays.items()
            }
        return unflatten_dict(arrays, sep="/")

    def list_own_files(self) -> None:
        """Create the ledger of optisim's own files for a format 1 run, which has none."""
        if not self.exists or self.ledger.path.exists():
            return
        below = (path for name in SUBFOLDERS for path in (self.path / name).glob("*.npz"))
        own = [path for path in below if UNLISTED.fullmatch(path.relative_to(self.path).as_posix())]
        own += [self.path / Path(str(name)).name for name in self.manifest().get("figures", [])]
        if (table := self.path / "tolerance.csv").is_file() and table.read_bytes().startswith(TOLERANCE_HEADER):
            own += [table, table.with_suffix(".png")]
        for path in filter(Path.is_file, own):
            self.ledger.enter(path, path.read_bytes())

    def upgrade_hardware_training(self) -> None:
        """Let an unfinished run on hardware from before format 4 resume, by training again from its stored probes."""
        if (
            self.manifest()["format_version"] >= 4
            or not self.config().get("hardware")
            or self.manifest().get("refitted")
        ):
            return
        record = Record(self.path / "captures")
        for name in [name for name in record.sizes if not re.match(r"(\w+\.)?(probe|exposure|quadtree)-", name)]:
            record.set_aside(name)
        for stage in ("functional", "fine-tune", "first-readout", "last-readout", "train"):
            if self.ledger.owns(path := self.path / "checkpoint" / f"{stage}.npz"):
                path.unlink()
        self.note(refitted=True)

    def check_replaceable(self) -> None:
        for path in (self.path / name for name in (*SUBFOLDERS, REPLACEMENT)):
            if path.is_symlink() or path.is_file():
                raise OptisimError(
                    f"{path} is a link or a file, and optisim deletes nothing behind one: move it, or choose "
                    "another --out"
                )

    def delete_run(self, *, keep: str = "") -> None:
        """Delete what optisim wrote here, and nothing else."""
        core = [self.path / name for name in CORE if name != keep]
        for path in (*core[:-1], *self.ledger.files(), core[-1], self.ledger.path):
            path.unlink(missing_ok=True)
        for folder in (self.path, *(self.path / name for name in SUBFOLDERS)):
            for partial in folder.glob(".*.partial"):
                partial.unlink()
        for name in ("captures/set-aside", "checkpoint/reused", *SUBFOLDERS, ""):
            with suppress(OSError):
                (self.path / name).rmdir()

    @property
    def is_being_replaced(self) -> bool:
        """Whether a finished replacement has yet to take the old run's place."""
        return self.replacement.finished or (self.path / ARRIVING).is_dir()

    def finish_replacing(self) -> None:
        """Put a finished replacement in the old run's place. After a kill at any point, call it again."""
        arriving = RunFolder(self.path / ARRIVING)
        if self.replacement.finished:
            self.check_replaceable()
            new = self.replacement.ledger.files()
            self.ledger.require_free(*(self.path / path.relative_to(self.replacement.path) for path in new))
            self.delete_run(keep="run.json")
            self.replacement.path.rename(arriving.path)
        if not arriving.path.is_dir():
            return
        files = [path for path in arriving.path.rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path == arriving.path / "metrics.json"):
            target = self.path / path.relative_to(arriving.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(target) and target.name != "run.json":
                raise OptisimError(f"{target} is in the way of the new run: move it, and pass --resume")
            path.replace(target)
        arriving.delete_run()


def _shapes(arrays: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(np.shape(array)) for name, array in arrays.items()}
