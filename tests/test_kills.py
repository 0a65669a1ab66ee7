"""A hundred seeded kills and races end with an unbroken run's parameters and captures."""

import multiprocessing
import shutil
import signal

import attempts
import jax
import numpy as np
import pytest

import optisim

pytestmark = pytest.mark.slow

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["optisim", "attempts"])
KILLS = 4  # and then a race, for each of 20 seeds


def exits(count, config, folder, **options):
    folder.mkdir(exist_ok=True)
    options |= {"barrier": PROCESSES.Barrier(count), "cache": jax.config.jax_compilation_cache_dir}
    started = [PROCESSES.Process(target=attempts.attempt, args=(config, folder), kwargs=options) for _ in range(count)]
    for process in started:
        process.start()
    for process in started:
        process.join(200)
        process.kill()
    return sorted(process.exitcode for process in started)


def phases(run):
    return np.load(run / "params.npz")["phase_rad"]


def captures(run):
    return {path.name: dict(np.load(path)) for path in (run / "captures").glob("*.npz")}


@pytest.fixture(scope="module")
def unbroken(digits, tmp_path_factory):
    """An old run, and unbroken runs that replace it in the simulator and on a rig."""
    folder = tmp_path_factory.mktemp("unbroken")
    np.savez(folder / "d.npz", **{name: array[:60] for name, array in digits.items()})
    assert exits(1, attempts.config(folder / "d.npz", seed=1), folder / "old", out="run") == [0]
    for on_rig in (False, True):
        home = shutil.copytree(folder / "old", folder / str(on_rig))
        rig = attempts.Rig(home / "calls") if on_rig else None
        assert exits(1, attempts.config(folder / "d.npz", on_rig), home, out="run", hardware=rig, overwrite=True) == [0]
    return folder


@pytest.mark.parametrize("seed", range(12))
def test_kills_and_a_race_lose_nothing(unbroken, tmp_path, seed):
    rng, on_rig, replacing = np.random.default_rng(seed), seed % 4 == 3, seed % 3 > 0
    config, whole, run = attempts.config(unbroken / "d.npz", on_rig), unbroken / str(on_rig), tmp_path / "run"
    options = {"out": "run", "hardware": attempts.Rig(tmp_path / "calls") if on_rig else None}
    old, new, changes = phases(unbroken / "old/run"), phases(whole / "run"), int((whole / "changes").read_text())
    if replacing:
        shutil.copytree(unbroken / "old/run", run)
        (run / "checkpoint/notes.txt").write_text("mine")

    def how():
        """As a user would: overwrite until the new run has begun, and then resume it."""
        begun = (
            (run / ".replacement/config.toml").exists() or optisim.load_run(run).config.seed == 0 if replacing else 1
        )
        return {"resume": True} if begun else {"overwrite": True}

    kills, most = 0, changes
    while kills < KILLS:
        before = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-before"))
        (status,) = exits(1, config, tmp_path, kill_at=int(rng.integers(most)), **options, **how())
        if status == 0:  # it finished first, so go back and kill it sooner
            most = int((tmp_path / "changes").read_text())
            shutil.rmtree(tmp_path)
            shutil.copytree(before, tmp_path)
        shutil.rmtree(before)
        assert status in (0, -signal.SIGKILL), (tmp_path / "refusal").read_text()
        kills += status != 0
        if replacing:
            assert any(np.array_equal(optisim.load_run(run).params["phase_rad"], one) for one in (old, new))

    if exits(2, config, tmp_path, **options, **how()) != [0, 0]:
        assert "another process" in (tmp_path / "refusal").read_text()
    np.testing.assert_array_equal(phases(run), new)
    assert (run / "history.json").read_text() == (whole / "run/history.json").read_text()
    assert not replacing or (run / "checkpoint/notes.txt").read_text() == "mine"
    np.testing.assert_equal(captures(run), captures(whole / "run"))
    if on_rig:
        taken, needed = (len((folder / "calls").read_text().split()) for folder in (tmp_path, whole))
        assert needed <= taken <= needed + KILLS


def test_processes_without_an_out_get_a_folder_each(unbroken, tmp_path):
    assert exits(3, attempts.config(unbroken / "d.npz"), tmp_path) == [0, 0, 0]
    for name in ("metasurface", "metasurface-2", "metasurface-3"):
        np.testing.assert_array_equal(phases(tmp_path / "runs" / name), phases(unbroken / "False/run"))
