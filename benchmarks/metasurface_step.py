"""A full training step (forward, gradient, Adam) at 12,544 apertures and batch 50, beside its rivals."""

import argparse
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
from steps import step_timer, trainer_and_model
from timing import Peer, report, side_by_side

import optisim
from optisim.physics.detection import direct_scores
from optisim.physics.numerics import matmul
from optisim.physics.waves import Wave


def folded_tables(layout):
    lag = np.fft.fftfreq(224, 1 / 224) * 10.0 + layout.source_um[0, 0] - layout.aperture_um[0, 0]
    spectrum = np.fft.fft2(Wave(10.0).at(lag, lag[:, None], 100.0)) / 16
    outgoing = Wave(10.0, obliquity=1).table(layout.detector_um, layout.aperture_um)
    return jnp.asarray(outgoing.reshape(10, 112, 112)), jnp.asarray(spectrum)


def folded_loss(params, tables, batch, step):
    """The plain way: transform the 224² grid, fold the spectrum to 56², transform back."""
    outgoing, kernel = tables
    spectrum = jnp.fft.fft2(outgoing * jnp.exp(1j * params["phase_rad"]).reshape(112, 112), (224, 224)) * kernel
    field = jnp.fft.ifft2(spectrum.reshape(10, 4, 56, 4, 56).sum((1, 3)))[:, :28, :28].reshape(10, -1)
    intensity = matmul(batch.inputs.reshape(-1, 784), (field.real**2 + field.imag**2).T)
    logits = 40 * direct_scores(intensity)
    accuracy = (logits.argmax(axis=1) == batch.targets).mean()
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean(), accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", help="a Python that has TorchOptics; without it that peer is left out")
    torch_python = parser.parse_args().torch_python

    trainer, model = trainer_and_model(optisim.MetasurfaceConfig.preset("paper", logit_scale=40, batch_size=50))
    network, problem, batch = trainer.network, model.first_problem(trainer), trainer.data.train.take(slice(50))
    tables = folded_tables(network.optics[network.order[0]].layout)
    params = problem.params
    ours = network.task.loss(40 * network.outputs(params, batch.inputs), batch.targets)
    np.testing.assert_allclose(folded_loss(params, tables, batch, None)[0], ours, rtol=1e-4)

    contenders = {
        "optisim": step_timer(problem, 60),
        "folded FFT": step_timer(replace(problem, loss=folded_loss, tables=tables), 60),
    }
    if torch_python:
        peer = Peer(torch_python, "peer_torchoptics.py")
        for way in ("backwards, DIM", "backwards, ASM", "784 sources"):
            contenders[f"TorchOptics, {way}"] = partial(peer.ask, way)
    times = side_by_side(contenders, rounds=4)
    report(
        step_ms={name: round(1e3 * time, 2) for name, time in times.items()},
        times_optisim={name: round(time / times["optisim"], 2) for name, time in times.items()},
    )


if __name__ == "__main__":
    main()
