"""Tiny runs in processes of their own, which can be killed at any chosen change to the disk."""

import itertools
import os
import signal
import sys
import zlib
from pathlib import Path

import jax
import numpy as np

import optisim

SURFACE = {"image_side": 4, "apertures": 16, "epochs": 3, "batch_size": 20, "detection": "direct"}
ON_RIG = {
    "settings_per_epoch": 2,
    "frames_per_setting": 6,
    "validation_frames": 6,
    "surrogate_steps": 2,
    "control_steps": 2,
    # Points, whose surrogate compiles fastest.
    "source_width": 0.0,
    "point_apertures": True,
    "point_detectors": True,
}


class Rig:
    """A modulator whose readings depend smoothly on the inputs and controls. It notes every call in `log`."""

    input_shape, control_shape, output_shape = (4, 4), (1, 16), (10,)

    def __init__(self, log=os.devnull):
        self.log, self.mixing = log, np.random.default_rng(0).random((16, 16, 10))

    def capture(self, inputs, controls):
        with Path(self.log).open("a") as file:
            print(zlib.crc32(inputs.tobytes() + controls.tobytes()), file=file)
        weights = np.einsum("c,cip->ip", 1 + np.cos(2 * np.pi * controls[0]), self.mixing)
        return 0.01 + inputs.reshape(len(inputs), -1) @ weights / 200


def config(data, on_rig=False, **changes):
    return optisim.MetasurfaceConfig.preset(data=data, **SURFACE | (ON_RIG if on_rig else {}) | changes)


def attempt(settings, folder, *, kill_at=None, barrier=None, cache=None, **options):
    """Train in `folder`. Exits with 0, with 3 if optisim refuses, or by SIGKILL just before the `kill_at`th change."""
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    os.chdir(folder)
    changes = itertools.count()

    def kill(event, arguments):
        changing = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "open")
        if changing and str(arguments[0]).startswith("run") and next(changes) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill)
    if barrier:
        barrier.wait(100)
    try:
        optisim.train(settings, pictures=False, **options)
    except optisim.OptisimError as error:
        Path("refusal").write_text(str(error))
        sys.exit(3)
    Path("changes").write_text(str(next(changes)))
