"""How a training step's time grows with the apertures, and the peak memory of a whole run at a million."""

from itertools import pairwise

from steps import first_problem, peak_gigabytes, step_timer
from timing import report, side_by_side

import optisim

SIDES = (112, 336, 1008)


def main():
    peak = peak_gigabytes("metasurface", "--preset", "paper", "--apertures", SIDES[-1] ** 2, "--epochs", 1)
    contenders = {}
    for side in SIDES:
        problem = first_problem(optisim.MetasurfaceConfig.preset("paper", apertures=side**2, batch_size=50))
        contenders[side**2] = step_timer(problem, max(3, 10**6 // side**2))
    times = side_by_side(contenders, rounds=3)
    ratios = [times[large**2] / times[small**2] for small, large in pairwise(SIDES)]
    report(
        step_ms={count: round(1e3 * time, 2) for count, time in times.items()},
        time_ratio_for_9x_apertures=[round(ratio, 1) for ratio in ratios],
        peak_gb_at_a_million=peak,
    )


if __name__ == "__main__":
    main()
