"""Devices, models, a task and a rig as a user would write them."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import optisim


class Filters(optisim.Optics):
    input_shape: tuple = (8, 8)
    count: int = 16

    @property
    def control_shape(self):
        return self.count, math.prod(self.input_shape)

    @property
    def output_shape(self):
        return (self.count,)

    def transfer(self, controls):
        return controls.T / self.control_shape[1]


class Model(nn.Module):
    count: int = 16

    @nn.compact
    def __call__(self, images):
        return nn.Dense(10)(nn.LayerNorm()(Filters(count=self.count)(images[..., 0])))


class Spectrometer(nn.Module):
    outputs: int = 2

    @nn.compact
    def __call__(self, spectra):
        return nn.Dense(self.outputs)(10 * Filters(spectra.shape[1:], 6)(spectra))


class Absolute(optisim.tasks.Task):
    def loss(self, outputs, targets):
        return jnp.abs(outputs - targets).mean()

    def metrics(self, outputs, targets):
        return {"worst": np.abs(outputs - targets).max(), "median": np.median(np.abs(outputs - targets))}


class Rig:
    """Filters with a bent response, uneven detectors, crosstalk and a black level. It shares no code with optisim."""

    def __init__(self, input_shape=(8, 8), count=16):
        self.input_shape, self.control_shape, self.output_shape = input_shape, (count, math.prod(input_shape)), (count,)
        rng = np.random.default_rng(1)
        self.gain, self.black, self.frames = rng.uniform(1, 3, count), rng.uniform(0, 0.1, count), 0

    def capture(self, inputs, controls):
        self.frames += len(inputs)
        light = inputs.reshape(len(inputs), -1) @ (controls**2).T / controls.shape[1]
        return np.clip(self.gain * (light + 0.05 * np.roll(light, 1, axis=1)) + self.black, 0, 1)


class TwoSystems(nn.Module):
    """A metasurface and a light field side by side, as release 0.3.0 trained them."""

    @nn.compact
    def __call__(self, images):
        surface = optisim.MetasurfaceConfig(apertures=64, detector_distance_um=80.0).optics((8, 8), 6)(images[..., 0])
        frames = optisim.LightFieldConfig(image_side=8).optics()(images[..., 0]).reshape(len(images), -1)
        return nn.Dense(10)(jnp.concatenate([surface / (surface.mean(axis=1, keepdims=True) + 1e-30), frames], axis=1))
