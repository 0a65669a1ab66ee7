"""How well `fit_ring` recovers random rings from synthetic sweeps, and how often its uncertainties cover the truth."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import report

import optisim

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ring_references import synthetic_sweep

FIGURES = "coupling_in", "loss_db_cm", "n_group"


def trial(rng, add_drop, path):
    """The truth and the fit of a ring with a finesse of 6 to 1,000, 3 to 20 resonances and dips of 3 to 25 dB."""
    radius_um, n_group = 10 ** rng.uniform(0.7, 2.1), rng.uniform(2, 4.6)
    finesse, contrast = 10 ** rng.uniform(np.log10(6), 3), 10 ** -rng.uniform(3 / 20, 25 / 20)
    over = not add_drop and rng.random() < 0.5
    r, a = np.exp(-np.pi / finesse / 2 * (1 + np.array([-1, 1]) * (-contrast if over else contrast)))
    loss_db_cm = -20 * np.log10(a / r if add_drop else a) / (2e-4 * np.pi * radius_um)
    truth = {"coupling_in": 1 - r**2, "loss_db_cm": loss_db_cm, "n_group": n_group}
    fsr_um = 1.55**2 / (2 * np.pi * radius_um * n_group)
    span_um = min(0.12, fsr_um * rng.uniform(3.5, 20))
    columns = synthetic_sweep(
        rng,
        radius_um=radius_um,
        coupling_drop=truth["coupling_in"] * add_drop,
        span_um=span_um,
        points=int(max(2000, span_um / fsr_um * finesse * rng.uniform(6, 20))),
        envelope_db=rng.uniform(1, 25),
        ripple_db=rng.uniform(0, 0.15),
        ripple_um=fsr_um * 10 ** rng.uniform(-1.5, 0),
        noise_db=rng.uniform(0.02, 0.2),
        floor_db=rng.uniform(-60, -45),
        drop_gain_db=rng.uniform(-3, 3),
        **truth,
    )
    np.save(path, columns)
    options = {"drop": 3} if add_drop else {"coupled": "over" if over else "under"}
    try:
        return truth, optisim.fit_ring(path, radius_um=radius_um, through=2, **options).as_dict()
    except optisim.OptisimError as error:
        print(error, file=sys.stderr)
        return truth, None


def summary(trials):
    fitted = [(truth, fit) for truth, fit in trials if fit]
    found = {"rings": len(trials), "refused": len(trials) - len(fitted)}
    for name in FIGURES:
        true, value, spread = np.transpose([(t[name], fit[name], fit[f"{name}_uncertainty"]) for t, fit in fitted])
        error = np.abs(value / true - 1)
        figures = {
            "median_error": np.median(error),
            "worst_error": error.max(),
            "within_5_percent": np.mean(error < 0.05),
            "within_1_uncertainty": np.mean(np.abs(value - true) < spread),
            "within_2_uncertainties": np.mean(np.abs(value - true) < 2 * spread),
        }
        found[name] = {key: float(f"{figure:.3g}") for key, figure in figures.items()}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rings", type=int, default=100, help="of each kind [100]")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    start, found = time.perf_counter(), {}
    with tempfile.TemporaryDirectory() as folder:
        for kind, add_drop in (("all_pass", False), ("add_drop", True)):
            rngs = (np.random.default_rng([args.seed, add_drop, i]) for i in range(args.rings))
            found[kind] = summary([trial(rng, add_drop, Path(folder) / "sweep.npy") for rng in rngs])
    report(seconds_per_ring=round((time.perf_counter() - start) / (2 * args.rings), 2), **found)


if __name__ == "__main__":
    main()
