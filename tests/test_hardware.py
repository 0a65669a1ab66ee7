from types import SimpleNamespace

import jax
import numpy as np
import pytest

import optisim
from optisim import LightFieldConfig, OptisimError
from optisim.hardware.camera import Camera
from optisim.hardware.protocol import Shapes
from optisim.physics.lightfield import Bench
from optisim.systems.lightfield.rig import FINE, LightFieldRig
from optisim.systems.lightfield.surrogates.alignment import bad_pixels
from optisim.systems.lightfield.surrogates.fnn import FnnSurrogate


def driver(capture, pixels=4):
    return SimpleNamespace(input_shape=(pixels,), control_shape=(2,), output_shape=(pixels,), capture=capture)


@pytest.mark.parametrize(
    ("capture", "message"),
    [
        (lambda x, c: x[:, :3], r"shape \(20, 3\) instead of \(20, 4\)"),
        (lambda x, c: x * np.nan, "NaN"),
        (lambda x, c: None, "shape"),
        (lambda x, c: 1 / 0, "raised ZeroDivisionError"),
        (lambda x, c: 0 * x, "went dark"),
    ],
)
def test_bad_frames_stop_the_run_and_are_not_kept(rng, tmp_path, capture, message):
    with pytest.raises(OptisimError, match=message):
        Camera(driver(capture), tmp_path).capture("a", rng.random((20, 4)), np.ones(2))
    assert not list(tmp_path.iterdir())


def test_a_dark_or_saturated_camera_is_reported_and_tried_again(rng, tmp_path):
    inputs, controls = rng.random((14, 400)), np.ones(2)
    for gain, message in ((0, "dark"), (100, "saturated")):
        rig = driver(lambda x, c, gain=gain: np.clip(gain * x + 0.01 * rng.random(x.shape), 0, 1), 400)
        with pytest.raises(OptisimError, match=message):
            Camera(rig, tmp_path).check_exposure(inputs, controls)
    camera = Camera(driver(lambda x, c: x, 400), tmp_path)
    camera.check_exposure(inputs, controls)
    assert camera.frames_taken() == 16
    camera.hardware.capture = lambda x, c: 0.003 * rng.random(x.shape)
    with pytest.raises(OptisimError, match="went dark"):
        camera.capture("later", rng.random((20, 400)), controls)


@pytest.mark.parametrize("size", [1, 2, 20])
@pytest.mark.parametrize("fault", ["frozen camera", "frozen display", "no light"])
def test_no_frame_from_after_a_fault_stays_among_the_captures(rng, tmp_path, size, fault):
    def capture(inputs, controls):
        for image in inputs:
            working = len(shown) < onset
            shown.append(image if working else shown[-1] * (fault != "no light"))
            noisy = 0.05 + 0.5 * shown[-1] + 0.001 * rng.normal(size=image.shape)
            given.append(noisy if working or fault != "frozen camera" else given[-1])
        return np.array(given[-len(inputs) :])

    for onset in range(56, 56 + size):
        shown, given, folder = [], [], tmp_path / str(onset) / "captures"
        camera = Camera(driver(capture, 50), folder)
        camera.check_exposure(rng.random((14, 50)), np.ones(2))
        with pytest.raises(OptisimError, match=r"repeats one frame|no longer follow|went dark"):
            for call in range(100):
                camera.capture(f"a{call}", rng.random((size, 50)), np.ones(2))
        kept = [np.load(path) for path in folder.glob("*.npz")]
        assert all(np.abs(one["frames"] - 0.05 - 0.5 * one["inputs"]).max() < 0.01 for one in kept)
        assert onset - size <= Camera(camera.hardware, folder).frames_taken() <= onset


def test_frames_that_repeat_for_a_while_are_refused_and_true_repeats_are_not(rng):
    def stuttering(inputs, controls):
        return inputs[np.where((np.arange(len(inputs)) > 4) & (np.arange(len(inputs)) < 9), 4, np.arange(len(inputs)))]

    inputs = rng.random((20, 50))
    with pytest.raises(OptisimError, match="one frame several times"):
        Camera(driver(stuttering, 50)).capture("a", inputs, np.ones(2))
    inputs[4:, 1:] = inputs[4, 1:]
    blind_to_one_pixel = Camera(driver(lambda x, c: x * (np.arange(50) > 0), 50))
    assert len(blind_to_one_pixel.capture("a", inputs, np.ones(2)).frames) == 20


def test_only_values_in_range_reach_the_driver_which_cannot_alter_the_record():
    def capture(inputs, controls):
        inputs *= controls.max()
        return inputs

    camera = Camera(driver(capture))
    assert camera.capture("a", [[-1, 0.5, 2, 1]], [7, 0]).frames.tolist() == [[0, 0.5, 1, 1]]
    assert camera.capture("b", [[1, 1, 1, 1]], [0.5, 0]).inputs.tolist() == [[1, 1, 1, 1]]
    with pytest.raises(OptisimError, match="were not sent"):
        camera.capture("c", [[np.nan] * 4], [0, 0])


def test_the_quad_tree_finds_the_cells_that_rays_cross_and_the_papers_cnn_runs():
    rig = LightFieldRig(Bench(side=16), Shapes((16, 16), (2, 16, 16), (16, 16)), severity=2.0)
    camera, fnn = Camera(rig), FnnSurrogate(16, 1, 2, depth=5, width=64)
    capture = camera.capture("a", np.full((2, 16, 16), 0.2), np.full((2, 16, 16), 0.5))
    z, tables = fnn.start(jax.random.key(0), camera, [capture])
    finest, fine_point = tables["levels"][0], np.divmod(np.asarray(rig.faults["crossing"]), FINE * 18)
    crossing = (np.stack(fine_point, axis=1) + 0.5) / FINE - 1.5
    inside = (np.asarray(finest["kept"]) > 0) & (np.abs(crossing - 7.5) < 7.5).all(axis=1)
    assert np.abs(np.stack(np.divmod(finest["cell"], 16), axis=1) - crossing).max(axis=1)[inside].mean() < 0.5
    assert z[0]["ResidualCnn_0"]["Conv_3"]["kernel"].shape == (3, 3, 64, 64)
    assert jax.jit(fnn)(z, tables, *capture[:2]).mean() == pytest.approx(capture.frames.mean(), rel=0.6)


@pytest.mark.parametrize("method", ["ideal", "calibrated", "finite-difference", "genetic", "physics-aware", "spsa"])
def test_baselines_stay_within_the_budget_and_are_measured_on_the_rig(few_digits, tmp_path, method):
    config = LightFieldConfig.preset(
        data=few_digits,
        hardware="simulated",
        method=method,
        image_side=8,
        epochs=3,
        **({} if method == "ideal" else {"captures": 600, "control_steps": 10}),
    )
    run = optisim.train(config, tmp_path / "run", pictures=method == "ideal")
    assert (0 if method == "ideal" else 500) < run.metrics["captures"] <= 600
    assert optisim.load_run(run.path).evaluate()["test_accuracy"] == run.metrics["test_accuracy"]


def test_stuck_and_hot_pixels_are_found(rng):
    frames = 0.2 * rng.random((500, 8, 8))
    frames[:, 1, 2], frames[:, 5, 5] = 1, frames[:, 5, 5] + 0.4
    live, hot = bad_pixels(frames)
    assert (np.argwhere(live == 0).tolist(), np.argwhere(hot).tolist()) == ([[1, 2]], [[1, 2], [5, 5]])
    assert hot[5, 5] == pytest.approx(0.4, abs=0.01)
