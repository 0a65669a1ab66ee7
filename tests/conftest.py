import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from jax._src import compiler

import optisim
from optisim.cli import main

settings.register_profile(
    "optisim", derandomize=True, database=None, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
settings.load_profile("optisim")
jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes many small objects, and recording where each came from is slow.
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory):
    """Many tests build the same small programs, and compiling is most of their time. All processes share them."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"
    for name, value in (
        ("jax_compilation_cache_dir", str(folder)),
        ("jax_persistent_cache_min_compile_time_secs", 0.05),
    ):
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="module", autouse=True)
def compile_quickly(request):
    """Optimising a tiny program takes longer than running it. Modules marked `optimised` compile as users do."""
    quickly, usual = not request.node.get_closest_marker("optimised"), compiler.get_compile_options
    jax.config.update("jax_disable_most_optimizations", quickly)

    def with_older_emitter(*args, **kwargs):
        options = usual(*args, **kwargs)
        options.env_option_overrides = [*options.env_option_overrides, ("xla_cpu_use_fusion_emitters", False)]
        return options

    with pytest.MonkeyPatch.context() as patch:
        # JAX 0.10 still has a code generator that takes a third of the time. XLA_FLAGS would set it for all modules.
        if quickly and jax.__version_info__ < (0, 11):
            patch.setattr(compiler, "get_compile_options", with_older_emitter)
        yield


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled program holds many memory maps, of which Linux allows a process 65,530."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def one_device():
    yield
    optisim.use_devices(1)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def digits():
    """The embedded sample as stored: bytes, with 6,000 training and 1,000 test images."""
    with np.load(optisim.data.__path__[0] + "/mnist_sample.npz") as archive:
        return dict(archive)


@pytest.fixture(scope="session")
def few_digits(digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "few.npz"
    np.savez(path, **{name: array[: 1000 if "train" in name else 200] for name, array in digits.items()})
    return path


@pytest.fixture
def small(digits):
    return {name: array[:60] for name, array in digits.items()}


@pytest.fixture
def clean(small, tmp_path_factory):
    np.savez(path := tmp_path_factory.mktemp("clean") / "clean.npz", **small)
    return optisim.load_dataset(path)


@pytest.fixture
def cli(capsys):
    """Run a command that must succeed, and return its standard output."""

    def run(*words):
        status = main([str(word) for word in words])
        captured = capsys.readouterr()
        assert status == 0, captured.err
        return captured.out

    return run


@pytest.fixture
def refused(capsys):
    """Run a command that must fail with a one-line message, and return the message."""

    def run(*words):
        assert main([str(word) for word in words]) == 1
        captured = capsys.readouterr()
        assert not captured.out
        assert captured.err.count("error:") == 1
        message = captured.err.splitlines()[-1]
        assert message.startswith("error: ")
        return message

    return run
