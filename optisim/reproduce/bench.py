"""What the papers leave open: designs that survive fabrication, broad spectra, few photons and faulty hardware."""

from typing import Any

import jax
import numpy as np

from optisim.experiments import recipe_for
from optisim.experiments.bench import OneLayerRecipe
from optisim.experiments.metasurface import MetasurfaceConfig, MetasurfaceRecipe
from optisim.experiments.recipe import accuracy
from optisim.report.figures import curves
from optisim.reproduce.study import Study, outcome, percent
from optisim.run import Run
from optisim.runs.checkpoint import Checkpoints
from optisim.tolerances import drawn_accuracies

DATA = ("mnist",)
PARTS = ("fabrication", "wavelength", "broadband", "photons", "modulator", "rings", "grids")
DRAWS = 8
FAULTY = {"modulator": ("metasurface", 1.5), "rings": ("microring", 2.0), "grids": ("percolation", 3.0)}


def reproduce(study: Study) -> None:
    for name, part in (
        ("fabrication", _fabrication),
        ("wavelength", _wavelength),
        ("broadband", _broadband),
        ("photons", _photons),
    ):
        if study.wants(name, "mnist"):
            part(study)
    for name, (system, severity) in FAULTY.items():
        if study.wants(name, "mnist"):
            _faulty_hardware(study, name, system, severity)


def _surface(study: Study, name: str, preset: str = "paper", /, **changes: Any) -> Run:
    return study.train(name, MetasurfaceConfig.preset(preset, **changes), "mnist")


def _under(run: Run, draws: int = 1, /, **changes: Any) -> float:
    """The run's mean test accuracy with other settings."""
    recipe, keys = (
        MetasurfaceRecipe(run.recipe.config.replace(**changes), run.recipe.spec),
        jax.random.split(jax.random.key(0), draws),
    )
    return float(drawn_accuracies(recipe)(run.params, recipe.tables, run.test_split(), keys).mean())


def _fabrication(study: Study) -> None:
    errors = {"phase_levels": 8, "thickness_error_rad": 0.2}
    ideal, robust = (
        _surface(study, "paper-differential", "paper-differential"),
        _surface(study, "for-errors", "paper-differential", **errors),
    )
    study.report("two surfaces, ideal", "mnist", percent(ideal.metrics["test_accuracy"]))
    study.report("the same with 8 levels and 0.2 rad of error", "mnist", percent(_under(ideal, DRAWS, **errors)))
    study.report(
        "trained for those errors, under them",
        "mnist",
        percent(_under(robust, DRAWS)),
        target="within 1 point of ideal",
    )


def _wavelength(study: Study) -> None:
    """As in the paper, the phases are held fixed, not the thicknesses."""
    lines = {}
    for name, changes, paper in (
        ("784", {"apertures": 784, "detector_distance_um": 300.0}, 0.06),
        ("12,544", {}, 0.016),
    ):
        run = _surface(study, "paper-784" if changes else "paper", **changes)
        config, test = run.recipe.config, run.test_split()
        errors, found = np.linspace(-1.5 * paper, 1.5 * paper, 19), []
        for error in errors:
            fixed = config.replace(wavelength_um=config.wavelength_um * (1 + error))
            recipe = MetasurfaceRecipe(fixed, run.recipe.spec)
            found.append(accuracy(recipe.scores(run.params, test.inputs), test.targets))
        fine = np.linspace(errors[0], errors[-1], 2001)
        width = np.ptp(fine[np.interp(fine, errors, found) >= max(found) / 2])
        bound = "over " if min(found[0], found[-1]) >= max(found) / 2 else ""
        study.report(
            f"width in wavelength at half the accuracy, {name} apertures",
            "mnist",
            f"{bound}{width:.1%}",
            paper=f"{paper:.1%}",
        )
        lines[f"{name} apertures"] = 100 * errors, found
    study.draw("wavelength", curves(lines, xlabel="change of wavelength at fixed phases (%)", ylabel="test accuracy"))


def _broadband(study: Study) -> None:
    band = {"bandwidth": 0.1, "wavelengths": 51}  # tested on another, finer comb than training saw
    wide = _surface(study, "for-band", bandwidth=0.1, epochs=12, batch_size=1000, learning_rate=0.4, logit_scale=80.0)
    study.report("one-wavelength design under a 10% band", "mnist", percent(_under(_surface(study, "paper"), **band)))
    study.report("trained for that band, under it", "mnist", percent(_under(wide, **band)), target="≥ 90%")


def _photons(study: Study) -> None:
    runs = {
        "trained without noise": _surface(study, "paper"),
        "trained for 10,000": _surface(study, "for-photons", photons=1e4, logit_scale=20.0),
    }
    counts, lines = 10.0 ** np.arange(2, 9), {}
    for name, run in runs.items():
        sweep, test = drawn_accuracies(run.recipe, "photons"), jax.device_put(run.test_split())
        keys = jax.random.split(jax.random.key(0), DRAWS)
        lines[name] = (
            counts,
            [float(sweep(run.params, run.recipe.tables, test, keys, count).mean()) for count in counts],
        )
        target = "≥ 90%" if run.recipe.config.photons else ""
        energy_pj = run.recipe.light_budget(run.params, np.asarray(test.inputs), 1e4)["light_energy_pj"]
        study.report(
            f"10,000 photons, {name}",
            "mnist",
            f"{percent(lines[name][1][2])}; {energy_pj:.3g} pJ emitted",
            target=target,
        )
    study.draw("photons", curves(lines, xscale="log", xlabel="photons detected for each image", ylabel="test accuracy"))


def _faulty_hardware(study: Study, name: str, system: str, severity: float) -> None:
    config_type = recipe_for(system).config_type
    ideal = study.train(f"{name}-ideal", config_type.preset("bench"), "mnist")
    run = study.train(
        f"{name}-functional", config_type.preset("bench", hardware="simulated", severity=severity), "mnist"
    )
    recipe = run.recipe
    assert isinstance(recipe, OneLayerRecipe)
    data, checkpoints = recipe.load_data(recipe.config), Checkpoints(run.path / "checkpoint")
    ceiling = recipe.learn_with_true_gradient(recipe.start_on_hardware(data, checkpoints), data, checkpoints)
    deployed, true = (
        accuracy(recipe.scores(params, data.test.inputs), data.test.targets) for params in (ideal.params, ceiling)
    )
    where = f"simulated {name} of severity {severity:g}"
    study.report(
        f"{where}: the ideal design",
        "mnist",
        f"{percent(deployed)}, from {percent(ideal.metrics['test_accuracy'])}",
        target="loses ≥ 10 points",
    )
    study.report(
        f"{where}: functional learning",
        "mnist",
        f"{outcome(run)}, {run.metrics['captures']:,} captures",
        target="within 1.5 points of the next row",
    )
    study.report(f"{where}: its true gradient", "mnist", percent(true))
