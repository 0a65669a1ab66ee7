import csv
import json
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import optisim
from optisim import OptisimError
from optisim.learning.checkpoint import Checkpoints
from optisim.learning.loop import Problem, Training
from optisim.learning.together import solve_together
from optisim.studies.sweeps.grid import folder_name, read_grid
from optisim.studies.sweeps.results import Outcome, SweepResults
from optisim.studies.sweeps.scaling import fit_scaling_law

SIZES = np.array([100.0, 400, 1600, 6400, 25600])


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_sweep_matches_single_runs_outlives_failures_and_resumes(few_digits, refused, capsys, tmp_path):
    text = """
        system = "metasurface"
        image_side = 8
        apertures = 256
        source_width = 0
        point_apertures = true
        point_detectors = true
        epochs = 2
        pictures = false
        [grid]
        design = [
            { name = "=near", detector_distance_um = 100, logit_scale = 10 },
            { name = "far", detector_distance_um = 200, learning_rate = 0.1 },
            { name = "impossible", pitch_um = -1 },
            { name = "diverging", logit_scale = 1e39 },
        ]
        seed = [0, 1]
    """
    file, out = tmp_path / "grid.toml", tmp_path / "out"
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    data = shutil.copy(few_digits, tmp_path / "digits.npz")
    with np.errstate(over="ignore"):
        assert optisim.cli.main(["sweep", str(file), "--data", str(data), "--out", str(out)]) == 1
    assert "4 of 8 points failed" in capsys.readouterr().err
    rows = rows_of(out / "sweep.csv")
    assert [row["status"] for row in rows] == 4 * ["finished"] + 4 * ["failed"]
    assert rows[0]["design"] == "'=near" and "must be positive" in rows[4]["error"] and "diverged" in rows[6]["error"]
    with Image.open(out / "accuracy_against_design.png") as picture:
        assert np.asarray(picture).std() > 10

    grid = tomllib.loads(text)
    grid["grid"] = {"design": grid["grid"]["design"][:2], "seed": [1, 2]}
    found = optisim.sweep(grid, out, data=data)
    said = capsys.readouterr().err
    assert said.count("has already finished") == 2 and "2 points train" in said and not found.failed
    assert found.rows[0]["wall_seconds"] == float(rows[1]["wall_seconds"])
    swept = optisim.load_run(found.outcomes[3].run)
    alone = optisim.train(swept.config, tmp_path / "alone")
    np.testing.assert_allclose(swept.params["phase_rad"], alone.params["phase_rad"], atol=2e-3)
    assert swept.evaluate() == swept.metrics
    assert "not a sweep's folder" in refused("sweep", file, "--out", alone.path)

    np.savez(data, **{name: array[::-1] for name, array in np.load(few_digits).items()})
    stale = optisim.sweep(grid, out, data=data)
    assert len(stale.failed) == 4 and "has changed" in stale.failed[0].error and not list(out.glob("*.png"))


@pytest.mark.parametrize("vmap", [True, False])
def test_points_solved_together_end_as_they_do_alone(vmap, rng, tmp_path):
    def loss(weight, tables, batch, step):
        error = jnp.mean((batch @ weight * tables["own"] - tables["shared"]) ** 2)
        return error, jnp.sin(50 * error)

    data = rng.normal(size=(40, 3)).astype(np.float32)
    problems = [
        Problem(
            loss,
            jnp.full(3, 1.0 + seed),
            data,
            Training(seed=seed, epochs=5, batch_size=8, learning_rate=0.02 * (1 + seed), schedule="halving"),
            lambda weight: {},
            {"own": jnp.asarray(1.0 + seed), "shared": jnp.asarray(0.5)},
        )
        for seed in range(3)
    ]
    saved = [Checkpoints(tmp_path / str(seed)) for seed in range(3)]
    # One of them was stopped after two epochs.
    epochs = iter(range(2))
    with pytest.raises(StopIteration):
        replace(problems[1], validate=lambda weight: {"epoch": next(epochs)}).solve(saved[1])
    solve_together(problems, saved, vmap)
    for problem, checkpoints in zip(problems, saved, strict=True):
        assert len(checkpoints.histories["train"]) == 5
        np.testing.assert_allclose(problem.solve(checkpoints), problem.solve(Checkpoints()), rtol=1e-5)


@pytest.mark.parametrize("b", [0.5, 1.0])
def test_the_scaling_law_is_recovered_and_its_interval_covers_the_truth(b, rng):
    truth = 0.05 + 0.15 * (SIZES / 100) ** -b
    exact = fit_scaling_law([(SIZES, truth)])
    assert (exact.floor.value, exact.a.value, exact.b.value) == pytest.approx((0.05, 0.15 * 100**b, b), rel=1e-3)
    assert np.isnan(exact.b.low)
    laws = [fit_scaling_law([(SIZES, truth * rng.normal(1, 0.01, 5)) for _ in range(3)]) for _ in range(40)]
    assert sum(law.b.low < b < law.b.high for law in laws) >= 34
    assert np.median([law.b.high - law.b.low for law in laws]) < 0.2


def test_the_results_say_for_each_curve_whether_b_is_one(tmp_path):
    axes = {"apertures": SIZES.astype(int).tolist(), "detection": ["direct", "differential"], "seed": [0, 1, 2]}
    grid, outcomes = read_grid({"system": "metasurface", "scaling_law": "apertures", "grid": axes}, {}), []
    for point in grid.points():
        size, detection, seed = point.labels.values()
        b = {"direct": 1.0, "differential": 0.6}[detection] + 0.01 * (seed - 1)
        made_up = dict.fromkeys(("test_accuracy", "validation_accuracy"), 0.95 - 0.15 * (size / 100) ** -b)
        outcomes.append(Outcome(point, None, made_up, ""))
    results = SweepResults(grid, outcomes, tmp_path)
    results.save()
    direct, differential = results.report().splitlines()[-2:]
    assert "1.00 (0.98 to 1.02)" in direct and "within the interval" in direct and "| no " in differential
    assert float(rows_of(tmp_path / "scaling_law.csv")[1]["b"]) == pytest.approx(0.6, abs=1e-3)
    assert (tmp_path / "scaling_law.png").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a system"),
        ("[grid]\napertuers = [1]", "did you mean 'apertures'"),
        ("epoch = 1\n[grid]\nseed = [1]", "did you mean 'epochs'"),
        ("[grid]\nseed = 1", "must be a list"),
        ("[grid]\nseed = [1, 1]", "twice"),
        ("[grid]\nseed = [1]\nother = [{ seed = 2 }]", "set twice"),
        ("skip = [{ seed = 3 }]\n[grid]\nseed = [1]", "unknown seed to skip"),
        ("scaling_law = 'pairs'\n[grid]\nseed = [1]", "axis of positive numbers"),
        (f"[grid]\nseed = {list(range(200))}\nepochs = {list(range(200))}", "at most 10,000"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_sweep_files_are_refused_before_anything_is_written(refused, tmp_path, text, message):
    (tmp_path / "grid.toml").write_text('system = "metasurface"\n' + text)
    assert message in refused("sweep", tmp_path / "grid.toml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_sweep_file_never_causes_an_import(tmp_path):
    found = optisim.sweep({"system": "lightfield", "grid": {"hardware": ["this:s"]}}, tmp_path)
    assert "only imported when you pass --hardware" in found.failed[0].error


VALUES = st.recursive(
    st.one_of(st.integers(-2, 5), st.floats(), st.booleans(), st.text(max_size=6)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "seed", "epochs"]), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(["seed", "data", "../x"]), st.lists(VALUES, max_size=3)), VALUES | st.just([]))
def test_any_grid_is_refused_or_gives_plain_folder_names(axes, skip):
    try:
        grid = read_grid({"system": "percolation", "grid": axes, "skip": skip}, {})
        names = [folder_name(point, grid.config(point)) for point in grid.points()]
    except OptisimError as error:
        assert str(error)
    else:
        assert all(Path(name).name == name and json.dumps(name) == f'"{name}"' for name in names)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("benchmarks/sweeps/*.toml")), ids=lambda p: p.stem
)
def test_every_point_of_a_shipped_sweep_is_a_valid_design(path):
    grid = read_grid(tomllib.loads(path.read_text(encoding="utf-8")), {})
    configs = [grid.config(point) for point in grid.points()]
    for config in configs:
        config.check_effects()
    assert len(set(configs)) == len(configs) > 5
