import json
import sys

import jax
import numpy as np
import pytest

import optisim
from optisim import LightFieldConfig

SMALL = {
    "image_side": 12,
    "epochs": 3,
    "batch_size": 50,
    "settings_per_epoch": 8,
    "frames_per_setting": 32,
    "validation_frames": 32,
}
DRIVER = '''
import numpy as np

class Rig:
    """Nearest-cell optics with shifted panels, the second mounted upside down, behind a mirrored camera."""

    input_shape = output_shape = (12, 12)
    control_shape = (2, 12, 12)
    frames = 0
    fail_after = np.inf

    def capture(self, inputs, controls):
        assert 0 <= min(inputs.min(), controls.min()) and max(inputs.max(), controls.max()) <= 1
        if Rig.frames >= Rig.fail_after:
            raise TimeoutError("no answer from the camera")
        Rig.frames += len(inputs)
        iy, ix, oy, ox = np.indices((12,) * 4)
        rays = 1 / (1 + ((oy - iy) ** 2 + (ox - ix) ** 2) / 135) ** 2
        for cells, t, shift in ((controls[0], 1 / 3, 2), (controls[1, ::-1, ::-1], 2 / 3, -1)):
            y, x = (np.clip(np.rint(i + t * (o - i) + shift), 0, 11).astype(int) for i, o in ((iy, oy), (ix, ox)))
            rays = rays * np.sin(np.pi / 2 * cells[y, x]) ** 2
        return np.clip(np.tensordot(inputs, rays, 2) / 30, 0, 1)[:, :, ::-1]
'''


def flags(**settings):
    return [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), value)]


@pytest.mark.slow
def test_a_users_rig_is_learnt_and_a_failure_costs_no_capture(few_digits, cli, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "my_bench.py").write_text(DRIVER)
    from my_bench import Rig

    train = ["train", "lightfield", "--hardware", "my_bench:Rig", *flags(data=few_digits, **SMALL)]
    cli(*train, "--out", "whole")
    whole, taken = json.loads((tmp_path / "whole/metrics.json").read_text()), Rig.frames
    assert whole["test_accuracy"] > 0.6
    assert abs(whole["test_accuracy"] - whole["surrogate_accuracy"]) < 0.1
    assert (whole["captures"] + whole["test_captures"], whole["test_captures"]) == (taken, 200)

    Rig.frames, Rig.fail_after = 0, 900
    assert "TimeoutError: no answer from the camera" in refused(*train, "--out", "broken")
    Rig.fail_after = np.inf
    assert "pass --hardware" in refused("train", "lightfield", "--out", "broken", "--resume")
    cli(*train, "--out", "broken", "--resume")
    assert Rig.frames == taken
    assert jax.tree.all(
        jax.tree.map(np.array_equal, optisim.load_run("whole").params, optisim.load_run("broken").params)
    )
    assert (tmp_path / "whole/history.json").read_text() == (tmp_path / "broken/history.json").read_text()

    assert "pass --hardware again" in refused("evaluate", "whole")
    assert json.loads(cli("evaluate", "whole", "--hardware", "my_bench:Rig", "--json")) == whole
    assert "input_shape is (12, 12)" in refused(*train, "--image-side", 16, "--out", "other")


@pytest.mark.slow
def test_functional_learning_beats_deploying_the_ideal_design_by_a_wide_margin(few_digits, tmp_path):
    config = LightFieldConfig.preset(data=few_digits, image_side=12, epochs=30, batch_size=50)
    ideal = optisim.train(config, tmp_path / "ideal", pictures=False)
    learnt = optisim.train(
        config.replace(**SMALL, severity=2.0), tmp_path / "rig", hardware="simulated", pictures=False
    )
    assert ideal.metrics["test_accuracy"] > 0.7
    assert learnt.metrics["test_accuracy"] > learnt.accuracy_of(ideal.params) + 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "cosine"),
    [({"layers": 2, "fine_tune_frames": 256}, 0.9), ({"array": "uniform"}, 0.7), ({"surrogate": "fnn"}, 0.5)],
)
def test_surrogates_learn_the_simulated_rigs_gradient(few_digits, tmp_path, design, cosine):
    config = LightFieldConfig.preset(data=few_digits, hardware="simulated", **SMALL, **design)
    metrics = optisim.train(config, tmp_path / "run").metrics
    assert metrics["gradient_cosine_at_start"] > cosine
    assert metrics["test_accuracy"] > 0.5
    assert metrics["test_captures"] == 200 * config.layers
