"""The steps of `plain_steps.py` in Chromatix 0.5.0, tuned by hand. Run by `rivals.py`, with a case's file."""

import sys
from functools import partial
from importlib.metadata import version

import chromatix.functional as cx
import jax
import jax.numpy as jnp
import numpy as np
from chromatix import Field, MonoSpectrum
from plain_steps import step_timer, through_boxes
from timing import serve


def backwards(phase, case):
    """The ten detectors' fields go back to the sources, with a propagator that was computed beforehand."""

    def at_sources(outgoing):
        field = Field.build(jnp.pad(outgoing * jnp.exp(1j * phase), (0, 112)), 10.0, MonoSpectrum(10.0))
        return cx.kernel_propagate(field, case["kernel"]).intensity[:112:4, :112:4].ravel()

    return jax.vmap(at_sources)(case["outgoing"]).T


def with_lens(phase, case, together):
    """One point spread for each wavelength, under the same box filters. Chromatix centres its transforms."""

    def spread(wavelength_um):
        mask = jnp.exp(1j * phase * (case["design_um"] / wavelength_um))
        field = Field.build(jnp.pad(mask, [(n // 2, n // 2) for n in mask.shape]), 8.0, MonoSpectrum(wavelength_um))
        return cx.ff_lens(field, 2e5, 1.0).intensity * wavelength_um**2

    return through_boxes(spread, case, together)


case = dict(np.load(sys.argv[1]))
case |= {name: np.fft.fftshift(case[name], axes=-1) for name in ("in_y", "in_x") if name in case}
ways = [backwards] if "kernel" in case else [partial(with_lens, together=together) for together in (False, True)]
timers = [step_timer(way, case) for way in ways]
serve(
    {
        "versions": lambda: {name: version(name) for name in ("chromatix", "jax")},
        "transfer": lambda: jax.jit(ways[-1])(case["phase"], case).tolist(),
        "step": lambda: min(timer() for timer in timers),
    }
)
