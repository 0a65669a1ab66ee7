"""From a configuration to a finished run folder."""

import platform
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
from optisim.experiments import build, recipe_for
from optisim.experiments.recipe import Config, Recipe
from optisim.hardware.protocol import SIMULATED, Hardware, driver_name
from optisim.report import figures
from optisim.run import Run, load_run, stored_config
from optisim.runs.checkpoint import Checkpoints
from optisim.runs.claim import latest_folder, new_folder
from optisim.runs.files import write_json
from optisim.runs.folder import RunFolder

PACKAGES = ("optisim-jax", "jax", "jaxlib", "flax", "optax", "numpy")


def train(
    config: Config,
    out: str | Path | None = None,
    *,
    hardware: Hardware | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    pictures: bool = True,
) -> Run:
    """Train a device and write its run folder. Bad input is refused, and leaves nothing behind.

    `resume` continues the run in `out` if there is one. `overwrite` replaces it, once the new run has finished.
    `hardware` is a driver, its "module:factory", or "simulated". A configuration alone never causes an import.
    """
    if hardware is not None:
        config = config.replace(hardware=hardware if isinstance(hardware, str) else driver_name(hardware))
    if resume and overwrite:
        raise OptisimError("choose one of --resume and --overwrite")
    if overwrite and out is None:
        raise OptisimError("--overwrite needs --out, to say which run to replace")
    if devices.processes() > 1 and out is None:
        raise OptisimError("several processes need --out: one folder that all of them can read")
    if not resume:
        config.check_effects()
    made = out is None and not resume
    folder = RunFolder(Path(out) if out is not None else (new_folder if made else latest_folder)(config.system))
    with ExitStack() as locks:
        attempt = start(config, folder, locks, made=made, hardware=hardware, resume=resume, overwrite=overwrite)
        return attempt.complete(pictures=pictures) if attempt else load_run(folder.path, hardware=hardware)


@dataclass(frozen=True, eq=False)
class Attempt:
    """A run that is checked, has its folder, and has still to be trained or finished."""

    home: RunFolder
    folder: RunFolder  # its home, or its replacement folder while an old run is there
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
        tested, inventory = recipe.evaluate(params, data.test, scores), recipe.inventory(params)
        drawn = {}
        if pictures:
            drawn = recipe.figures(params, data) | recipe.result_figures(data.test, scores)
            drawn["training_curve"] = figures.training_curve(checkpoints.histories)

        last_epoch = [epoch for history in checkpoints.histories.values() for epoch in history][-1]
        metrics = {
            "system": recipe.config.system,
            **tested,
            **{name: value for name, value in last_epoch.items() if name.startswith("validation_")},
            "train_size": data.train.size,
            "validation_size": data.validation.size,
            "test_size": data.test.size,
            "optical_parameters": inventory.optical,
            "digital_parameters": inventory.digital,
            **from_training,
        }
        with devices.in_step():
            metrics = {"format_version": folder.manifest()["format_version"], **metrics}
            if devices.leads():
                names = [self.home.ledger.free_path(self.home.path / f"{name}.png").name for name in drawn]
                folder.note(figures=names)
                for name, figure in zip(names, drawn.values(), strict=True):
                    folder.ledger.write(folder.path / name, figures.png_bytes(figure))
            metrics["wall_seconds"] = round(checkpoints.wall_seconds, 2)
            metrics["versions"] = {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}}
        with devices.in_step():
            if devices.leads():
                write_json(folder.path / "metrics.json", metrics)
                self.home.finish_replacing()
        return Run(self.home.path, recipe, params, metrics)


def start(config: Config, home: RunFolder, locks: ExitStack, *, made: bool = False, **options: Any) -> Attempt | None:
    """Claim a folder until `locks` closes, and then check the run. None means that it has already finished."""
    attempt = None
    with devices.in_step():
        if devices.leads():
            locks.enter_context(home.claimed(made=made))
            home.list_own_files()
            home.finish_replacing()
            attempt = _checked(config, home, **options)
    with devices.in_step():
        if not devices.leads():
            # Listing the parent makes a network file system forget that the folder was not there before.
            if not any(home.path.absolute().parent.iterdir()) or not home.exists:
                raise OptisimError(f"cannot see {home.path}: every process must be able to read it")
            attempt = _checked(config, home, resume=True)
    return attempt


def folder_to_resume(home: RunFolder, config: Config | None = None) -> RunFolder:
    """An unfinished replacement goes before the old run, unless only the old run has these settings."""
    new = home.replacement
    if not new.started or (config and home.started and _changes(new, config) and not _changes(home, config)):
        return home
    return new


def _checked(
    config: Config,
    home: RunFolder,
    *,
    hardware: Hardware | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    data: Dataset | None = None,
) -> Attempt | None:
    if devices.processes() > 1 and config.hardware_name:
        raise OptisimError("hardware is driven by one process: train on it with --devices alone")
    if hardware is None and (named := config.hardware_name) not in ("", SIMULATED):
        raise OptisimError(
            f"these settings name the hardware {named!r}, which is only imported when you pass --hardware"
        )
    folder = folder_to_resume(home, config)
    if resume := resume and folder.started:
        if (data := _data_to_resume(config, folder, data)) is None:
            say(f"{folder.path} has already finished")
            return None
    else:
        if home.holds_work and not overwrite:
            raise OptisimError(
                f"{home.path} already holds a run: pass --resume or --overwrite, or choose another --out"
            )
        if home.holds_work:
            home.check_replaceable()
        folder = home.replacement if home.holds_work else home
        config.check_effects()

    checkpoints = Checkpoints(folder.path / "checkpoint")
    recipe, data = build(config, data)
    recipe.connect(hardware)
    if not resume:
        if folder != home:
            folder.delete_run()
        folder.create(config.as_dict(), data)
    where = f", on {devices.count()} devices" if devices.count() > 1 else ""
    say(f"training {config.system} on {config.data}, into {home.path}{where}\n{data.summary()}")
    if folder != home:
        say("the old run stays there until this one has finished")
    return Attempt(home, folder, recipe, data, checkpoints)


def _data_to_resume(config: Config, folder: RunFolder, data: Dataset | None) -> Dataset | None:
    """A run's data, which may have moved but not changed. None if the run has finished."""
    for name, old, new in _changes(folder, config):
        raise OptisimError(
            f"cannot resume {folder.path}: it was started with {name} = {old!r}, not {new!r}. "
            "With only --out and --resume, optisim train takes a run's own settings"
        )
    spec, fingerprint, stored = folder.spec(), folder.manifest()["data_sha256"], folder.config()
    moved, known = stored["data"] != config.data, data is not None and data.fingerprint == fingerprint
    if folder.finished and not moved and (data is None or known):
        return None
    if data is None or not known or spec.format_1:
        data = recipe_for(config.system).load_data(config, spec)
    if data.fingerprint != fingerprint:
        fault = "is not the data that {} was started with" if moved else "has changed since {} was started"
        raise OptisimError(f"the data in {config.data} {fault.format(folder.path)}")
    if moved:
        folder.write_config(stored | {"data": config.data})
    return None if folder.finished else data


def _changes(folder: RunFolder, wanted: Config) -> list[tuple[str, Any, Any]]:
    old, new = stored_config(folder).as_dict(), wanted.as_dict()
    return [(name, old[name], new.get(name)) for name in old if name != "data" and old[name] != new.get(name)]
