"""Timing optisim's step beside rivals, after checking that each computes the same transfer matrix."""

import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import plain_steps
from steps import step_timer, trainer_and_model
from timing import Peer, side_by_side
from work import against_limit, step_work


def add_chromatix(parser):
    help = "a Python that has Chromatix 0.5.0, optax and this JAX; without it the plain JAX step stands in"
    parser.add_argument("--chromatix-python", help=help)


def compare(config, tables_of, plain, *, steps, tolerance, chromatix_python=None, others=None):
    """Milliseconds for a step of each, and their ratios. `plain` has `plain_steps`' transfer functions by name."""
    trainer, model = trainer_and_model(config)
    network, problem = trainer.network, model.first_problem(trainer)
    label, batches = network.order[0], problem.batches(0)[:steps]
    case = tables_of(network.optics[label].layout) | {
        "phase": np.reshape(problem.params["phase_rad"], config.surface_shape),
        "images": problem.data.inputs[batches].reshape(*batches.shape, -1),
        "labels": problem.data.targets[batches],
    }
    pixels = np.eye(784, dtype=np.float32).reshape(-1, 28, 28, 1)
    ours = network.calls(problem.params, pixels)[0].frames
    matrices = {name: jax.jit(transfer)(case["phase"], case) for name, transfer in plain.items()}
    contenders = {"optisim": step_timer(problem, steps)} | (others or {})
    contenders |= {name: plain_steps.step_timer(transfer, case) for name, transfer in plain.items()}
    if chromatix_python:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(file := Path(folder, "case.npz"), **case)
            peer = Peer(chromatix_python, "peer_chromatix.py", file)
            versions = peer.ask("versions")
        if versions["jax"] != jax.__version__:
            raise SystemExit(f"Chromatix has JAX {versions['jax']}, and optisim {jax.__version__}: use the same")
        name = f"Chromatix {versions['chromatix']}"
        matrices[name], contenders[name] = np.array(peer.ask("transfer")), partial(peer.ask, "step")
    errors = {name: _difference(matrix, ours) for name, matrix in matrices.items()}
    if max(errors.values()) > tolerance:
        raise SystemExit(f"the rivals do not compute the same transfer matrix: {errors}")
    times = side_by_side(contenders, rounds=7)
    return {
        "step_ms": {name: round(1e3 * time, 2) for name, time in times.items()},
        "times_optisim": {name: round(time / times["optisim"], 2) for name, time in times.items()},
        "difference_of_matrices": {name: float(f"{error:.2g}") for name, error in errors.items()},
        "work": against_limit(step_work(problem), times["optisim"]),
    }


def _difference(matrix, ours):
    """The rms difference over the mean, once their units agree."""
    return float(np.std(matrix / np.mean(matrix) - ours / np.mean(ours)))
