"""From a configuration to a finished run folder."""

import platform
import re
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from optisim import devices
from optisim.console import say
from optisim.data import Dataset
from optisim.errors import OptisimError
from optisim.experiments import build
from optisim.experiments.recipe import Config, Recipe
from optisim.hardware.protocol import SIMULATED, Hardware, driver_name
from optisim.report import figures
from optisim.run import Run, load_run, stored_config
from optisim.runs.checkpoint import Checkpoints
from optisim.runs.files import write_json
from optisim.runs.folder import FORMAT_VERSION, RunFolder

PACKAGES = ("optisim-jax", "jax", "jaxlib", "flax", "optax", "numpy")


def default_folder(system: str, *, latest: bool) -> Path:
    """Runs go to runs/SYSTEM, runs/SYSTEM-2 and so on. This is the next of them, or the `latest` there is."""
    matches = (re.fullmatch(rf"{system}(?:-(\d+))?", path.name) for path in Path("runs").glob(f"{system}*"))
    last = max((int(match[1] or 1) for match in matches if match), default=0)
    number = max(1, last + (not latest))
    return Path("runs", system if number == 1 else f"{system}-{number}")


def train(
    config: Config,
    out: str | Path | None = None,
    *,
    hardware: Hardware | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Run:
    """Train a device and write its run folder. Bad input is refused before anything is written.

    `resume` continues the run in `out` if there is one, and `overwrite` replaces it. `hardware` is a driver,
    its "module:factory", or "simulated". A configuration alone never causes an import.
    """
    if hardware is not None:
        config = config.replace(hardware=hardware if isinstance(hardware, str) else driver_name(hardware))
    if resume and overwrite:
        raise OptisimError("choose one of --resume and --overwrite")
    if overwrite and out is None:
        raise OptisimError("--overwrite needs --out, to say which run to replace")
    if devices.processes() > 1 and out is None:
        raise OptisimError("several processes need --out: one folder that all of them can read")
    folder = RunFolder(default_folder(config.system, latest=resume) if out is None else Path(out))
    with ExitStack() as locks:
        attempt = start(config, folder, locks, hardware=hardware, resume=resume, overwrite=overwrite)
        return attempt.complete() if attempt else load_run(folder.path, hardware=hardware)


@dataclass(frozen=True, eq=False)
class Attempt:
    """A run that is checked, has its folder, and has still to be trained or finished."""

    folder: RunFolder
    recipe: Recipe
    data: Dataset
    checkpoints: Checkpoints

    def complete(self, *, pictures: bool = True) -> Run:
        folder, recipe, data, checkpoints = self.folder, self.recipe, self.data, self.checkpoints
        params, from_training = recipe.train(data, checkpoints)
        params = jax.device_get(params)
        with devices.in_step():
            folder.write_params(params)
            write_json(folder.path / "history.json", checkpoints.histories)

        scores = recipe.final_scores(params, data.test)
        tested = recipe.evaluate(params, data.test, scores)
        drawn = {}
        if pictures:
            drawn = recipe.figures(params, data) | recipe.result_figures(data.test, scores)
            drawn["training_curve"] = figures.training_curve(checkpoints.histories)

        last_epoch = [epoch for history in checkpoints.histories.values() for epoch in history][-1]
        metrics = {
            "format_version": FORMAT_VERSION,
            "system": recipe.config.system,
            **tested,
            **{name: value for name, value in last_epoch.items() if name.startswith("validation_")},
            "train_size": data.train.size,
            "validation_size": data.validation.size,
            "test_size": data.test.size,
            **from_training,
        }
        with devices.in_step():
            folder.note_figures([f"{name}.png" for name in drawn])
            for name, figure in drawn.items():
                figures.save(figure, folder.path / f"{name}.png")
            metrics["wall_seconds"] = round(checkpoints.wall_seconds, 2)
            metrics["versions"] = {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}}
            write_json(folder.path / "metrics.json", metrics)
        return Run(folder.path, recipe, params, metrics)


def start(config: Config, folder: RunFolder, locks: ExitStack, **options: Any) -> Attempt | None:
    """Check a run and claim its folder until `locks` closes. None means that it has already finished."""
    if devices.processes() > 1 and config.hardware_name:
        raise OptisimError("hardware is driven by one process: train on it with --devices alone")
    with devices.in_step():
        attempt = _claim(config, folder, locks, **options) if devices.leads() else None
    with devices.in_step():
        if not devices.leads():
            # Listing the parent makes a network file system forget that the folder was not there before.
            if not any(folder.path.absolute().parent.iterdir()) or not folder.started:
                raise OptisimError(f"cannot see {folder.path}: every process must be able to read it")
            attempt = _claim(config, folder, locks, resume=True)
    return attempt


def _claim(
    config: Config,
    folder: RunFolder,
    locks: ExitStack,
    *,
    hardware: Hardware | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    data: Dataset | None = None,
) -> Attempt | None:
    if hardware is None and (named := config.hardware_name) not in ("", SIMULATED):
        raise OptisimError(
            f"these settings name the hardware {named!r}, which is only imported when you pass --hardware"
        )
    resume = resume and folder.started
    if resume:
        _check_same_config(stored_config(folder), config, folder.path)
        if folder.finished and (data is None or folder.manifest()["data_sha256"] == data.fingerprint):
            say(f"{folder.path} has already finished")
            return None
    elif not folder.exists and not folder.vacant:
        raise OptisimError(f"{folder.path} exists and is not a run folder: choose another --out")
    elif folder.holds_work and not overwrite:
        raise OptisimError(f"{folder.path} already holds a run: pass --resume or --overwrite, or choose another --out")

    if not resume:
        config.check_effects()
    checkpoints = Checkpoints(folder.path / "checkpoint")
    recipe, data = build(config, data)
    recipe.connect(hardware)
    if resume and folder.manifest()["data_sha256"] != data.fingerprint:
        raise OptisimError(f"the data in {config.data} has changed since {folder.path} was started")

    if devices.leads():
        replacing = folder.exists and not resume
        if not folder.exists:
            folder.create(config.as_dict(), data.spec, data.fingerprint)
        locks.enter_context(folder.locked())
        if replacing:
            folder.clear()
            folder.describe(config.as_dict(), data.spec, data.fingerprint)
    where = f", on {devices.count()} devices" if devices.count() > 1 else ""
    say(f"training {config.system} on {data.train.size:,} images of {config.data}, into {folder.path}{where}")
    return Attempt(folder, recipe, data, checkpoints)


def _check_same_config(stored: Config, wanted: Config, path: Path) -> None:
    old, new = stored.as_dict(), wanted.as_dict()
    for name in (name for name in old if old[name] != new[name]):
        raise OptisimError(
            f"cannot resume {path}: it was started with {name} = {old[name]!r}, not {new[name]!r}. "
            "With only --out and --resume, optisim train takes a run's own settings"
        )
