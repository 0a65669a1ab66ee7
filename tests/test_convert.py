"""Any traced model on a chip of ring banks: what converts, its converters and noise, its draws and its cost."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jaxonnxruntime.call_onnx import call_onnx_model
from onnx.reference import ReferenceEvaluator
from references import central_difference, relative_error
from ring_references import bank_weights

import optisim
from optisim import OptisimError
from optisim.layers.microring import convert
from optisim.layers.ring_chip import RingChip

KEY = jax.random.key(0)
# Lone rings need no solver, which takes most of the time to compile.
LONE = RingChip(rings=1, programming="ring-by-ring", weight_bits=24, tuning_bits=24, core_buses=4)


class OwnDense(nn.Dense):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("kernel", self.kernel_init, (x.shape[-1], self.features))


def binarised(x, kernel, *numbers, **options):
    return jax.lax.dot_general(x, jnp.sign(kernel) / 2, *numbers, **options)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Dense(x.shape[-1])(x)), None


class Everything(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.remat(nn.MultiHeadDotProductAttention)(2, name="attention")(nn.LayerNorm()(x)) + x
        x = nn.ConvTranspose(4, (2,), strides=(2,), name="up")(x)
        x = nn.Conv(4, (3,), strides=2, kernel_dilation=2, feature_group_count=2, name="grouped")(x)
        x = nn.ConvLocal(4, (2,), name="local")(x)
        x = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)(name="stack")(x, None)[0]
        x = nn.RNN(nn.OptimizedLSTMCell(3, name="lstm"), reverse=True)(x)
        x = nn.jit(nn.Einsum)((3, 2, 2), "bta,ahd->bthd", name="einsum")(x)
        x = OwnDense(3, name="own")(nn.DenseGeneral(3, axis=(-2, -1), name="general")(x))
        return nn.Dense(2, dot_general=binarised, name="binary")(x)


def test_every_weight_product_of_a_linen_model_is_found_and_rebuilt(rng):
    x = rng.normal(size=(2, 3, 4)).astype(np.float32)
    variables = jax.jit(Everything().init)(KEY, x)
    converted, digital = convert(Everything(), variables, x, chip=LONE), jax.jit(Everything().apply)(variables, x)
    found = {layer.name: layer.multiplications for layer in converted.layers if layer.optical}
    by_hand = dict.fromkeys([f"attention/{part}" for part in ("query", "key", "value", "out")], 3 * 16)
    by_hand |= {"up": 6 * 2 * 16, "grouped": 3 * 3 * 8, "local": 3 * 2 * 16, "stack/Dense_0": 2 * 3 * 16}
    by_hand |= {"lstm/hf+hg+hi+ho": 3 * 36, "lstm/if+ig+ii+io": 3 * 48, "einsum": 36, "general": 36, "own": 27}
    assert found == by_hand | {"binary": 18}
    assert [layer[:2] for layer in converted.layers if not layer.optical] == [
        ("attention/product", 2 * 3 * 3 * 4),
        ("local/product", 3 * 8 * 2),
    ]
    # With converters, every product is cut into vectors and tiles.
    fine = converted.draw(fast=True, input_bits=20, output_bits=20, adc_range=99)
    assert relative_error(fine.apply(variables, x), digital) < 1e-3
    assert relative_error(converted.apply(variables, x), digital) < 3e-3


def loops(weights, x):
    @jax.custom_vjp
    def doubled_gradient(x, matrix):
        return x @ matrix

    doubled_gradient.defvjp(lambda x, m: (x @ m, (x, m)), lambda saved, g: (2 * g @ saved[1].T, 2 * saved[0].T @ g))
    x = jax.lax.fori_loop(0, 2, lambda i, x: jnp.tanh(x @ weights["stacked"][i]), x)
    x = jax.lax.cond(x.sum() > -99, lambda: (weights["tied"].T @ x.T).T, lambda: x)
    return doubled_gradient(x, weights["custom"]) @ weights["tied"] @ jnp.eye(3)


def test_functions_convert_inside_loops_and_branches_and_keep_their_gradients(rng):
    weights = {
        name: jnp.asarray(rng.normal(size=shape))
        for name, shape in (("stacked", (2, 3, 3)), ("tied", (3, 3)), ("custom", (3, 3)))
    }
    x = rng.normal(size=(4, 3))
    converted = convert(loops, weights, x, chip=LONE)
    assert [(layer.name, layer.optical) for layer in converted.layers] == [
        *((name, True) for name in ("stacked", "tied", "custom", "tied#2")),
        ("product", False),
    ]
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda w, f=f: f(w, x).sum()))(weights) for f in (converted.apply, loops)
    )
    assert max(jax.tree.leaves(jax.tree.map(relative_error, ours, theirs))) < 3e-3
    for name in weights:  # each is really on the rings
        warm = convert(loops, weights, x, chip=LONE.replace(drift_k=0.3), only=name).draw(fast=True)
        assert relative_error(warm.apply(weights, x), loops(weights, x)) > 0.02
    assert not convert(loops, weights, x, chip=LONE, digital="custom").layers[2].optical
    with pytest.raises(OptisimError, match="did you mean 'custom'"):
        convert(loops, weights, x, chip=LONE, digital="custum")


@pytest.mark.parametrize("library", ["equinox", "nnx"])
def test_other_libraries_models_convert(library, rng):
    if library == "nnx":
        nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
        model = nnx.Sequential(nnx.Linear(4, 5, rngs=nnx.Rngs(0)), nnx.relu, nnx.Linear(5, 2, rngs=nnx.Rngs(1)))
        graph, variables = nnx.split(model)
        function, names = lambda state, x: nnx.merge(graph, state)(x), ["layers/0", "layers/2"]
    else:
        variables = eqx.nn.MLP(4, 2, 5, 1, key=KEY)
        function, names = lambda model, x: jax.vmap(model)(x), ["layers/0", "layers/1"]
    x = rng.normal(size=(3, 4)).astype(np.float32)
    converted = convert(function, variables, x, chip=LONE)
    assert [layer[:2] for layer in converted.layers] == list(zip(names, (20, 10), strict=True))
    same = converted.variables_from(converted.as_collections())
    assert 0 < relative_error(converted.draw(drift_k=1e-3).apply(same, x), function(variables, x)) < 0.02


def test_an_onnx_model_converts_through_jaxonnxruntime(rng):
    arrays = {"kernel": rng.normal(size=(3, 1, 3, 3)), "matrix": rng.normal(size=(48, 2))}
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 1, 6, 6] x) => (float[N, 2] y)
        { a = Conv(x, kernel) b = Relu(a) c = Flatten(b) y = MatMul(c, matrix) }"""
    model, x = onnx.parser.parse_model(text), rng.random((5, 1, 6, 6), np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(a), name) for name, a in arrays.items())
    function, weights = call_onnx_model(model, [x])
    converted = convert(lambda weights, x: function(weights, [x])[0], weights, x, chip=LONE)
    assert [layer[:2] for layer in converted.layers if layer.optical] == [("kernel", 16 * 27), ("matrix", 96)]
    expected = ReferenceEvaluator(model).run(None, {"x": x})[0]
    assert relative_error(converted.draw(input_bits=16).apply(weights, x), expected) < 3e-3


def dense(weights, x):
    return x @ weights["w"]


def test_the_converters_match_a_loop_over_tiles_and_passes(rng):
    kernel, x = rng.normal(size=(10, 3)), rng.normal(size=(6, 10))
    x[0] = np.abs(x[0])
    converted = convert(dense, {"w": kernel}, x, chip=LONE.replace(input_bits=3, output_bits=4, adc_range=0.9))
    expected = np.zeros((6, 3))
    for row, sign, start in np.ndindex(6, 2, 3):
        scale, tile = np.abs(x[row]).max(), slice(4 * start, 4 * start + 4)
        light, own = np.rint(7 * np.maximum((-1) ** sign * x[row, tile] / scale, 0)) / 7, kernel[tile]
        full = np.minimum(0.9 * np.linalg.norm(own, axis=0), np.maximum(own.clip(0).sum(0), (-own).clip(0).sum(0)))
        expected[row] += (-1) ** sign * scale * np.rint(7 * np.clip(light @ own / full, -1, 1)) * full / 7
    for fast in (False, True):
        np.testing.assert_allclose(converted.draw(fast=fast).apply({"w": kernel}, x), expected, atol=2e-3)


@pytest.mark.parametrize("fast", [False, True])
def test_shot_thermal_and_laser_noise_have_their_variances(rng, fast):
    kernel, row = rng.normal(size=(6, 2)), rng.uniform(0.2, 3, 6)
    weights, x = {"w": kernel}, np.tile(row, (20_000, 1))
    converted = convert(dense, weights, x, chip=LONE).draw(fast=fast, thermal_noise_e=30, laser_noise=0)
    gain, light = np.abs(kernel) / 0.8, row / row.max()
    counted = row.max() ** 2 * (1000 * light + 30**2) @ gain**2 / 1000**2
    # The first four channels are one tile's, and share its laser.
    flicker = 0.05**2 * ((row[:4] @ kernel[:4]) ** 2 + (row[4:] @ kernel[4:]) ** 2)
    for sizes, variance in (({"symbol_photons": 1000}, counted), ({"symbol_photons": 0, "laser_noise": 0.05}, flicker)):
        found = np.asarray(converted.draw(fast=fast, **sizes).apply(weights, x), float)
        np.testing.assert_allclose(found.var(axis=0), variance, rtol=0.04)
        np.testing.assert_allclose(found.mean(axis=0), row @ kernel, atol=4 * (variance.max() / len(x)) ** 0.5 + 1e-3)


def test_noise_differs_at_each_step_of_a_loop(rng):
    def twice(weights, x):
        return jax.lax.map(lambda row: row @ weights["w"], x)

    weights, x = {"w": rng.normal(size=(3, 2))}, np.ones((2, 3))
    first, second = convert(twice, weights, x, chip=LONE.replace(symbol_photons=1e4)).apply(weights, x)
    assert np.all(first != second)


@pytest.mark.slow
def test_draws_follow_a_float64_bank_with_gradients_and_without_compiling_again(rng, x64):
    weights, x = {"w": rng.normal(size=(3, 2))}, np.eye(3)
    chip, traces = RingChip(rings=3, tuning_bits=24), []
    converted = convert(lambda weights, x: traces.append(1) or dense(weights, x), weights, x, chip=chip)
    gain = np.asarray(chip.targets(weights["w"])[1])

    def expected(drift_k, coupling):
        tunings = np.asarray(converted.solution) + 2 * np.pi * 8e-5 * drift_k / chip.free_spectral_range_um
        bank = chip.channel_um, chip.radii_um, *np.full((2, 3), coupling)
        return (gain * [bank_weights(*bank, tuning, 30, 3, 2.4, 4.2, 1.55) for tuning in tunings]).T

    def on_chip(sizes, **options):
        return converted.draw(
            **dict(zip(("drift_k", "coupling_error", "locking"), sizes, strict=True)), **options
        ).apply(weights, x)

    np.testing.assert_allclose(on_chip((0.1, 0.05, 0)), expected(0.1, 0.042), atol=1e-4)
    count = len(traces)
    np.testing.assert_allclose(on_chip((0.5, 0, 0.9)), expected(0.05, 0.04), atol=1e-4)
    assert len(traces) == count
    error, fast_error = (on_chip((0.1, 0, 0), fast=fast) - weights["w"] for fast in (False, True))
    assert relative_error(fast_error, error) < 0.2

    def loss(sizes):
        drawn = converted.draw(KEY, temperature_k=sizes[0], coupling=sizes[1], laser_noise=sizes[2])
        return jnp.sum((drawn.apply(weights, x) - weights["w"]) ** 2)

    sizes = jnp.array([0.3, 0.04, 0.02])
    differences = [central_difference(loss, sizes, step, 1e-3) for step in np.eye(3)]
    np.testing.assert_allclose(jax.grad(loss)(sizes), differences, rtol=0.03)
    chips = jax.vmap(lambda key: converted.draw(key, temperature_k=0.1).apply(weights, x))(jax.random.split(KEY, 400))
    np.testing.assert_allclose(chips.std(axis=0), np.abs(error), rtol=0.2)
    with pytest.raises(OptisimError, match="locking must be at most 1"):
        converted.draw(locking=2)


def test_the_cost_counts_the_steps_that_a_loop_takes(rng):
    def seven_times(weights, x):
        return jax.lax.while_loop(
            lambda loop: loop[0] < 7, lambda loop: (loop[0] + 1, dense(weights, loop[1])), (0, x)
        )[1]

    weights, x = {"w": rng.normal(size=(4, 4))}, np.ones((3, 4), np.float32)
    assert convert(seven_times, weights, x, chip=LONE).cost(weights, x).optical_multiplications == 7 * 16


def test_fit_gives_a_converted_model_its_data_as_saved_or_refuses(rng, tmp_path):
    weights, x = {"w": jnp.asarray(rng.normal(size=(6, 1)), jnp.bfloat16)}, 200 * rng.random((60, 2, 3), np.float32)
    data, options = (
        (x, x.reshape(60, 6) @ np.float32(weights["w"])),
        {"epochs": 0, "task": "regress", "pictures": False},
    )
    flat = convert(dense, weights, np.ones((1, 6), np.float32), chip=LONE)
    assert optisim.fit(flat, data, out=tmp_path / "run", **options).metrics["test_original_r2"] > 0.9999
    for model, message in (
        (flat.draw(drift_k=1), "draws its own chips"),
        (convert(lambda w, x: dense(w, x.reshape(-1, 6)), weights, np.ones((1, 3, 2)), chip=LONE), r"shape \(3, 2\)"),
        (convert(lambda w, x, mask: dense(w, x * mask), weights, *np.ones((2, 1, 6)), chip=LONE), "one array"),
    ):
        with pytest.raises(OptisimError, match=message):
            optisim.fit(model, data, out=tmp_path / "refused", **options)


def test_the_cost_follows_the_heaters_the_link_budget_and_the_cores(rng):
    weights, x = {"w": rng.normal(size=(8, 6))}, rng.random((4, 8))
    x[0, 0] = -1
    chip = LONE.replace(core_neurons=3, symbol_photons=1e4, heater_bias_mw=200, heater_mw_per_pi=400, link_loss_db=3)

    def cost(**changes):
        converted = convert(lambda w, x: dense(w, x) @ dense(w, x).T, weights, x, chip=chip.replace(**changes))
        return converted.cost(weights, x), float(converted.calibration(weights, x)["w"].heater_mw.sum())

    (staying, heater_mw), (reloaded, _) = cost(cores=4), cost(cores=1, inputs_per_load=100)
    assert (staying.optical_multiplications, staying.digital_multiplications, staying.tiles) == (96, 24, 4)
    terms = staying.metrics()["power_terms_mw"]
    laser_mw = 48 * 1e4 * 6.626e-34 * 2.998e8 / 1.55e-6 * 1e10 * 1e3 * 10 ** ((3 + 0.1 * np.log2(12)) / 10) / 0.2
    assert (terms["ring"], terms["laser"], terms["adc"]) == pytest.approx((heater_mw, laser_mw, 12 * 14.8), rel=1e-3)
    assert (staying.devices["ring"], reloaded.devices["ring"]) == (48, 12)
    # Two calls, of which a quarter take a second pass, at 10 GHz; and 10 µs to load each of four tiles twice.
    assert 1e9 / staying.inputs_per_second == pytest.approx(0.25)
    assert reloaded.latency_us == pytest.approx(4 * (20 + 0.25e-3), rel=1e-5)
    assert reloaded.energy_terms_pj["ring"] == pytest.approx(heater_mw * (0.25 + 20_000 / 100), rel=1e-5)
    assert "| reload_us " in str(staying) and "illustrative" in str(staying)
    assert "link_loss_db" not in staying.metrics()["illustrative_constants"]
    with pytest.raises(OptisimError, match=r"linewidth of 25\.\d GHz cannot follow"):
        cost(symbol_rate_ghz=10_000)
    with pytest.raises(OptisimError, match="cannot follow"):
        optisim.MicroringConfig.preset(symbol_rate_ghz=10_000, laser_mw=0).check_effects()


class Tokens(nn.Module):
    @nn.compact
    def __call__(self, tokens, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Embed(40, 8)(tokens).mean(axis=1))
        return nn.Dense(2)(nn.relu(nn.Dense(12)(x)))


@pytest.mark.slow
def test_a_converted_model_is_fine_tuned_tested_exported_and_reported_like_any_other(rng, tmp_path):
    tokens = rng.integers(40, size=(1500, 4))
    data = tokens, (tokens < 20).mean(axis=1) > 0.4
    variables = Tokens().init(KEY, tokens, train=False)
    converted = convert(Tokens(), variables, tokens[:9], chip=LONE, train=False)
    as_it_is = optisim.fit(converted, data, epochs=0, out=tmp_path / "untrained", pictures=False)
    np.testing.assert_allclose(
        as_it_is.scores(tokens[:9]), Tokens().apply(variables, tokens[:9], train=False), atol=1e-4
    )

    run = optisim.fit(
        converted, data, out=tmp_path / "run", epochs=15, learning_rate=0.02, temperature_k=0.1, output_bits=6
    )
    assert (
        run.metrics["test_original_accuracy"]
        == as_it_is.metrics["test_accuracy"]
        < 0.75
        < 0.9
        < run.metrics["test_accuracy"]
    )
    assert (run.metrics["optical_parameters"], run.metrics["optical_multiplications"]) == (120, 120)
    assert optisim.load_run(run.path, model=converted).evaluate() == run.metrics
    study = optisim.tolerance(run, values={"temperature_k": (0.1, 30)}, draws=4, out=run.path)
    mild, severe = study.sweeps["temperature_k"].points
    assert severe.mean < 0.8 < mild.mean and study.fabrication_yield < 1

    run.export(tmp_path / "rings.csv")
    rings = np.genfromtxt(tmp_path / "rings.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")
    last = rings[rings["layer"] == "Dense_0"]
    kernel = run.variables["params"]["Dense_0"]["kernel"]
    np.testing.assert_allclose((last["target_weight"] * last["bank_gain"]).reshape(2, 12).T, kernel, atol=1e-5)
    page = optisim.write_report([run], tmp_path / "report.html").read_text(encoding="utf-8")
    assert "pj per multiplication" in page and "illustrative" in page and "cost" in run.pictures
