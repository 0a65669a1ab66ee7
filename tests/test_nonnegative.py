import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import relative_error

import optisim
from optisim import NonNegativeConfig, OptisimError
from optisim.layers.nonnegative_optics import on_attenuators, on_balanced_banks, on_drop_ports
from optisim.layers.ring_chip import RingChip
from optisim.learning.multiplicative import clipped_sgd, multiplicative
from optisim.learning.nonnegative import convert, measure
from optisim.physics.activations import photonic_sigmoid, sinusoidal

ACTIVATIONS = st.sampled_from([photonic_sigmoid, sinusoidal, nn.relu, nn.sigmoid, lambda z: 3 * jnp.exp(-(z**2))])


class Model(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


def random_model(body, shape):
    """A model with every variable random, the statistics too, and inputs for it."""
    rng, model = np.random.default_rng(0), Model(body)
    x = jnp.asarray(rng.random((8, *shape)))
    variables = jax.tree.map(
        lambda leaf: jnp.asarray(0.5 * rng.normal(size=leaf.shape)), jax.eval_shape(model.init, jax.random.key(0), x)
    )
    if "batch_stats" in variables:
        variables["batch_stats"] = jax.tree.map(lambda leaf: 0.1 + jnp.abs(leaf), variables["batch_stats"])
    return model, variables, x


def check_equivalent(body, shape):
    with jax.enable_x64(True):
        model, variables, x = random_model(body, shape)
        network, params, report = convert(model, variables, x)
        lowest = []
        outputs = jax.jit(
            lambda x: network.apply(params, x, watch=lambda name, a, b: lowest.append(min(np.min(a), np.min(b))))
        )(x)
        np.testing.assert_allclose(outputs, jax.jit(model.apply)(variables, x), atol=1e-9, rtol=0)
        jax.effects_barrier()
        assert min(lowest) >= 0
        assert min(np.min(leaf) for leaf in jax.tree.leaves(params)) >= 0
        assert all(np.min(layer["bias"]) == 0 for layer in params.values() if layer["shift"] > 0)
        assert not any(layer.clipped for layer in report.values())
        return report


def norm(x):
    return nn.BatchNorm(use_running_average=True)(x)


@settings(max_examples=5)
@given(
    st.lists(
        st.tuples(st.integers(1, 5), ACTIVATIONS, st.sampled_from(["", "before", "after"]), st.booleans()),
        min_size=1,
        max_size=2,
    )
)
def test_dense_networks_convert_exactly(layers):
    def body(x):
        for width, activation, normalise, bias in layers:
            x = nn.Dense(width, use_bias=bias)(x)
            x = activation(norm(x) if normalise == "before" else x)
            x = norm(x) if normalise == "after" else x
        return nn.Dense(3)(x)

    check_equivalent(body, (4,))


@settings(max_examples=5)
@given(
    st.integers(1, 3),
    st.sampled_from(["SAME", "VALID", "CIRCULAR", 2]),
    st.integers(1, 2),
    st.integers(1, 2),
    st.integers(1, 2),
    st.sampled_from([nn.max_pool, nn.avg_pool]),
    ACTIVATIONS,
)
def test_convolutions_convert_exactly(dimensions, padding, stride, dilation, groups, pool, activation):
    def body(x):
        spread = {"input_dilation": 2} if padding == 2 and stride == 2 else {}
        x = nn.Conv(
            4, (2, 3, 2)[:dimensions], stride, padding, kernel_dilation=dilation, feature_group_count=groups, **spread
        )(x)
        x = norm(pool(activation(norm(x)), (2,) * dimensions, padding="SAME"))
        return nn.Dense(3)(x.reshape(len(x), -1))

    check_equivalent(body, (5,) * dimensions + (2,))


@settings(max_examples=2)
@given(ACTIVATIONS, ACTIVATIONS, st.booleans())
def test_recurrent_networks_convert_exactly(first, second, flag):
    def body(x):
        x = nn.RNN(nn.SimpleCell(4, first, residual=flag, param_dtype=float), reverse=flag)(x)
        return nn.Dense(2)(nn.RNN(nn.SimpleCell(3, second, param_dtype=float))(x)[:, -1])

    check_equivalent(body, (5, 3))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: nn.Dense(2)(jnp.tanh(nn.Dense(3)(x))), "Dense_0: its input can be negative"),
        (lambda x: nn.Dense(2)(nn.LayerNorm(use_scale=False, use_bias=False)(x)), "LayerNorm_0"),
        (lambda x: nn.RNN(nn.GRUCell(3))(x), "GRUCell"),
        (lambda x: nn.ConvTranspose(2, (2,))(x), "ConvTranspose_0"),
        (lambda x: nn.Dense(2)(x) @ jnp.array([[1.0], [-1.0]]), "dot_general outside its layers"),
        (lambda x: nn.BatchNorm(use_running_average=False)(nn.Dense(2)(x)), "BatchNorm_0.*running averages"),
        (lambda x: nn.Conv(2, (2,))(norm(x)), "BatchNorm_0.*padded convolution"),
        (lambda x: (lambda z: z + 9 * norm(z))(nn.Dense(2)(x)), "BatchNorm_0: the outputs would change"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(body, message):
    with pytest.raises(OptisimError, match=message):
        convert(*random_model(body, (3, 4)))


def test_bounds_come_from_the_activation_or_the_data_and_overruns_are_counted():
    model, variables, x = random_model(
        lambda x: nn.Sequential([nn.Dense(5), nn.relu, nn.Dense(4), photonic_sigmoid, nn.Dense(2)])(x), (4,)
    )
    network, params, report = convert(model, variables, x / 100, headroom=1.0)
    assert [layer.calibrated for layer in report.values()] == [False, True, False]
    assert report["Dense_2"].ceiling == pytest.approx(1.005, rel=2e-3)
    first = variables["params"]["Dense_0"]
    above = np.sum(x @ first["kernel"] + first["bias"] > report["Dense_1"].ceiling)
    assert measure(network, params, x)[1]["Dense_1"].clipped == above > 0
    with pytest.warns(RuntimeWarning, match=f"Dense_1: {above} inputs"):
        jax.block_until_ready(network.apply(params, x))
        jax.effects_barrier()


def test_the_updates_follow_their_formulas():
    params, slope = jnp.array([2.0, 0.0, 0.5]), jnp.array([0.1, -1.0, 1e6])
    for optimiser, expected in (
        (multiplicative(0.5, 3.0), [2 - np.tanh(0.3), 0, 0.25]),
        (clipped_sgd(1.0), [1.9, 1, 0]),
    ):
        updates, _ = optimiser.update(slope, optimiser.init(params), params)
        np.testing.assert_allclose(optax.apply_updates(params, updates), expected, rtol=1e-6)
    with pytest.raises(OptisimError, match="between 0 and 1"):
        multiplicative(1.0)


def test_optics_keep_the_answers_and_a_floor_only_costs_shift():
    model, variables, x = random_model(
        lambda x: nn.Dense(3)(nn.sigmoid(nn.Conv(2, (3,))(x)).reshape(len(x), -1)), (5, 2)
    )
    network, params, _ = convert(model, variables, x)
    expected, murky = model.apply(variables, x), on_attenuators(params, 5.0, 20)
    assert relative_error(network.apply(murky, x), expected) < 1e-4
    assert murky["Dense_0"]["direct"].min() / max(
        murky["Dense_0"][rail].max() for rail in ("direct", "inverted")
    ) == pytest.approx(10**-0.5, rel=1e-3)
    assert relative_error(network.apply(on_attenuators(params, 20.0, 2), x), expected) > 0.02
    for realised in (on_drop_ports(params, RingChip()), on_balanced_banks(params, RingChip())):
        assert 0 < relative_error(network.apply(realised, x), expected) < 0.01
    noisy = network.apply(
        params, jnp.tile(x, (200, 1, 1)), noise={"Conv_0": 0.0, "Dense_0": 0.3}, key=jax.random.key(0)
    )
    assert np.std(noisy - np.tile(expected, (200, 1))) == pytest.approx(0.3, rel=0.05)


@pytest.mark.parametrize(
    "design",
    [
        {"optics": "attenuators", "detector_noise": 1e-4},
        {"architecture": "cnn", "activation": "relu", "hidden": [4], "learning_rate": 0.01},
        {"architecture": "rnn", "hidden": [48], "learning_rate": 0.01, "epochs": 15},
        {"from_scratch": True, "activation": "sigmoid", "outer_rate": 0.1},
    ],
)
def test_runs_learn_and_store_nothing_negative(few_digits, tmp_path, design):
    run = optisim.train(NonNegativeConfig.preset(data=few_digits, image_side=14, **design), tmp_path / "run")
    assert run.metrics["test_accuracy"] > 0.6
    assert run.metrics.get("signed_accuracy") == run.metrics.get("converted_accuracy")
    assert optisim.load_run(run.path).evaluate() == run.metrics
    with np.load(run.path / "params.npz") as stored:
        assert min(array.min() for array in stored.values()) >= 0
