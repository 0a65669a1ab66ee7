"""Measuring the training step that `optisim train` runs."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import jax
import jax.numpy as jnp
from timing import seconds

from optisim.learning.model import trainer_for
from optisim.runs.building import build


def trainer_and_model(config):
    network, data = build(config)
    return trainer_for(network, data), network.model


def first_problem(config):
    trainer, model = trainer_and_model(config)
    return model.first_problem(trainer)


def step_timer(problem, steps):
    """Seconds for one step: forward, gradient and the optimiser's update."""
    optimisation, batches = problem.optimisation(), problem.batches(0)[:steps]
    state, data = optimisation.start(problem.params, problem.statistics), jax.device_put(problem.data)
    run = partial(optimisation.run, state, problem.tables, data, batches, problem.key)
    return lambda: seconds(run) / len(batches)


def step_bytes(problem):
    """The device memory that the compiler plans for a step, with its tables, without the data set."""
    optimisation = problem.optimisation()
    carry, data = (optimisation.start(problem.params, problem.statistics), jnp.zeros(2)), jax.device_put(problem.data)
    lowered = optimisation.steps.lower(carry, problem.tables, data, problem.batches(0), problem.key, 0, 1)
    memory, data_bytes = lowered.compile().memory_analysis(), sum(part.nbytes for part in data)
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes - data_bytes


def measured_command(*words):
    """The wall seconds and the largest resident gigabytes of an `optisim` command."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "optisim", *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"optisim {words[0]} failed")
    return round(time.perf_counter() - start, 1), round(usage.ru_maxrss * 1024 / 1e9, 2)


def peak_gigabytes(*train_flags):
    with tempfile.TemporaryDirectory() as folder:
        return measured_command("train", *train_flags, "--out", folder)[1]
