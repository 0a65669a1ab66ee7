"""Time and memory of each system's training step against its size, up to ten times the usual, with exponents."""

import argparse
from pathlib import Path

import jax
import numpy as np
from steps import first_problem, step_bytes, step_timer, trainer_and_model
from timing import report, side_by_side
from work import against_limit, step_work

import optisim
from optisim.output import figures


def metasurface(apertures):
    return first_problem(optisim.MetasurfaceConfig.preset("paper", apertures=apertures))


def lightfield(neurons):
    return first_problem(optisim.LightFieldConfig.preset("paper", image_side=round((neurons / 2) ** 0.5)))


def microring(kernels):
    """Through the banks, with their calibration at every step."""
    trainer, model = trainer_and_model(optisim.MicroringConfig.preset("paper", kernels=(kernels,)))
    return model.problem_on_banks(trainer, model.first_problem(trainer).params)


def nonnegative(neurons):
    """On two rails, with the multiplicative update."""
    trainer, model = trainer_and_model(optisim.NonNegativeConfig.preset("scratch", hidden=(neurons,)))
    return model.problem_without_signs(trainer, model.start(trainer), 1)


def percolation(neurons):
    return first_problem(optisim.PercolationConfig.preset("one-layer", voters=neurons // 10))


# The second size is the preset's.
SIZES = {
    metasurface: ("apertures", (56**2, 112**2, 224**2, 364**2)),
    lightfield: ("neurons", (2 * 16**2, 2 * 32**2, 2 * 64**2, 2 * 104**2)),
    microring: ("kernels", (16, 64, 256, 640)),
    nonnegative: ("hidden neurons", (64, 256, 1024, 2560)),
    percolation: ("neurons", (40, 160, 640, 1600)),
}


def measured(problem_of, unit, sizes):
    problems = {size: problem_of(size) for size in sizes}
    timers = {size: step_timer(problem, max(2, 10 * sizes[1] // size)) for size, problem in problems.items()}
    times = side_by_side(timers, rounds=3)
    work = {size: against_limit(step_work(problem), times[size]) for size, problem in problems.items()}
    curves = {
        "step_ms": [1e3 * time for time in times.values()],
        "memory_mb": [step_bytes(problem) / 1e6 for problem in problems.values()],
    }
    jax.clear_caches()
    found = {"unit": unit, "sizes": sizes, "work": work} | {
        name: np.round(values, 1).tolist() for name, values in curves.items()
    }
    # Fitted from the usual size up: below it, fixed costs hide the law.
    return found | {
        f"{name}_exponent": round(np.polyfit(np.log(sizes[1:]), np.log(values[1:]), 1)[0], 2)
        for name, values in curves.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the curves")
    plot = parser.parse_args().plot
    results = {system.__name__: measured(system, *sizes) for system, sizes in SIZES.items()}
    if plot:
        figure, panels = figures.panels(2, size=(5.6, 4.2))
        for panel, name in zip(panels, ("step_ms", "memory_mb"), strict=True):
            curves = {system: (np.divide(it["sizes"], it["sizes"][1]), it[name]) for system, it in results.items()}
            figures.draw_curves(panel, curves, xscale="log", yscale="log", xlabel="size over the usual", ylabel=name)
        figures.save(figure, plot)
    report(**results)


if __name__ == "__main__":
    main()
