"""Designs for pixels, apertures and detectors that have a size, each checked again from its exported file."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optisim.learning.checkpoint import Checkpoints
from optisim.output.figures import curves
from optisim.runs.run import Run
from optisim.studies.draws import DrawnMetric
from optisim.studies.reproduce import independent, transform
from optisim.studies.reproduce.study import Study, outcome, percent
from optisim.systems.metasurface import MetasurfaceConfig
from optisim.systems.metasurface.settings import WHOLE_PIXELS

DATA = ("mnist",)
PARTS = ("quick", "paper", "slm", "slm-head", "pillars", "layers", "transform")
DRAWS = 8
LEVELS, ERROR_RAD = 8, 0.2
PAPER_GEOMETRY = WHOLE_PIXELS | {"logit_scale": 150.0}
# The example table, as if gaps under 0.1 µm could not be made. That leaves a range of about π.
PILLARS = {"atoms": "tio2-pillars", "atoms_sizes_um": "0,0.15"}
# Three modulators behind a display with a filter of 10 nm, with a lens against the first and the last.
THREE_LAYERS = {
    "layers": 3,
    "apertures": 64**2,
    "bandwidth": 0.01 / 0.532,
    "source_distance_um": 150_000.0,
    "layer_spacing_um": 30_000.0,
    "detector_distance_um": 150_000.0,
    "focal_lengths_um": (150_000.0, 0.0, 150_000.0),
    "pairs": 1,
    "detector_pitch_um": 900.0,
    "wavelengths": 1,
    "learning_rate": 0.2,
    "epochs": 15,
}


def reproduce(study: Study) -> None:
    """Train for real light, and sum each design again with code that training does not use."""
    preset = MetasurfaceConfig.preset
    if study.wants("quick"):
        _report(study, "quick", study.train("quick", preset("quick"), "mnist-sample"), "≥ 85%", "mnist-sample")
    if study.wants("paper", "mnist"):
        run = study.train("paper-whole-pixels", preset("paper", **PAPER_GEOMETRY), "mnist")
        _report(study, "the paper's geometry with whole pixels", run, "≥ 90%")
    if study.wants("slm", "mnist"):
        _report(study, "slm", run := study.train("slm", preset("slm"), "mnist"), "≥ 94.5%")
        _report_faults(study, "slm", run, 1e5, "loses under 1 point")
    if study.wants("slm-head", "mnist"):
        run = study.train("slm-head", preset("slm-head"), "mnist")
        study.report("slm-head", "mnist", f"{outcome(run)}; {run.metrics['digital_multiplications']:,} multiplications")
        _report_faults(study, "slm-head", run, 1e4, "≥ 98.0%")
        frozen = study.train("slm-head-frozen", preset("slm-head", freeze_controls=True), "mnist")
        _report_faults(study, "slm-head with frozen random optics", frozen, 1e4, check=False)
    if study.wants("pillars", "mnist"):
        ideal, run = (
            study.train("slm", preset("slm"), "mnist"),
            study.train("pillars", preset("slm", **PILLARS), "mnist"),
        )
        built = ideal.changed(**PILLARS).accuracy_of(ideal.params)
        study.report("slm's design, built of pillars that fall short of 2π", "mnist", percent(built))
        _report(study, "trained for those pillars", run, "")
    if study.wants("layers", "mnist"):
        run = study.train("three-layers", preset("slm", **THREE_LAYERS), "mnist")
        _report(study, "three layers in green light", run, "under 15 minutes")
    if study.wants("transform"):
        _transform(study)


def _exported(run: Run) -> independent.Design:
    with tempfile.TemporaryDirectory() as folder:
        run.export(path := Path(folder, "design.npz"))
        with np.load(path) as file:
            return dict(file)


def _checked_accuracy(run: Run, design: independent.Design, photons: float = 0) -> str:
    test = run.test_split()
    light = independent.readings(independent.transfer_matrix(design), test.inputs, photons)
    return percent(float(np.mean(independent.classes(design, light) == test.targets)))


def _report(study: Study, name: str, run: Run, target: str, data: str = "mnist") -> None:
    study.report(name, data, outcome(run), target=target)
    study.report(f"{name}, by the independent sum", data, _checked_accuracy(run, _exported(run)))


def _report_faults(study: Study, name: str, run: Run, photons: float, target: str = "", *, check: bool = True) -> None:
    faults: dict[str, Any] = {"phase_levels": LEVELS, "thickness_error_rad": ERROR_RAD, "photons": photons}
    measured = DrawnMetric(run.network.changed(overrides=faults), run.params, run.test_split())
    name = f"{name}: {LEVELS} levels, {ERROR_RAD} rad and {photons:,.0f} photons"
    study.report(name, "mnist", percent(measured(jax.random.split(jax.random.key(0), DRAWS)).mean()), target=target)
    if check:
        made = independent.with_errors(_exported(run), LEVELS, ERROR_RAD)
        study.report(f"{name}, one draw by the independent sum", "mnist", _checked_accuracy(run, made, photons))


def _transform(study: Study) -> None:
    target = np.random.default_rng(0).random((transform.PORTS**2,) * 2)
    training, features, errors = transform.TRAINING.replace(**study.overrides), [], []
    for side in transform.SIDES:
        space, name = transform.bench(side), f"transform-{side}"
        phase_rad = transform.trained_phases(space, target, training, Checkpoints(study.folder / name))
        own, checked = (transform.error(found, target) for found in transform.matrices(space, phase_rad))
        features.append(phase_rad.size / (2 * target.size))
        errors.append(checked)
        measure = (
            f"{len(target)} × {len(target)} transform, {phase_rad.size:,} phases ({features[-1]:.2f} × 2·N_in·N_out)"
        )
        study.report(measure, "synthetic", f"mean squared error {own:.2g}, and {checked:.2g} by the independent sum")
    labels = {"xlabel": "phases / (2·N_in·N_out)", "ylabel": "mean squared error", "xscale": "log", "yscale": "log"}
    study.draw("transform", curves({"": (features, errors)}, **labels))
