"""A user's own optics, models and tasks get everything that the five systems get."""

import csv
import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_devices import Absolute, Filters, Model, Rig, Spectrometer

import optisim
from optisim import OptisimError
from optisim.learning.loop import Problem
from optisim.studies.reproduce import independent
from optisim.systems.nonnegative import TwoRails
from optisim.tasks import Classify, Depth, Recognise, Regress

SMALL = {"image_side": 8, "epochs": 12, "batch_size": 50, "learning_rate": 0.02}
ON_RIG = {"epochs": 3, "settings_per_epoch": 6, "frames_per_setting": 32, "surrogate_steps": 60, "control_steps": 60}


@pytest.fixture(scope="module")
def run(few_digits, tmp_path_factory):
    return optisim.fit(Model(), few_digits, out=tmp_path_factory.mktemp("runs") / "mine", **SMALL)


@pytest.fixture
def fit(few_digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda model, data=few_digits, **options: optisim.fit(
        model, data, **(SMALL if data is few_digits else {}) | {"pictures": False} | options
    )


def module(call):
    return type("Mine", (nn.Module,), {"__call__": nn.compact(call)})()


def by_hand(arrays, images, controls=None):
    light = images.reshape(len(images), -1) @ (arrays["controls"] if controls is None else controls).T / 64
    normal = (light - light.mean(1, keepdims=True)) / np.sqrt(light.var(1, keepdims=True) + 1e-6)
    return (normal * arrays["LayerNorm_0_scale"] + arrays["LayerNorm_0_bias"]) @ arrays["Dense_0_kernel"] + arrays[
        "Dense_0_bias"
    ]


def test_one_method_gives_a_run_whose_export_computes_its_scores(run, tmp_path):
    assert run.metrics["test_accuracy"] > 0.8 and run.pictures == ["controls", "confusion_matrix", "training_curve"]
    assert (run.metrics["optical_parameters"], run.metrics["digital_parameters"]) == (16 * 64, 32 + 170)
    assert optisim.load_run(run.path, model=Model()).evaluate() == run.metrics
    run.export(tmp_path / "filters.npz")
    arrays, test = dict(np.load(tmp_path / "filters.npz")), run.test_split()
    assert 0 <= arrays["controls"].min() < arrays["controls"].max() <= 1
    np.testing.assert_allclose(run.scores(test.inputs), by_hand(arrays, np.float64(test.inputs)), atol=5e-3)
    np.testing.assert_allclose(Model().apply(run.variables, test.inputs), run.scores(test.inputs), atol=5e-3)
    run.export(tmp_path / "filters.csv", levels=3)
    assert {row["control"] for row in csv.DictReader((tmp_path / "filters.csv").read_text().splitlines())} == {
        "0.0",
        "0.5",
        "1.0",
    }


def test_tolerance_takes_own_values_and_its_yield_matches_a_plain_simulation(run, rng, tmp_path):
    run.export(tmp_path / "filters.npz")
    arrays, test = dict(np.load(tmp_path / "filters.npz")), run.test_split()
    made = np.clip(np.rint(3 * arrays["controls"]) / 3 + 0.1 * rng.normal(size=(400, 16, 64)), 0, 1)
    plain = np.array([np.mean(by_hand(arrays, test.inputs, one).argmax(1) == test.targets) for one in made])
    values, threshold = {"control_noise": [0.1, 0.01], "control_levels": 4}, np.median(plain) + 1e-6
    found = optisim.tolerance(run, values=values, threshold=threshold, draws=400, out=tmp_path)
    assert [point.value for point in found.sweeps["control_noise"].points] == [0.01, 0.1]
    assert found.together.point.mean == pytest.approx(plain.mean(), abs=0.01)
    assert found.fabrication_yield == pytest.approx(np.mean(plain >= threshold), abs=0.1)
    assert found.report().splitlines()[-1].startswith("all together (control_noise 0.1, control_levels 4)")
    assert type(found).load(tmp_path).conclusion() == found.conclusion()
    for bad, message in (({"values": {"control_noise": -1}}, "at least 0"), ({"threshold": 90}, "fraction")):
        with pytest.raises(OptisimError, match=message):
            optisim.tolerance(run, **bad)


def test_the_command_line_takes_a_factory_and_a_folder_alone_imports_nothing(run, few_digits, cli, refused, tmp_path):
    model, copy = ("--model", "own_devices:Model"), shutil.copytree(run.path, tmp_path / "copy")
    assert "give it again" in refused("evaluate", copy)
    assert json.loads(cli("evaluate", copy, *model, "--json")) == run.metrics
    assert "yield" in cli("tolerance", copy, *model, "--values", "control_noise=0.1,0.2", "photons=1e3", "--draws", 4)
    cli("report", copy, *model, "--to", tmp_path / "page.html")
    assert "all together" in (tmp_path / "page.html").read_text(encoding="utf-8")
    words = ["--data", few_digits, "--image-side", 8, "--epochs", 1, "--no-pictures", "--out", tmp_path / "new"]
    assert "test accuracy" in cli("train", "own_devices:Model", *words, "--devices", 3)
    assert "cannot load the model" in refused("train", "own_devices:Missing", "--out", tmp_path / "no")


@pytest.mark.slow
def test_a_sweep_varies_the_models_own_fields(few_digits, tmp_path):
    grid = {"image_side": 8, "epochs": 1, "pictures": False, "grid": {"count": [2, 4], "seed": [0, 1]}}
    found = optisim.sweep(grid, tmp_path, model=Model(), data=few_digits)
    assert [row["optical_parameters"] for row in found.rows] == [128, 128, 256, 256]
    assert optisim.load_run(found.outcomes[0].run, model=Model()).params["Filters_0"]["controls"].shape == (2, 64)


class Twice(nn.Module):
    @nn.compact
    def __call__(self, images, train=False):
        filters = Filters()
        light = jnp.concatenate([filters(images[..., 0]), filters(images[:, ::-1, :, 0])], axis=1)
        normalised = nn.BatchNorm(use_running_average=not train, momentum=0.9, epsilon=1e-9)(light)
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(normalised))


def test_one_device_twice_with_batch_normalisation_and_dropout_resumes_exactly(fit, monkeypatch):
    whole = fit(Twice(), out="whole")
    assert whole.metrics["test_accuracy"] > 0.75 and whole.metrics["optical_parameters"] == 16 * 64
    images = whole.test_split().inputs
    np.testing.assert_allclose(whole.scores(images[:1]), whole.scores(images)[:1], atol=1e-3)
    assert 0 < whole.params["batch_stats"]["BatchNorm_0"]["var"].max() < 0.01

    def stopped(problem, state, loss, accuracy, history, checkpoints, end_epoch=Problem.end_epoch):
        if len(history) == 5:
            raise KeyboardInterrupt
        return end_epoch(problem, state, loss, accuracy, history, checkpoints)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Problem, "end_epoch", stopped)
        fit(Twice(), out="stopped")
    with pytest.raises(OptisimError, match="Model is not the model of this run, Twice"):
        fit(Model(), out="stopped", resume=True)
    jax.tree.map(np.testing.assert_array_equal, fit(Twice(), out="stopped", resume=True).params, whole.params)


def test_a_metasurface_with_a_digital_head_exports_its_mask(fit, tmp_path):
    def call(self, images):
        light = optisim.MetasurfaceConfig(apertures=256, detector_distance_um=150).optics((8, 8), 16)(images[..., 0])
        return nn.Dense(10)(nn.LayerNorm()(light / light.mean(axis=1, keepdims=True)))

    run = fit(module(call), learning_rate=0.05)
    assert (
        run.metrics["test_accuracy"] > 0.7
        and run.evaluate(phase_levels=2)["test_accuracy"] < run.metrics["test_accuracy"]
    )
    run.export(tmp_path / "mask.stl")
    run.export(tmp_path / "design.npz")
    file, images = np.load(tmp_path / "design.npz"), run.test_split().inputs[:5]
    expected, frames = (
        images.reshape(5, -1) @ independent.transfer_matrix(file),
        run.network.calls(run.params, images)[0].frames,
    )
    np.testing.assert_allclose(frames / frames.sum(), expected / expected.sum(), rtol=5e-3)


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, images, train=False):
        frames = optisim.LightFieldConfig(image_side=8).optics()(images[..., 0]).reshape(len(images), -1)
        banks = optisim.MicroringConfig(programming="ring-by-ring").optics((64,), 10)  # which compiles much faster
        return nn.Dense(10)(nn.LayerNorm()(banks(nn.BatchNorm(not train, momentum=0.5, epsilon=1e-9)(frames))))


@pytest.mark.slow
def test_a_light_field_before_ring_banks_trains_also_with_hardware_for_the_light_field(fit, tmp_path):
    run = fit(Mixed(), epochs=6, pictures=True)
    assert run.metrics["test_accuracy"] > 0.6 and "LightFieldOptics_0_array" in run.pictures
    found = optisim.tolerance(run, values={"stuck_fraction": 0.05, "temperature_k": 0.2, "photons": 1e5}, draws=4)
    assert found.together.point.mean < min(sweep.points[0].mean for sweep in found.sweeps.values()) + 0.05
    run.export(tmp_path / "both.csv")
    assert {line.split(",")[0] for line in (tmp_path / "both.csv").read_text().splitlines()[1:]} == set(
        run.network.optics
    )
    assert fit(Mixed(), hardware={"LightFieldOptics_0": "simulated"}, **ON_RIG).metrics["test_accuracy"] > 0.55


@pytest.mark.slow
@pytest.mark.parametrize(
    "optics",
    [
        lambda: TwoRails(64, 16),
        lambda: optisim.MicroringConfig().optics((64,), 8, calibrated=False),
        lambda: optisim.PercolationConfig(grid_rows=3, grid_columns=3).optics((64,), 40),
    ],
    ids=["two rails", "heaters", "grids"],
)
def test_the_other_systems_optics_train_in_a_users_model(fit, optics):
    model = module(lambda self, images: nn.Dense(10)(nn.LayerNorm(1e-9)(optics()(images.reshape(len(images), -1)))))
    trained, frozen = (fit(model, freeze_controls=on, learning_rate=0.01) for on in (False, True))
    assert trained.metrics["test_accuracy"] > frozen.metrics["test_accuracy"] + 0.05
    assert optisim.load_run(trained.path, model=model).evaluate() == trained.metrics


def test_functional_learning_from_one_method_beats_deploying(run, fit):
    learnt = fit(Model(), hardware=(rig := Rig()), **ON_RIG)
    assert learnt.metrics["captures"] + learnt.metrics["test_captures"] == rig.frames
    deployed = optisim.load_run(run.path, model=Model(), hardware=rig).evaluate()["test_accuracy"]
    assert learnt.metrics["test_accuracy"] > max(0.7, deployed + 0.3)
    assert learnt.metrics["surrogate_accuracy"] == pytest.approx(learnt.metrics["test_accuracy"], abs=0.08)


class Pair(nn.Module):
    @nn.compact
    def __call__(self, images):
        light = [Filters(name=name)(images[..., 0]) for name in ("left", "right")]
        return nn.Dense(10)(jnp.concatenate([nn.LayerNorm()(part) for part in light], axis=1))


@pytest.mark.slow
def test_hardware_stands_in_for_each_optics_by_name(fit):
    with pytest.raises(OptisimError, match="left, right"):
        fit(Pair(), hardware=Rig())
    both = fit(Pair(), hardware={"left": (left := Rig()), "right": "simulated"}, **ON_RIG)
    assert both.metrics["test_accuracy"] > 0.7 and both.metrics["test_captures"] == 400
    assert left.frames == pytest.approx((both.metrics["captures"] + 400) / 2, abs=10)


@pytest.fixture
def spectra(rng):
    """Synthetic lines of random centre, in nanometres, and height."""
    targets = rng.uniform([500, 0.5], [600, 1], (600, 2))
    return targets[:, 1:] * np.exp(-(((np.linspace(450, 650, 16) - targets[:, :1]) / 50) ** 2)), targets


@pytest.mark.parametrize("columns", [0, slice(2)], ids=["number", "vector"])
def test_regression_of_vectors_in_memory_answers_in_the_targets_units(fit, spectra, columns, tmp_path):
    (inputs, targets), model = spectra, Spectrometer(2 if columns else 1)
    run = fit(model, (inputs, targets[:, columns]), task=Regress(), epochs=10, batch_size=20, pictures=bool(columns))
    errors = run.scores(inputs) - targets[:, columns]
    assert run.metrics["test_r2"] > 0.95 and run.metrics["test_rmse"] == pytest.approx(
        np.sqrt(np.mean(errors**2)), rel=0.3
    )
    np.testing.assert_allclose(run.predict(inputs[0]), run.scores(inputs[:1]))
    with pytest.raises(OptisimError, match="was given negative light"):
        run.scores(-inputs)
    with pytest.raises(OptisimError, match="subtract a constant"):
        fit(model, (inputs, 1e9 + targets[:, columns]), task=Regress())
    opened = optisim.load_run(run.path, model=model)
    assert opened.evaluate() == run.metrics
    sweep = optisim.tolerance(opened, values={"control_noise": [1e-4, 0.2]}, draws=4).sweeps["control_noise"]
    assert sweep.limit == 1e-4 and sweep.points[1].mean > 1.2 * sweep.without
    assert "rmse" in optisim.write_report(run, tmp_path / "page.html", tolerances=False).read_text(encoding="utf-8")


def test_light_alone_learns_an_image_transform(fit, rng):
    images, truth = rng.random((400, 3, 3)), rng.random((9, 4)) / 9
    model = module(lambda self, x: Filters((3, 3), 4)(x[..., 0]).reshape(-1, 2, 2))
    run = fit(
        model,
        (images, (images.reshape(-1, 9) @ truth).reshape(-1, 2, 2)),
        task=Regress(),
        epochs=60,
        batch_size=20,
        pictures=True,
    )
    np.testing.assert_allclose(run.params["Filters_0"]["controls"].T / 9, truth, atol=0.003)


def test_a_users_loss_and_metrics_from_files(fit, spectra, cli, refused, tmp_path):
    np.savez(tmp_path / "d.npz", x=spectra[0], y=spectra[1] / 600)
    run = fit(Spectrometer(), tmp_path / "d.npz", task=Absolute(), schedule="halving")
    test = run.test_split()
    assert run.metrics["test_worst"] == pytest.approx(np.abs(run.scores(test.inputs) - test.targets).max())
    for sign, better in ((1, False), (-1, True)):
        metrics = {"metrics": lambda self, a, b, sign=sign: {"worst": sign * np.abs(a - b).mean()}}
        opened = optisim.load_run(run.path, model=Spectrometer(), task=type("Absolute", (Absolute,), metrics)())
        assert optisim.tolerance(opened, values={"control_levels": 2}).measure.higher_is_better == better
    with pytest.raises(OptisimError, match="a scaling law needs an error"):
        optisim.sweep({"scaling_law": "epochs", "grid": {"epochs": [1, 2, 3, 4]}}, model=Model(), task=Absolute())
    model = "--model", "own_devices:Spectrometer"
    assert "task, Absolute" in refused("evaluate", run.path, *model)
    np.savetxt(tmp_path / "rows.csv", spectra[0][:3], delimiter=";")
    lines = cli("predict", run.path, tmp_path / "rows.csv", *model, "--task", "own_devices:Absolute").splitlines()
    np.testing.assert_allclose(
        [list(map(float, line.split("\t")[1:])) for line in lines], run.scores(spectra[0][:3]), 1e-4
    )


@pytest.mark.slow
def test_recognition_class_weights_and_depth_suit_any_optics(fit):
    def head(outputs):
        return module(lambda self, x: nn.Dense(outputs)(nn.LayerNorm()(Filters()(x[..., 0]))))

    assert fit(head(2), task=Recognise("0")).metrics["test_balanced_accuracy"] > 0.9
    favoured = fit(head(10), task=Classify({"8": 100.0}), epochs=2)
    assert favoured.predict(favoured.test_split().inputs).count("8") > 60
    maps = module(lambda self, x: nn.softplus(nn.Dense(16)(10 * Filters((4, 4))(x[..., 0]))).reshape(-1, 4, 4))
    assert fit(maps, "synthetic-depth", task=Depth(), image_side=4, epochs=6).metrics["test_depth_error"] < 0.03


def variant(**methods):
    return module(lambda self, x: nn.Dense(10)(type("Bad", (Filters,), methods)()(x[..., 0])))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (variant(transfer=lambda self, c: c.T - 0.1), "Bad_0: transfer gave -0.1"),
        (variant(transfer=lambda self, c: c), r"Bad_0: transfer gave shape \(16, 64\)"),
        (variant(transfer=lambda self, c: c @ c), "Bad_0 fails on inputs"),
        (variant(light=lambda self, x, c: x), r"Bad_0 gave frames of shape \(8, 8\)"),
        (variant(output_shape=16), "Bad_0 needs its output_shape"),
        (module(lambda self, x: Filters()(x)), r"Filters_0 takes inputs of shape \(8, 8\), not \(8, 8, 1\)"),
        (module(lambda self, x: Filters()(x[..., 0])), r"Mine gives outputs of shape \(16,\), for 10 classes"),
        (module(lambda self, x: Filters(count=10)(x[..., 0] - 0.5)), "Filters_0 was given negative light"),
        (variant(light=lambda self, x, c: x.reshape(-1, 64) @ c.T - 1), "Bad_0: light gave -1"),
        (variant(transfer=lambda self, c: 1j * c.T), "Bad_0 gave complex frames"),
        (module(lambda self, x: nn.remat(Filters)(count=10)(x[..., 0])), "Filters_0 is called inside nn.scan"),
        (module(lambda self, x: nn.jit(Filters)(count=10)(x[..., 0])), "Filters_0 is called inside nn.scan"),
        (Model, r"write Model\(\)"),
    ],
    ids=range(13),
)
def test_a_bad_model_gets_one_line_that_names_the_module(fit, tmp_path, model, message):
    with pytest.raises(OptisimError, match=message) as refusal:
        fit(model, out="run")
    assert "\n" not in str(refusal.value) and not (tmp_path / "run").exists()


def test_a_splitter_that_is_undefined_with_all_its_controls_dark_is_accepted(fit):
    run = fit(variant(transfer=lambda self, c: (c / c.sum(axis=0)).T), epochs=1)
    assert run.metrics["throughput"] == pytest.approx(1, abs=1e-4)


def test_a_model_that_does_not_match_the_run_is_named(run, monkeypatch):
    with pytest.raises(OptisimError, match=r"for Dense_0/kernel it has \(4, 10\), and the run has \(16, 10\)"):
        optisim.load_run(run.path, model=Model(count=4))
    monkeypatch.setattr(Filters, "transfer", lambda self, controls: controls.T**2 / 64)
    with pytest.raises(OptisimError, match="Filters_0 computes something else"):
        optisim.load_run(run.path, model=Model())


def test_own_imperfections_and_tables_are_used_and_tables_are_not_compiled_in(fit, rng):
    mixing = rng.random((64, 64)) / 64

    class Scattering(Filters):
        def plan(self):
            return mixing

        def imperfections(self):
            return {"veil": optisim.Imperfection((0.01, 10.0), random=False)}

        def transfer(self, controls):
            return (jnp.eye(64) + self.size("veil") * self.tables) @ controls.T / 64

    run = fit(model := module(lambda self, x: nn.Dense(10)(nn.LayerNorm()(Scattering()(x[..., 0])))))
    sweep = optisim.tolerance(run).sweeps["veil"]
    assert sweep.limit == 0.01 and sweep.points[1].mean == run.evaluate(veil=10.0)["test_accuracy"]
    network = run.network
    program = jax.make_jaxpr(lambda *arrays: network.draw(*arrays, sizes={"veil": 1.0}))
    assert not any(
        np.size(c) > 1000 for c in program(run.params, network.tables, network.blank, jax.random.key(0)).consts
    )
    with pytest.raises(OptisimError, match="unknown imperfection"):
        run.evaluate(vail=1.0)
    veiled = optisim.load_run(fit(model, veil=10.0).path, model=model)
    assert veiled.evaluate()["test_accuracy"] > sweep.points[1].mean + 0.05
    for typo in ("vail", "epoch"):
        with pytest.raises(OptisimError, match=f"unknown setting.*'{typo}'.*did you mean"):
            fit(model, **{typo: 1})
