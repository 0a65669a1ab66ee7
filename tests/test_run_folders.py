"""Nothing of the user's, and no finished run, is lost."""

import errno
import fcntl
import json
import shutil
import subprocess
import sys

import attempts
import numpy as np
import pytest
from saved_data import write_pictures

import optisim
from optisim import OptisimError
from optisim.output.ledger import Ledger
from optisim.runs import claim
from optisim.runs.folder import RunFolder


@pytest.fixture(scope="module")
def trained(few_digits, tmp_path_factory):
    return optisim.train(attempts.config(few_digits), tmp_path_factory.mktemp("runs") / "run", pictures=False)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.path, tmp_path / "run")


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".replacement" not in path.parts
    }


def test_a_folder_is_claimed_before_the_slow_work(few_digits, tmp_path, monkeypatch):
    class SlowToStart(attempts.Rig):
        @property
        def input_shape(self):
            with pytest.raises(OptisimError, match="another process"):
                optisim.train(config, "runs/metasurface")
            assert claim.new_folder("metasurface").name != "metasurface"
            return (5, 5)

    monkeypatch.chdir(tmp_path)
    config = attempts.config(few_digits)
    with pytest.raises(OptisimError, match="input_shape"):
        optisim.train(config, hardware=SlowToStart())
    assert not (tmp_path / "runs/metasurface").exists()


def test_overwriting_deletes_only_what_optisim_wrote(trained, run):
    mine = [
        run / name for name in ("captures/dark.tif", "captures/dark_1.npz", "checkpoint/notes.txt", "phase_map.png")
    ]
    (run / "captures").mkdir()
    for path in mine:
        path.write_text("mine")
    shutil.copy(run / "checkpoint/train.npz", run / "checkpoint/best.npz")
    Ledger(run).write(run / "checkpoint/older-stage.npz", b"optisim's")
    new = optisim.train(trained.config.replace(seed=1), run, overwrite=True)
    assert all(path.read_text() == "mine" for path in mine) and "phase_map-2" in new.pictures
    assert sorted(path.name for path in (run / "checkpoint").iterdir()) == ["best.npz", "notes.txt", "train.npz"]
    assert optisim.load_run(run).config.seed == 1 and not (run / ".replacement").exists()


def test_the_old_run_outlives_a_replacement_that_fails(trained, run, few_digits, cli, tmp_path):
    before, dark = contents(run), attempts.Rig()
    dark.mixing *= 0
    with pytest.raises(OptisimError, match="dark"):
        optisim.train(attempts.config(few_digits, on_rig=True), run, hardware=dark, overwrite=True)
    with pytest.raises(OptisimError, match="diverged"), np.errstate(over="ignore"):
        optisim.train(trained.config.replace(logit_scale=1e39), run, overwrite=True)
    (run / "captures").symlink_to(tmp_path)
    with pytest.raises(OptisimError, match="is a link"):
        optisim.train(trained.config, run, overwrite=True)
    (run / "captures").unlink()
    assert contents(run) == before
    assert optisim.train(trained.config, run, resume=True).metrics == trained.metrics


def test_a_ledger_from_elsewhere_reaches_nothing_outside_its_folder(tmp_path):
    (tmp_path / "private").write_text("mine")
    (folder := tmp_path / "run").mkdir()
    (folder / "link").symlink_to(tmp_path / "private")
    for name in ("../private", "link"):
        Ledger(folder).enter(folder / name, b"mine")
    assert Ledger(folder).files() == []


def test_a_lease_stands_in_where_there_is_no_flock(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOLCK, "no locks available")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(claim, "LEASE_SECONDS", 0.5)
    folder = RunFolder(tmp_path / "run")
    with folder.claimed(), pytest.raises(OptisimError, match="another process"), folder.claimed():
        pass
    folder.path.mkdir(exist_ok=True)
    killed = (
        f"import filelock, os; lease = filelock.SoftFileLease({str(folder.path / '.lock-lease')!r}, lease_duration=0.5)"
    )
    subprocess.run([sys.executable, "-c", f"{killed}; lease.acquire(); os._exit(1)"])
    assert (folder.path / ".lock-lease").exists()
    with folder.claimed():
        (folder.path / "work").touch()


def test_each_tolerance_study_knows_its_data_and_none_is_lost(run, small, cli, refused, tmp_path):
    def study(*words):
        cli("tolerance", run, "--images", 50, "--only", *words)

    np.savez(other := tmp_path / "other.npz", x=small["x_test"], y=small["y_test"])
    study("phase_levels", "thickness_error_rad", "--draws", 2)
    first = (run / "tolerance.csv").read_text().splitlines()
    study("phase_levels", "--data", other)
    assert (run / "tolerance.csv").read_text().splitlines() == first
    assert "other.npz" in next(run.glob("tolerance-other-*.csv")).read_text()
    study("phase_levels", "--draws", 3)
    kept = [
        *(run / "tolerance.csv").read_text().splitlines(),
        *(run / "tolerance-earlier.csv").read_text().splitlines(),
    ]
    assert set(first) < set(kept) and len(kept) == len(first) + 8
    assert "saved them, on few.npz" in optisim.write_report(run, tmp_path / "page.html").read_text(encoding="utf-8")

    (mine := tmp_path / "mine").mkdir()
    for name in ("tolerance.csv", "sweep.json"):
        (mine / name).write_text('{"files": []}')
    (tmp_path / "grid.toml").write_text('system = "metasurface"\n[grid]\nseed = [0]')
    assert "not as optisim wrote it" in refused("tolerance", run, "--out", mine)
    assert "not a sweep's folder" in refused("sweep", tmp_path / "grid.toml", "--out", mine)
    assert [path.read_text() for path in mine.iterdir()] == ['{"files": []}'] * 2


def test_an_edited_config_is_named_and_imperfections_are_flags(trained, run, cli, refused):
    rounded = json.loads(cli("evaluate", run, "--json", "--phase-levels", 2))
    assert rounded["test_accuracy"] == trained.accuracy_of(trained.export(run / "two.npz", levels=2))
    assert rounded["test_accuracy"] != trained.metrics["test_accuracy"]
    assert "no effect unless photons" in refused("evaluate", run, "--dark-e", 3)
    assert "unknown imperfection of metasurface runs" in refused("evaluate", run, "--drive-bits", 3)
    assert "at most" in refused("export", run, "--to", run / "a.csv", "--levels", 10**12)
    assert "part of the run" in refused("export", run, "--to", run / "checkpoint/train.npz", "--overwrite")
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("apertures = 16", "apertures = 25"))
    for command in (["evaluate"], ["report", "--to", run / "r.html"]):
        assert "was edited: it has apertures = 25, and the run was trained with 16" in refused(*command, run)


def test_training_images_are_known_wherever_they_are(digits, cli, refused, capsys, tmp_path):
    images, labels = digits["x_train"][:100], digits["y_train"][:100]
    pictures = write_pictures(tmp_path / "pics", images, labels)
    run = optisim.train(attempts.config(pictures), tmp_path / "run", pictures=False)
    said, held_out = capsys.readouterr().err, run.test_split()
    assert "72 to train, 8 to validate and 20 to test, of 4×4 grey pixels; full light is 255" in said
    assert "10 classes: 0 (13), 1 (14), 2 (6)" in said

    moved = pictures.rename(tmp_path / "moved")
    (run.path / "metrics.json").unlink()
    cli("train", "metasurface", "--out", run.path, "--resume", "--data", moved, "--no-pictures")
    assert optisim.load_run(run.path).evaluate()["test_accuracy"] == run.metrics["test_accuracy"]
    np.savez(tmp_path / "floats.npz", x=images[::-1] / 255, y=labels[::-1])
    assert run.test_split(tmp_path / "floats.npz").fingerprint() == held_out.fingerprint()
    (moved / "5/0.png").unlink()
    assert set(run.test_split(moved).image_hashes()) <= set(held_out.image_hashes())
    assert "is not the data" in refused("train", "metasurface", "--out", run.path, "--resume", "--data", "mnist-sample")


def test_uneven_classes_show_their_balanced_accuracy_and_can_be_weighed(digits, cli, refused, tmp_path):
    names = {4: "common", 9: "rare\tone"}
    keep = np.r_[np.flatnonzero(digits["y_train"] == 4), np.flatnonzero(digits["y_train"] == 9)[:60]]
    np.savez(tmp_path / "d.npz", x=digits["x_train"][keep], y=[names[label] for label in digits["y_train"][keep]])
    config = attempts.config(tmp_path / "d.npz", image_side=8, apertures=64, logit_scale=5.0)
    plain, weighed = (
        optisim.train(config.replace(balance_classes=on), tmp_path / str(on), pictures=False) for on in (False, True)
    )
    test = plain.test_split()
    right = np.array(plain.predict(test.inputs)) == np.take(list(names.values()), test.targets)
    by_class = [right[test.targets == label].mean() for label in (0, 1)]
    assert plain.metrics["test_balanced_accuracy"] == pytest.approx(np.mean(by_class))
    assert f"test accuracy on rare\\tone: {by_class[1]:.2%}" in cli("evaluate", plain.path)
    assert weighed.metrics["test_class_accuracy"]["rare\tone"] > by_class[1] + 0.2
    assert "a weight for each" in refused("train", "metasurface", "--class-weights", 1, 2, "--out", tmp_path / "no")


def test_negatives_are_named_and_can_be_inverted(trained, small, cli, refused, tmp_path):
    write_pictures(tmp_path, [small["x_test"][0], 255 - small["x_test"][0]], ["light", "ink"], "{label}.png")
    assert "dark on a light background" in refused("predict", trained.path, tmp_path / "ink.png")
    np.testing.assert_allclose(
        trained.scores(tmp_path / "ink.png", invert=True), trained.scores(tmp_path / "light.png"), atol=1e-5
    )
    assert cli("predict", trained.path, tmp_path / "ink.png", "--no-invert").count("\t") == 1
    np.savez(tmp_path / "ink.npz", x=255 - small["x_test"], y=small["y_test"])
    assert "--invert" in refused("evaluate", trained.path, "--data", tmp_path / "ink.npz")


class Freezing(attempts.Rig):
    """After so many frames it repeats the last."""

    def __init__(self, after):
        super().__init__()
        self.after, self.given = after, []

    def capture(self, inputs, controls):
        for frame in super().capture(inputs, controls):
            self.given.append(frame if len(self.given) < self.after else self.given[-1])
        return np.array(self.given[-len(inputs) :])


@pytest.mark.slow
def test_a_camera_that_freezes_stops_the_run_which_resumes_from_the_last_good_capture(few_digits, tmp_path):
    config = attempts.config(few_digits, on_rig=True, epochs=2)
    whole = optisim.train(config, tmp_path / "whole", hardware=Freezing(np.inf), pictures=False)
    with pytest.raises(OptisimError, match="repeats one frame"):
        optisim.train(config, tmp_path / "run", hardware=Freezing(66), pictures=False)
    resumed = optisim.train(config, tmp_path / "run", hardware=Freezing(np.inf), resume=True, pictures=False)
    np.testing.assert_array_equal(resumed.params["phase_rad"], whole.params["phase_rad"])
    assert resumed.metrics["test_accuracy"] == whole.metrics["test_accuracy"]
