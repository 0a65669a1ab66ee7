"""Trained light fields beside an independent tracer, whose rays start and end anywhere in their pixels."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from lightfield_tracer import predictions, traced_matrices
from timing import report

import optisim


def compared(run, samples):
    config, test = run.config, run.test_split()
    with tempfile.TemporaryDirectory() as folder:
        run.export(Path(folder) / "design.npz")
        design = dict(np.load(Path(folder) / "design.npz"))
    # A run with one ray between the pixels' centres is held to whole pixels.
    bench = config.pixel_fill or 1.0, config.leakage, config.shared_polarizers
    first, second = (traced_matrices(design, samples // 2, seed, *bench) for seed in (0, 1))
    optics, traced = config.optics(neuron_um=design["neuron_um"]), (first + second) / 2
    ours = np.stack([optics.transfer(controls) for controls in design["controls"]])
    # The two halves' noise is independent, so it drops out of this product.
    squared_error = max(np.vdot(ours - first, ours - second), 0)
    return {
        "pixel_fill": config.pixel_fill,
        "rms_error_of_t": round(float(np.sqrt(squared_error) / np.linalg.norm(traced)), 4),
        "tracer_noise": round(float(np.linalg.norm(first - traced) / np.linalg.norm(traced)), 4),
        "accuracy": run.metrics["test_accuracy"],
        "traced_accuracy": float(np.mean(predictions(design, traced, test.inputs) == test.targets)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders of grey classifiers from the simulator")
    parser.add_argument("--samples", type=int, default=512, help="rays between two pixels, a power of two [512]")
    args = parser.parse_args()
    if args.samples < 2 or args.samples.bit_count() != 1:
        parser.error("--samples must be a power of two, from 2")
    runs = {str(path): optisim.load_run(path) for path in args.runs}
    for path, run in runs.items():
        config = run.config
        if config.system != "lightfield" or config.colour or config.hardware or config.task != "classify":
            parser.error(f"{path} is not a grey light-field classifier from the simulator")
    report(**{path: compared(run, args.samples) for path, run in runs.items()})


if __name__ == "__main__":
    main()
