import numpy as np
import pytest
from PIL import Image
from systems import first_problem

import optisim
from optisim import LightFieldConfig, OptisimError
from optisim.data.depth import synthetic_scenes
from optisim.learning.checkpoint import Checkpoints
from optisim.tasks import Depth

SMALL = {"image_side": 12, "epochs": 10, "batch_size": 50}


@pytest.mark.parametrize(
    "design", [{"dead_fraction": 0.3}, pytest.param({"array": "uniform", "layers": 2}, marks=pytest.mark.slow)]
)
def test_arrays_learn_and_open_again(few_digits, tmp_path, design):
    # The loss jumps when the layout turns one-hot, 70% of the way through. Ten epochs end before it has settled,
    # where one rounding error moves the accuracy between 0.66 and 0.755.
    config = LightFieldConfig.preset(data=few_digits, **SMALL, **design).replace(epochs=30)
    run = optisim.train(config, tmp_path / "run")
    assert run.metrics["test_accuracy"] > 0.7
    assert optisim.load_run(run.path).evaluate() == run.metrics
    controls = run.params["controls"]
    assert 0 <= controls.min() <= controls.max() <= 1
    assert np.mean(controls == 1) >= 0.99 * design.get("dead_fraction", 0)
    run.export(tmp_path / "design.npz")
    with np.load(tmp_path / "design.npz") as design_file:
        assert design_file["class_of_pixel"].shape == (12, 12)
    test = run.test_split()
    np.testing.assert_allclose(run.scores(test.inputs[:1]), run.scores(test.inputs)[:1], atol=1e-4)


@pytest.mark.slow
def test_a_users_positions_travel_with_the_run_and_recognition_names_its_class(few_digits, rng, cli, refused, tmp_path):
    positions = rng.uniform([-4e4, -4e4, 2e4], [4e4, 4e4, 7e4], (200, 3))
    flags = ["train", "lightfield", "--data", few_digits, "--image-side", 12, "--epochs", 20, "--out", tmp_path / "run"]
    flags += ["--array", "custom", "--positions", tmp_path / "p.npy", "--task", "recognise", "--target-class"]
    np.save(tmp_path / "p.npy", positions / 1000)
    assert "in µm" in refused(*flags, 1)
    np.save(tmp_path / "p.npy", positions)
    assert "unknown target_class" in refused(*flags, "one")
    cli(*flags, 1)
    (tmp_path / "p.npy").unlink()
    run = optisim.load_run(tmp_path / "run")
    assert run.evaluate()["test_balanced_accuracy"] > 0.9
    assert set(run.predict(run.test_split().inputs)) == {"1", "not 1"}


@pytest.mark.slow
def test_depth_in_colour_beats_the_mean_map(tmp_path):
    np.savez(tmp_path / "pairs.npz", **dict(zip(("images", "depths"), synthetic_scenes(600, 0, 8), strict=True)))
    config = LightFieldConfig.preset("depth", data=tmp_path / "pairs.npz", image_side=8, layers=2, epochs=40)
    run = optisim.train(config, tmp_path / "run")
    assert run.metrics["test_depth_error"] < 0.7 * run.metrics["mean_map_depth_error"]
    assert optisim.load_run(run.path).evaluate() == run.metrics


def test_pinholes_frozen_controls_and_a_random_layout_stay_as_they_start(few_digits):
    config = LightFieldConfig.preset(data=few_digits, **SMALL, start_open=0.2, freeze_controls=True, train_layout=False)
    problem = first_problem(config.replace(epochs=1))
    start, end = problem.params, problem.solve(Checkpoints())
    assert np.mean(start["controls"] > 0.5) == pytest.approx(0.2, abs=0.06)
    assert [name for name in start if not np.array_equal(start[name], end[name])] == ["input_gain", "output_gain"]


def test_the_rgbd_layout_is_read_and_missing_depth_counts_for_nothing(tmp_path):
    folder = tmp_path / "coffee_mug" / "coffee_mug_1"
    folder.mkdir(parents=True)
    depth = np.full((16, 12), 700, np.uint16)
    depth[::2], depth[:4] = 0, 0
    for i in range(10):
        picture = Image.new("RGB", (12, 16), (255, 0, 51))
        picture.putpixel((11, 15), (0, 20 * i, 0))
        picture.save(folder / f"mug_{i}_crop.png")
        Image.fromarray(depth).save(folder / f"mug_{i}_depthcrop.PNG")
        Image.new("L", (12, 16)).save(folder / f"mug_{i}_maskcrop.png")
    data = optisim.load_dataset(tmp_path, image_side=4, colour=True, targets="depths")
    np.testing.assert_allclose(data.test.targets[0], [[0] * 4] + [[700] * 4] * 3, rtol=1e-5)
    np.testing.assert_allclose(data.test.inputs[0, 0, 0], [1, 0, 0.2], atol=1e-6)
    assert Depth().metrics(np.full((4, 4), 770.0), data.test.targets[0]) == pytest.approx(
        {"depth_error": 0.01, "accuracy": 1}, rel=1e-3
    )
    (folder / "mug_3_depthcrop.PNG").unlink()
    with pytest.raises(OptisimError, match=r"mug_3_crop\.png has no matching"):
        optisim.load_dataset(tmp_path, image_side=4, targets="depths")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--image-side", 2000], "GB of memory"),
        (["--severity", 2], "no effect"),
        (["--task", "depth"], "no depth maps"),
        (["--hardware", "no_such_module:rig"], "No module named"),
        (["--hardware", "simulated", "--captures", 20], "captures"),
    ],
)
def test_bad_settings_are_refused(refused, tmp_path, flags, message):
    assert message in refused("train", "lightfield", "--out", tmp_path / "run", *flags)
    assert not list(tmp_path.iterdir())
