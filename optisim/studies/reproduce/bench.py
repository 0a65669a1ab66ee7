"""What the papers leave open: designs that survive fabrication, broad spectra, few photons and faulty hardware."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from optisim.learning.batches import drawn_batches
from optisim.learning.config import Config
from optisim.learning.light import light_budget
from optisim.learning.model import hooks_of
from optisim.output.figures import curves
from optisim.runs.building import Given, network_for
from optisim.runs.run import Run
from optisim.studies.draws import DrawnMetric
from optisim.studies.reproduce.study import Study, accuracy, on_rig, percent, trainer_of
from optisim.systems.metasurface import MetasurfaceConfig

DATA = ("mnist",)
PARTS = ("fabrication", "wavelength", "broadband", "photons", "modulator", "rings", "grids")
DRAWS = 8
FAULTY = {"modulator": ("metasurface", 1.5), "rings": ("microring", 2.0), "grids": ("percolation", 3.0)}


def reproduce(study: Study) -> None:
    """Measure robustness to fabrication errors, bandwidth, shot noise and faulty hardware."""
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
    measured = DrawnMetric(run.network.changed(overrides=changes), run.params, run.test_split())
    return float(measured(jax.random.split(jax.random.key(0), draws)).mean())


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
        config, test = run.config, run.test_split()
        errors, found = np.linspace(-1.5 * paper, 1.5 * paper, 19), []
        for error in errors:
            fixed = config.replace(wavelength_um=config.option("wavelength_um") * (1 + error))
            found.append(accuracy(network_for(fixed, Given(), run.network.task, run.network.spec), run.params, test))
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
    band = {"bandwidth": 0.1, "wavelengths": 51}  # tested on more wavelengths than it was trained on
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
        sweep = DrawnMetric(run.network, run.params, test := run.test_split())
        keys = jax.random.split(jax.random.key(0), DRAWS)
        lines[name] = (
            counts,
            [float(sweep(keys, photons=count).mean()) for count in counts],
        )
        target = "≥ 90%" if run.config.option("photons") else ""
        energy_pj = light_budget(run.network, run.params, test.inputs, 1e4)["light_energy_pj"]
        study.report(
            f"10,000 photons, {name}",
            "mnist",
            f"{percent(lines[name][1][2])}; {energy_pj:.3g} pJ emitted",
            target=target,
        )
    study.draw("photons", curves(lines, xscale="log", xlabel="photons detected for each image", ylabel="test accuracy"))


def _faulty_hardware(study: Study, name: str, system: str, severity: float) -> None:
    config_type = Config.of_system(system)
    ideal = study.train(f"{name}-ideal", config_type.preset("bench"), "mnist")
    run = study.train(
        f"{name}-functional", config_type.preset("bench", hardware="simulated", severity=severity), "mnist"
    )
    trainer, config = trainer_of(run), run.config
    # Through the simulated rig's hidden optics, with the steps and the seed of functional learning.
    problem = trainer.problem(hooks_of(run.network).start(trainer), stand_ins=trainer.true_optics)
    steps = replace(problem.optimisation(), total_steps=config.epochs * config.option("control_steps"))
    batches = [
        drawn_batches(problem.size, config.batch_size, config.option("control_steps"), config.seed, epoch)
        for epoch in range(config.epochs)
    ]
    start, examples = steps.start(problem.params), jax.device_put(problem.data)
    guided = problem.complete(
        steps.run(start, problem.tables, examples, np.concatenate(batches), problem.key)[0].params, None
    )
    deployed, true = (accuracy(run.network, params, trainer.data.test) for params in (ideal.params, guided))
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
        on_rig(run),
        target="within 1.5 points of the next row",
    )
    study.report(f"{where}: its true gradient", "mnist", percent(true))
