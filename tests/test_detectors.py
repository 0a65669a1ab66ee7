"""Photodetectors, and the scores that are made of their readings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from optisim.hardware.simulated import sensed
from optisim.layers.lightfield import LightFieldNetwork
from optisim.physics.detection import differential_scores, direct_scores
from optisim.physics.photodetector import detect

KEY = jax.random.key(0)


@pytest.mark.parametrize("sensor", [{}, {"full_well_e": 1000.0}, {"full_well_e": 1000.0, "adc_bits": 10}])
def test_read_noise_in_the_dark_has_no_bias(sensor):
    reading = detect(KEY, jnp.zeros(100_000), read_noise_e=5.0, **sensor)
    assert (reading.mean(), reading.var()) == (pytest.approx(0, abs=0.05), pytest.approx(25, rel=0.02))


def test_the_converters_codes_cover_the_black_level_and_the_full_well():
    reading = detect(KEY, jnp.linspace(0, 150, 100_000), read_noise_e=10.0, full_well_e=100.0, adc_bits=2)
    np.testing.assert_allclose(np.unique(reading), [-50, 0, 50, 100], atol=1e-4)


@pytest.mark.parametrize(("well", "bits"), [(0.0, 0), (300.0, 0), (300.0, 6)])
def test_every_setting_can_be_traced(well, bits):
    light, sensor = (
        jnp.linspace(0, 500, 50),
        {"read_noise_e": 3.0, "dark_e": 2.0, "full_well_e": well, "adc_bits": bits},
    )
    np.testing.assert_allclose(jax.jit(detect)(KEY, light, **sensor), detect(KEY, light, **sensor), atol=1e-3)
    gradient = jax.jit(jax.grad(lambda light, sensor: detect(KEY, light, **sensor).sum()))(light, sensor)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(("sensor", "message"), [({"adc_bits": 8}, "full_well_e"), ({"dark_e": -1.0}, "at least 0")])
def test_impossible_sensors_are_refused(sensor, message):
    with pytest.raises(ValueError, match=message):
        detect(KEY, jnp.ones(3), **sensor)


def test_a_rigs_frames_are_codes_from_zero_to_one(rng):
    dark, bright = sensed(rng, np.repeat([[0.0], [2.0]], 8000, axis=1), full_well=255, read_noise=5, bits=8)
    assert (dark.min(), bright.max()) == (0, 1)
    np.testing.assert_allclose(255 * dark, np.rint(255 * dark), atol=1e-4)
    assert np.mean(dark == 0) == pytest.approx(stats.norm.cdf(0.5, scale=5), abs=0.02)


def test_scores_of_negative_readings_are_bounded_and_in_order(rng):
    plus, minus = rng.normal(size=(2, 1000, 4, 1))
    differential, direct = differential_scores(plus, minus), direct_scores(plus[..., 0])
    assert max(np.abs(differential).max(), np.abs(direct).max()) <= 1 + 1e-6
    np.testing.assert_array_equal(np.sign(differential), np.sign(plus - minus)[..., 0])
    np.testing.assert_array_equal(np.argsort(direct), np.argsort(plus[..., 0]))


def test_light_field_scores_of_negative_readings_are_bounded_and_in_order(rng):
    network, frames = LightFieldNetwork((2, 2), (1,), classes=4), rng.normal(size=(500, 2, 2))
    params = network.init(KEY, lambda x, _: x, frames)["params"] | {"layout": jnp.eye(4).reshape(2, 2, 4)}
    scores, _ = network.apply({"params": params}, lambda x, _: x, frames)
    assert np.abs(scores).max() <= 4
    np.testing.assert_array_equal(np.argsort(scores), np.argsort(frames.reshape(-1, 4)))
