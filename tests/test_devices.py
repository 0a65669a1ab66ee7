"""Several devices and several processes give what one device gives."""

import os
import socket
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optisim
from optisim import LightFieldConfig, MetasurfaceConfig, MicroringConfig, NonNegativeConfig, PercolationConfig, devices
from optisim.experiments import build
from optisim.runs.checkpoint import Checkpoints

# Three devices divide none of the batch, the ten classes' detectors, the surfaces or the planes.
TINY = {"image_side": 8, "epochs": 1, "batch_size": 200}
SURFACE = {"apertures": 256, "detector_distance_um": 150, **TINY}


def first_problem(config):
    recipe, data = build(config)
    return recipe.first_problem(data)


def assert_same_training(ours, reference, atol=2e-3):
    """Adam's first steps are the gradient's sign, so rounding can move a parameter whose gradient is nearly zero."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(reference), strict=True):
        assert np.mean(np.abs(a - b) <= atol) > 0.995


@pytest.mark.parametrize(
    "config",
    [
        MetasurfaceConfig(**SURFACE, bandwidth=0.1, wavelengths=2, photons=1e12, thickness_error_rad=0.1),
        MetasurfaceConfig(**SURFACE, detection="differential", pairs=4, surfaces=8, layers=2, train_detectors=True),
        LightFieldConfig.preset(**TINY, array="uniform", layers=2, learning_rate=0.003),
        MicroringConfig.preset(**TINY, kernels=(4,)),
        NonNegativeConfig.preset(**TINY, hidden=(8,), architecture="rnn"),
        PercolationConfig.preset(**TINY, voters=2, grid_rows=3, grid_columns=3),
    ],
    ids=["by detector", "by surface", "lightfield", "microring", "nonnegative", "percolation"],
)
def test_three_devices_train_as_one_does(config, few_digits):
    solved, histories = [], []
    for count in (1, 3):
        optisim.use_devices(count)
        problem, checkpoints = first_problem(config.replace(data=few_digits)), Checkpoints()
        solved.append(problem.solve(checkpoints))
        histories.append(checkpoints.histories[problem.stage][0])
    assert_same_training(*solved, atol=0 if config.system == "percolation" else config.learning_rate / 50)
    assert histories[1]["loss"] == pytest.approx(histories[0]["loss"], rel=1e-4)
    assert histories[1]["validation_accuracy"] == pytest.approx(histories[0]["validation_accuracy"], abs=0.011)


@pytest.mark.parametrize(
    "config", [MetasurfaceConfig(detection="differential"), LightFieldConfig()], ids=lambda config: config.system
)
def test_each_of_four_devices_holds_a_part_of_a_large_design(config, few_digits):
    held = []
    for count in (1, 4):
        optisim.use_devices(count)
        problem = first_problem(config.replace(data=few_digits))
        batch, step = problem.data.take(slice(8)), optisim.learning.loop.Step(problem.key, jnp.zeros(()))
        with jax.set_mesh(devices._mesh):
            lowered = jax.jit(jax.grad(problem.loss, has_aux=True)).lower(problem.params, problem.tables, batch, step)
        memory = lowered.compile().memory_analysis()
        held.append(memory.temp_size_in_bytes + memory.argument_size_in_bytes)
    assert held[1] < 0.5 * held[0]


def test_bad_device_counts_are_refused(refused, tmp_path):
    train = "train", "metasurface", "--out", tmp_path / "run"
    assert "from 1 to" in refused(*train, "--devices", 0)
    jnp.zeros(1)
    assert "5 devices were asked for, and JAX has 4" in refused(*train, "--devices", 5)
    with pytest.raises(optisim.OptisimError, match="process id"):
        optisim.join_processes("127.0.0.1:1", processes=2, process_id=2)
    assert not list(tmp_path.iterdir())


def job(*words):
    """Two processes on loopback, with two devices each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "optisim", *map(str, words), "--devices", "2", "--coordinator", address]
    pipes = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "env": os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
    }
    return [subprocess.Popen([*command, "--processes", "2", "--process-id", str(i)], **pipes) for i in range(2)]


def finished(processes):
    try:
        return [(*process.communicate(timeout=200), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_processes_write_one_run_and_resume_after_a_kill(few_digits, cli, tmp_path):
    words = ["train", "metasurface", "--data", few_digits, "--apertures", 256, "--detector-distance-um", 150]
    words += ["--image-side", 8, "--epochs", 12, "--learning-rate", 0.03, "--out"]
    first = job(*words, tmp_path / "shared")
    watchdog = threading.Timer(200, first[0].kill)
    watchdog.start()
    assert any("epoch 2/" in line for line in first[0].stderr)
    watchdog.cancel()
    for process in first:
        process.terminate()
    finished(first)
    assert not (tmp_path / "shared" / "metrics.json").exists()

    (out, err, status), (other_out, other_err, other_status) = finished(job(*words, tmp_path / "shared", "--resume"))
    assert (status, other_status) == (0, 0), err + other_err
    assert "on 4 devices" in err and "epoch 12/" in err and "epoch 2/" not in err
    assert out.startswith("system: metasurface") and not other_out and "epoch" not in other_err

    cli(*words, tmp_path / "alone")
    shared, alone = (optisim.load_run(tmp_path / name) for name in ("shared", "alone"))
    assert_same_training(shared.params, alone.params)
    assert shared.metrics["test_accuracy"] == pytest.approx(alone.metrics["test_accuracy"], abs=0.006)
    assert f"test accuracy: {shared.metrics['test_accuracy']:.2%}" in cli("evaluate", shared.path, "--devices", 3)

    for _, err, status in finished(job(*words, tmp_path / "shared")):
        assert status == 1 and "already holds a run" in err and "Traceback" not in err
