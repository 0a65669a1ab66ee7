"""The commands as a user runs them, on a small metasurface."""

import io
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image
from references import metasurface_intensity

import optisim
from optisim.cli import main
from optisim.runs.claim import latest_folder, new_folder
from optisim.runs.folder import RunFolder
from optisim.systems.metasurface.settings import POINTS

pytestmark = pytest.mark.optimised

SMALL = ["--apertures", 784, "--detector-distance-um", 300, "--epochs", 6, "--batch-size", 50]


@pytest.fixture(scope="module")
def run(few_digits, tmp_path_factory):
    config = optisim.MetasurfaceConfig.preset(
        data=few_digits, apertures=784, detector_distance_um=300, epochs=6, batch_size=50
    )
    return optisim.train(config, tmp_path_factory.mktemp("runs") / "small")


def same_params(a, b):
    return np.array_equal(optisim.load_run(a).params["phase_rad"], optisim.load_run(b).params["phase_rad"])


def test_a_run_learns_and_holds_what_is_promised(run, cli):
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert metrics["test_accuracy"] > 0.75
    assert (metrics["train_size"], metrics["test_size"], metrics["format_version"]) == (900, 200, 4)
    for name in ("phase_map", "detector_plane", "side_view", "training_curve", "confusion_matrix"):
        with Image.open(run.path / f"{name}.png") as picture:
            assert np.asarray(picture).std() > 10
    assert json.loads(cli("evaluate", run.path, "--json")) == metrics
    assert json.loads(cli("evaluate", run.path, "--json", "--data", "mnist-sample"))["test_size"] == 1000


@pytest.mark.slow
def test_the_stored_config_repeats_the_run_and_a_seed_changes_it(run, cli, tmp_path):
    config = tmp_path / "windows.toml"
    config.write_bytes(b"\xef\xbb\xbf" + (run.path / "config.toml").read_bytes().replace(b"\n", b"\r\n"))
    cli("train", "metasurface", "--preset", "best", "--config", config, "--out", tmp_path / "again")
    assert same_params(run.path, tmp_path / "again")
    cli("train", "metasurface", "--config", config, "--seed", 1, "--out", tmp_path / "again", "--overwrite")
    assert not same_params(run.path, tmp_path / "again")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(run, few_digits, cli, refused, tmp_path):
    out = tmp_path / "killed"
    words = ["train", "metasurface", "--data", few_digits, *SMALL, "--out", out]
    with subprocess.Popen(
        [sys.executable, "-m", "optisim", *map(str, words)], stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "epoch 2/" in line)
        time.sleep(0.01)
        process.kill()
    assert "has not finished" in refused("evaluate", out)
    assert "--resume or --overwrite" in refused(*words)
    assert "epochs = 6" in refused(*words, "--resume", "--epochs", 7)
    with RunFolder(out).claimed():
        assert "another process" in refused(*words, "--resume")
    cli("train", "metasurface", "--out", out, "--resume")
    assert same_params(run.path, out)
    assert (out / "history.json").read_text() == (run.path / "history.json").read_text()


def test_nothing_of_the_users_is_overwritten(run, few_digits, cli, refused, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not a run folder" in refused("train", "metasurface", "--out", tmp_path, "--overwrite")
    copy = shutil.copytree(run.path, tmp_path / "copy")
    (copy / "mine.png").write_text("mine")
    refused("train", "metasurface", "--out", copy, "--overwrite", "--data", tmp_path / "missing")
    assert same_params(run.path, copy)
    assert "own parameter file" in refused("export", copy, "--to", copy / "params.npz", "--overwrite")
    cli("train", "metasurface", "--data", few_digits, *SMALL, "--epochs", 1, "--out", copy, "--overwrite")
    assert (copy / "mine.png").read_text() == (tmp_path / "notes.txt").read_text() == "mine"


def test_predict_gives_one_class_however_the_digit_was_saved(run, digits, cli, tmp_path):
    image = digits["x_test"][0]
    grey = Image.fromarray(image)
    pictures = {
        "grey.png": grey,
        "rgb.PNG": grey.convert("RGB"),
        "rgba.png": grey.convert("RGBA"),
        "palette.png": grey.convert("P"),
        "deep.png": Image.fromarray(image.astype(np.uint16) * 257),
        "digit.bmp": grey,
        "digit.tiff": grey,
        "large.png": grey.resize((280, 280), Image.Resampling.NEAREST),
    }
    paths = [tmp_path / name for name in pictures]
    for path, picture in zip(paths, pictures.values(), strict=True):
        picture.save(path)
    assert cli("predict", run.path, *paths).splitlines() == [f"{path}\t7" for path in paths]
    np.testing.assert_allclose(run.scores(paths), np.repeat(run.scores(image[None]), len(paths), axis=0), atol=1e-5)


@pytest.mark.parametrize(
    "design",
    [{"detection": "direct"}, {"pairs": 2, "surfaces": 1}, {"pairs": 3, "surfaces": 2, "coherence": "coherent"}],
)
def test_an_export_simulates_without_optisim(design, digits, cli, tmp_path):
    keep = digits["y_train"][:300] < 3
    images = digits["x_train"][:300][keep, 4:24]
    np.savez(tmp_path / "three.npz", images=images, labels=digits["y_train"][:300][keep])
    config = optisim.MetasurfaceConfig.preset(data=tmp_path / "three.npz", apertures=300, epochs=1, **design | POINTS)
    run = optisim.train(config, tmp_path / "run")
    cli("export", run.path, "--to", tmp_path / "design.npz")
    assert run.evaluate() == run.metrics
    with np.load(tmp_path / "design.npz") as file:
        geometry = file["source_um"], file["aperture_um"], file["detector_um"], file["wavelength_um"]
        flat = images.reshape(len(images), -1) / 255
        light = np.hstack([metasurface_intensity(flat, *geometry, p, file["coherence"]) for p in file["phase_rad"]])
        plus, minus = light[:, file["plus"]], light[:, file["minus"]]
    expected = ((plus - minus) / (plus + minus)).mean(2) if minus.size else plus[..., 0] / plus.max(1)
    np.testing.assert_allclose(run.scores(images), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--pitch-um", 0], "pitch_um must be positive"),
        (["--wavelength-um", "nan"], "wavelength_um must be finite"),
        (["--epochs", "many"], "--epochs"),
        (["--wavelenght-um", 3], "did you mean '--wavelength-um'"),
        (["--preset", "papr"], "did you mean 'paper'"),
        (["--data", "mnsit"], "did you mean 'mnist'"),
        (["--apertures", 10**11, "--source-distance-um", 1e7, "--pixel-um", 10], "GB of memory"),
        (["--surfaces", 3], "evenly"),
        (["--epochs", 10**8], "at most 100000"),
        (["--surrogate-steps", 240], "no effect"),
        (["--preset", "paper", "--bandwidth", 0.5, "--wavelengths", 1], "no effect"),
        (["--detection", "direct", "--pairs", 2], "no effect"),
    ],
)
def test_bad_flags_are_refused_and_leave_no_run(refused, tmp_path, words, message):
    assert message in refused("train", "metasurface", "--out", tmp_path / "run", *words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("aperturs = 4", "did you mean 'apertures'"),
        ("epochs = 2.5", "whole number"),
        ("epochs = ", "cannot read"),
        ('system = "microring"', "for the system 'microring'"),
    ],
)
def test_bad_config_files_are_refused(refused, tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    assert message in refused("train", "metasurface", "--config", tmp_path / "c.toml", "--out", tmp_path / "run")


def test_damaged_runs_and_images_are_named(run, refused, tmp_path):
    (tmp_path / "empty.png").touch()
    assert "empty.png" in refused("predict", run.path, tmp_path / "empty.png")
    assert "not a run folder" in refused("evaluate", tmp_path)
    copy = shutil.copytree(run.path, tmp_path / "copy")
    np.savez(copy / "params.npz", phase_rad=np.array([print], object))
    assert "allow_pickle" in refused("evaluate", copy)
    (copy / "run.json").write_text('{"format_version": 99, "data_sha256": ""}')
    assert "upgrade optisim" in refused("evaluate", copy)


@pytest.mark.slow
def test_reproduce_prints_ours_beside_the_papers(few_digits, cli, refused, tmp_path):
    words = ["reproduce", "metasurface", "--data", few_digits, "--epochs", 1, "--out", tmp_path]
    table = cli(*words, "--only", "paper", "linear")
    accuracy = optisim.load_run(tmp_path / "paper-mnist").metrics["test_accuracy"]
    row = next(line for line in table.splitlines() if line.startswith("| paper"))
    assert all(text in row for text in (f"{accuracy:.2%}", "few.npz", "about 92%"))
    assert "digital linear classifier" in table
    assert "did you mean 'best'" in refused(*words, "--only", "bets")


def test_help_is_printed_where_the_output_has_no_greek(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["train", "metasurface", "--help"])
    sys.stdout.seek(0)
    assert "--pitch-um" in sys.stdout.read()


def test_importing_changes_no_jax_setting():
    code = "import jax; old = dict(jax.config.values); import optisim; assert old.items() <= jax.config.values.items()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_another_programs_run_json_does_not_make_a_folder_ours(refused, tmp_path):
    (tmp_path / "run.json").write_text('{"tool": "other"}')
    (tmp_path / "checkpoint").mkdir()
    assert "not a run folder" in refused("train", "metasurface", "--out", tmp_path)
    assert (tmp_path / "checkpoint").exists()


def test_default_folders_count_on_from_the_highest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert latest_folder("microring").name == "microring"
    (tmp_path / "runs/microring-3").mkdir(parents=True)
    assert [folder("microring").name for folder in (latest_folder, new_folder)] == [
        "microring-3",
        "microring-4",
    ]


def test_evaluation_never_takes_training_images_and_keeps_their_scale(digits, tmp_path):
    images, labels = digits["x_train"][:100] / 250, digits["y_train"][:100]
    np.savez(tmp_path / "d.npz", x=images, y=labels)
    run = optisim.train(optisim.MetasurfaceConfig(data=tmp_path / "d.npz", apertures=16, epochs=1), tmp_path / "run")
    held_out = run.test_split()
    assert (run.test_split().size, run.test_split().inputs.max()) == (20, pytest.approx(1))
    np.testing.assert_allclose(run.scores(np.stack([images[0]] * 3, axis=-1)), run.scores(images[:1]), atol=1e-6)
    np.savez(tmp_path / "d.npz", x=images[1:], y=labels[1:])
    assert set(run.test_split().image_hashes()) <= set(held_out.image_hashes())
