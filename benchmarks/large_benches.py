"""A 1920 × 1080 modulator and a million whole apertures: the step beside a tenth of the size, and the memory."""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
from steps import first_problem, peak_gigabytes, step_timer
from timing import report, side_by_side
from work import against_limit, step_work

import optisim

# Each bench's preset, and its (rows, columns) at a tenth of the size and in full.
BENCHES = {"modulator": ("slm", (342, 608), (1080, 1920)), "whole apertures": ("quick", (316, 316), (1000, 1000))}


def timed(preset, *shapes):
    configs = (optisim.MetasurfaceConfig.preset(preset, aperture_rows=y, apertures=y * x) for y, x in shapes)
    problems = {config.apertures: first_problem(config) for config in configs}
    timers = {count: step_timer(problem, 5 if preset == "slm" else 1) for count, problem in problems.items()}
    times = side_by_side(timers, rounds=3 if preset == "slm" else 1)
    work = {count: against_limit(step_work(problem), times[count]) for count, problem in problems.items()}
    jax.clear_caches()
    steps = {count: round(1e3 * time, 1) for count, time in times.items()}
    return {"step_ms": steps, "ratio": round(max(times.values()) / min(times.values()), 1), "work": work}


def whole_run_gigabytes(preset, rows, columns):
    """One step on a few digits, then the whole test and the pictures."""
    digits = optisim.load_dataset()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "digits.npz")
        few = digits.train.take(slice(120)), digits.test.take(slice(50))
        np.savez(data, x_train=few[0].inputs, y_train=few[0].targets, x_test=few[1].inputs, y_test=few[1].targets)
        size = "--aperture-rows", rows, "--apertures", rows * columns
        return peak_gigabytes("metasurface", "--preset", preset, *size, "--epochs", 1, "--data", data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="also measure whole runs, which takes half an hour")
    memory, results = parser.parse_args().memory, {}
    for name, (preset, tenth, full) in BENCHES.items():
        results[name] = timed(preset, tenth, full) | ({"peak_gb": whole_run_gigabytes(preset, *full)} if memory else {})
    report(**results)


if __name__ == "__main__":
    main()
