"""How a training step's time grows with the apertures, and the peak memory of a whole run at a million."""

import resource
import subprocess
import sys
import tempfile
from itertools import pairwise

from metasurface_step import step_timer
from timing import report, side_by_side

import optisim
from optisim.experiments.metasurface import MetasurfaceRecipe

SIDES = (112, 336, 1008)


def peak_gigabytes(*train_flags):
    """The largest resident size of `optisim train` with these flags."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "optisim", "train", *map(str, train_flags), "--out", folder]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9, 2)


def main():
    peak = peak_gigabytes("metasurface", "--preset", "paper", "--apertures", SIDES[-1] ** 2, "--epochs", 1)
    data, contenders = optisim.load_dataset(), {}
    for side in SIDES:
        recipe = MetasurfaceRecipe(optisim.MetasurfaceConfig.preset("paper", apertures=side**2), data.spec)
        steps = max(3, 10**6 // side**2)
        contenders[side**2] = step_timer(
            recipe.simulated_loss, recipe.initial_params(), recipe.tables, data.train, steps
        )
    times = side_by_side(contenders, rounds=3)
    ratios = [times[large**2] / times[small**2] for small, large in pairwise(SIDES)]
    report(
        step_ms={count: round(1e3 * time, 2) for count, time in times.items()},
        time_ratio_for_9x_apertures=[round(ratio, 1) for ratio in ratios],
        peak_gb_at_a_million=peak,
    )


if __name__ == "__main__":
    main()
