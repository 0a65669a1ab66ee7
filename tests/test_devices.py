"""Several devices and several processes give what one device gives."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from systems import first_problem

import optisim
from optisim import (
    LightFieldConfig,
    MetasurfaceConfig,
    MicroringConfig,
    NonNegativeConfig,
    PercolationConfig,
    devices,
    gpus,
)
from optisim.learning.checkpoint import Checkpoints

# Three devices divide none of the batch, the ten classes' detectors, the surfaces or the planes.
TINY = {"image_side": 8, "epochs": 1, "batch_size": 200}
SURFACE = {"apertures": 256, "detector_distance_um": 150, **TINY}


def assert_same_training(ours, reference, atol=2e-3):
    """Adam's first steps are the gradient's sign, so rounding can move a parameter whose gradient is nearly zero."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(reference), strict=True):
        assert np.mean(np.abs(a - b) <= atol) > 0.995


@pytest.mark.parametrize(
    "config",
    [
        MetasurfaceConfig(**SURFACE, bandwidth=0.02, wavelengths=2, photons=1e12, thickness_error_rad=0.1),
        MetasurfaceConfig.preset("paper", **SURFACE, bandwidth=0.1, wavelengths=2),
        MetasurfaceConfig.preset(
            "paper", **SURFACE, detection="differential", pairs=4, surfaces=8, layers=2, train_detectors=True
        ),
        LightFieldConfig.preset(**TINY, array="uniform", layers=2, learning_rate=0.003),
        MicroringConfig.preset(**TINY, kernels=(4,)),
        NonNegativeConfig.preset(**TINY, hidden=(8,), architecture="rnn"),
        PercolationConfig.preset(**TINY, voters=2, grid_rows=3, grid_columns=3),
    ],
    ids=["real light", "by detector", "by surface", "lightfield", "microring", "nonnegative", "percolation"],
)
@pytest.mark.slow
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
    "config",
    [MetasurfaceConfig.preset("paper", detection="differential"), LightFieldConfig()],
    ids=lambda config: config.system,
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


def test_bad_ways_to_join_are_refused(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **kwargs: pytest.fail("it went on to join"))
    with pytest.raises(optisim.OptisimError, match="HOST:PORT"):
        optisim.join_processes("127.0.0.1:70000", 2, 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(optisim.OptisimError, match="choose another port"):
            optisim.join_processes(address, 2, 0)
        monkeypatch.setenv("OPTISIM_JOIN_SECONDS", "soon")
        with pytest.raises(optisim.OptisimError, match="OPTISIM_JOIN_SECONDS"):
            optisim.join_processes(address, 2, 1)


def seeing(*machines):
    """What each process sees, with a letter for each GPU's UUID."""
    return [list(enumerate(uuids)) for uuids in machines]


@pytest.mark.parametrize(
    ("visible", "shares"),
    [
        (seeing("abcd", "abcd"), [[0, 1], [2, 3]]),
        (seeing("abcd", "efgh"), [[0, 1, 2, 3]] * 2),
        (seeing("ab", "cd", "ab", "cd"), [[0], [0], [1], [1]]),
        (seeing("a", "b"), [[0], [0]]),
        (seeing("ab", "ba"), [[0], [0]]),
        (seeing("abc", "abc"), [[0], [1]]),
        (seeing("", ""), [[], []]),
    ],
    ids=["one machine", "a machine each", "two on each", "bound by Slurm", "reordered", "one over", "none"],
)
def test_no_two_processes_take_the_same_gpu(visible, shares):
    assert gpus.share_gpus(visible) == shares


def test_gpus_that_cannot_be_divided_are_refused():
    with pytest.raises(optisim.OptisimError, match="2 processes on one machine have 1 GPU between"):
        gpus.share_gpus(seeing("a", "a"))
    with pytest.raises(optisim.OptisimError, match="processes 0 and 1 see some of the same"):
        gpus.share_gpus(seeing("ab", "bc"))


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        ({}, [(0, "GPU-aa"), (1, "GPU-bb"), (2, "GPU-cc")]),
        ({"CUDA_VISIBLE_DEVICES": "2,GPU-a,-1,1"}, [(0, "GPU-cc"), (1, "GPU-aa")]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
        ({"CUDA_VISIBLE_DEVICES": "1,2", "JAX_LOCAL_DEVICE_IDS": "1"}, [(1, "GPU-cc")]),
    ],
)
def test_the_users_choice_of_gpus_is_kept(variables, visible, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: SimpleNamespace(stdout="GPU-aa\nGPU-bb\nGPU-cc\n"))
    monkeypatch.setattr(gpus, "entry_points", lambda group: [SimpleNamespace(name="xla_cuda12")])
    for platforms, expected in ((None, visible), ("cpu", [])):
        monkeypatch.setattr(gpus, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": platforms})))
        assert gpus.visible_gpus() == expected


@pytest.fixture
def launch(tmp_path_factory):
    """Starts processes on loopback, and gives each one's number and the coordinator to `words`.

    Their output goes to files. A pipe that nobody reads fills up and stops its process, and then the whole job.
    """
    started = []

    def start(words, ids, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        # JAX warns of any proxy setting, and gRPC would use it.
        env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
        env |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PLATFORMS": "cpu"} | variables
        for i in ids:
            logs = tmp_path_factory.mktemp("logs")
            with (logs / "out").open("w") as out, (logs / "err").open("w") as err:
                process = subprocess.Popen(
                    [sys.executable, *map(str, words(i, address))], stdout=out, stderr=err, env=env
                )
            process.out, process.err = (logs / "out").read_text, (logs / "err").read_text
            started.append(process)
        return started[-len(ids) :]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def job(launch):
    """Runs a command in two processes."""

    def start(*words, each=2, ids=(0, 1), **variables):
        command = ["-m", "optisim", *words, "--devices", each, "--processes", 2]
        return launch(lambda i, address: [*command, "--coordinator", address, "--process-id", i], ids, **variables)

    return start


PRELUDE = """
import ctypes, os, sys, time
import jax, numpy as np, optisim
from optisim import devices
from optisim.physics.sharding import split

me, size = int(sys.argv[1]), int(sys.argv[3])

def join():
    global total
    optisim.join_processes(sys.argv[2], size, me)
    optisim.use_devices(1)
    total = devices.spread(lambda ones: split(ones).sum())
"""


@pytest.fixture
def script(launch):
    """Runs a program in several processes."""

    def start(program, size=2, **variables):
        source = PRELUDE + textwrap.dedent(program)
        return launch(lambda i, address: ["-c", source, i, address, size], range(size), **variables)

    return start


def finished(processes, seconds=200):
    for process in processes:
        process.wait(seconds)
    return [(process.out(), process.err(), process.returncode) for process in processes]


def wait_for(text, process):
    until = time.monotonic() + 200
    while text not in process.err():
        assert process.poll() is None and time.monotonic() < until, process.err()
        time.sleep(0.005)


def assert_ends_with(message, process, seconds=20):
    ((_, err, status),) = finished([process], seconds)
    errors = [line for line in err.splitlines() if line.startswith("error: ")]
    assert status == 1 and len(errors) == 1 and message in errors[0], err
    assert "Traceback" not in err and "stack trace" not in err, err


@pytest.mark.slow
def test_a_killed_process_ends_its_partner_and_the_job_resumes(job, few_digits, tmp_path):
    words = ["train", "metasurface", "--data", few_digits, "--apertures", 64, "--image-side", 8, "--epochs", 12]
    words += ["--out", tmp_path / "run", "--resume"]
    cache_all = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = job(*words, each=1, **cache_all)
    wait_for("epoch 2/", first)
    second.kill()
    assert_ends_with("process 1 of 2 was lost", first)
    (out, err, status), (_, other_err, other_status) = finished(job(*words, each=1, **cache_all))
    assert (status, other_status) == (0, 0), err + other_err
    assert "epoch 12/" in err and "epoch 2/" not in err and "test accuracy" in out


@pytest.mark.slow
def test_cpu_processes_compile_for_themselves_though_the_cache_is_on(script, tmp_path):
    """Only some versions of JAX hang on a program that one process has loaded, so this checks that none looks."""
    program = """
        optisim.join_processes(sys.argv[2], size, me)
        jax.jit(lambda x: x + 1)(1)  # JAX has now settled on using the cache
        events = []
        jax.monitoring.register_event_listener(lambda name, **kwargs: events.append(name))
        optisim.use_devices(1)
        assert devices.spread(lambda ones: split(ones).max())(np.ones(2)) == 1
        assert not [name for name in events if name.endswith("use_cache")], events
    """
    cache_all = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for _, err, status in finished(script(program, **cache_all), 60):
        assert status == 0, err
    assert len(list(tmp_path.glob("*-cache"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("alone", [0, 1])
def test_a_partner_that_never_starts_ends_the_wait(job, alone, tmp_path):
    (process,) = job("train", "metasurface", "--out", tmp_path / "run", ids=[alone], OPTISIM_JOIN_SECONDS="2")
    assert_ends_with("did not all join", process, seconds=60)
    assert len(process.err().splitlines()) == 1 and not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("work", ["total(np.ones(3))", "time.sleep(100)"], ids=["computing", "busy"])
def test_every_survivor_names_the_lost_process(script, victim, work):
    processes = script(f"join(); print('joined', file=sys.stderr)\nwhile True: {work}", size=3)
    for process in processes:
        wait_for("joined", process)
    processes.pop(victim).kill()
    for process in processes:
        if victim == 0 and jax.__version_info__ < (0, 12):  # JAX may abort before the message is out
            assert process.wait(20) != 0
        else:
            assert_ends_with(f"process {victim} of 3 was lost", process)


@pytest.mark.slow
def test_a_slow_partner_is_waited_for(script):
    program = """
        join()
        def slow_to_compile(ones):
            if me:
                ctypes.PyDLL(None).sleep(35)  # holds the GIL, for longer than CPU collectives wait to connect
            return split(ones).sum()
        assert devices.spread(slow_to_compile)(np.ones(2)) == 2
        assert devices.processes_on_host() == 2
    """
    flags = "--xla_cpu_collective_timeout_seconds=5"
    for _, err, status in finished(script(program, XLA_FLAGS=flags)):
        assert status == 0, err


@pytest.mark.slow
def test_a_failure_in_one_process_reaches_the_other(script):
    program = """
        join()
        try:
            with devices.in_step():
                if me:
                    raise OSError("disk full")
                total(np.ones(2))
        except optisim.OptisimError as error:
            print("heard", error, total(np.ones(2)))
        if me:
            raise KeyError("a bug")
        total(np.ones(2))
    """
    (out, err, status), (other_out, other_err, other_status) = finished(script(program), 60)
    assert "heard process 1: disk full 2.0" in out and "heard process 1: disk full 2.0" in other_out
    assert (status, other_status) == (1, 1) and "process 1 ended before the others" in err and "a bug" in other_err


@pytest.mark.slow
def test_a_failure_inside_a_computation_leaves_none_waiting(script):
    program = """
        join()
        devices.FAILURE_SECONDS = 1
        def fail(results):
            raise MemoryError("out of memory")
        jax.block_until_ready = fail if me else lambda results: time.sleep(100)
        total(np.ones(2))
    """
    first, second = script(program)
    assert_ends_with("failed in process 1: out of memory", second, seconds=60)
    assert_ends_with("process 1 of 2 was lost", first)


@pytest.mark.slow
def test_joined_processes_tell_jax_their_own_gpus_and_compile_once(script):
    program = """
        devices.visible_gpus = lambda: list(enumerate("abcd"))
        join()
        print("GPUs", jax.config.values["jax_cuda_visible_devices"])
        events = []
        jax.monitoring.register_event_duration_secs_listener(lambda name, *args, **kwargs: events.append(name))
        ones = np.ones(2)
        total(ones), total(ones)
        assert sum("backend_compile" in name for name in events) == 1, events
    """
    for (out, err, status), share in zip(finished(script(program)), ["0,1", "2,3"], strict=True):
        assert status == 0 and f"GPUs {share}\n" in out, err


@pytest.mark.slow
def test_two_processes_write_one_run_and_resume_after_a_kill(job, few_digits, cli, tmp_path):
    words = ["train", "metasurface", "--data", few_digits, "--apertures", 256, "--detector-distance-um", 150]
    words += ["--image-side", 8, "--epochs", 12, "--learning-rate", 0.03, "--out"]
    first = job(*words, tmp_path / "shared")
    wait_for("epoch 2/", first[0])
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
