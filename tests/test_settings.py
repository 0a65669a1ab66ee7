"""Every setting of every system changes the run, or is refused."""

import dataclasses
import hashlib
import itertools
import re
import shutil
from functools import partial
from typing import Literal, get_args, get_origin

import flax.linen as nn
import jax
import numpy as np
import pytest
from own_devices import Filters

from optisim import OptisimError
from optisim.hardware.camera import Camera
from optisim.layers.chip_parts import PoweredBanks
from optisim.layers.cost import Load, cost_of
from optisim.layers.weight_banks import WeightBanks
from optisim.learning.config import SYSTEMS
from optisim.learning.light import light_needed
from optisim.learning.loop import Optimisation
from optisim.learning.model import hooks_of
from optisim.learning.network import Network
from optisim.runs.building import Given
from optisim.runs.training import train_given

TINY = {"image_side": 4, "epochs": 2, "batch_size": 20}
RIG = {"hardware": "simulated", "settings_per_epoch": 1, "frames_per_setting": 4, "validation_frames": 3}
RIG |= {"surrogate_steps": 2, "control_steps": 2}
DETECTOR = {"photons": 100.0, "full_well_e": 30.0}
# For each system its tiny design, and the variants of it in which further settings come into play.
DESIGNS = {
    "model": ({}, [{"data": "colour.npz", **DETECTOR}]),
    "metasurface": (
        {"apertures": 16, "detector_distance_um": 50.0},
        [
            {"layers": 2, "bandwidth": 0.005, "spectrum_um": (10, 10.1), **DETECTOR},
            {"detection": "digital", "data": "colour.npz", "atoms": "atoms.csv"},
        ],
    ),
    "lightfield": (
        {},
        [
            {"array": "uniform", "task": "recognise", **DETECTOR},
            {"array": "custom", "positions": "a.npy", "data": "colour.npz"},
            {"hardware": "simulated", "method": "ideal"},
            {**RIG, "surrogate": "fnn", "layers": 2, "fine_tune_frames": 8},
        ],
    ),
    "microring": (
        {"kernels": (2,), "keep_kernels": 2, "programming": "ring-by-ring"},  # which compiles much faster
        [{"kernels": (4,), "prune_step": 1, **DETECTOR}, {"output_bits": 6}, {}],
    ),
    "nonnegative": ({"hidden": (3,)}, [{"optics": "attenuators", **DETECTOR}]),
    "percolation": ({"voters": 1, "grid_rows": 2, "grid_columns": 2, "bits": 4096}, [{"connectivity": 4}]),
}
# Only for the design in the simulator. The drift per kelvin shows at another temperature, as in a tolerance study.
SIMULATED = {"microring": {"drift_k": 0.01}}
# Other values, where doubling or the next choice gives no valid one.
OTHER = {
    "data": "b.npz",
    "hardware": "simulated",
    "positions": "b.npy",
    "target_class": "1",
    "class_weights": (1, 2, 3),
    "hidden": (2,),
    "kernels": (3,),
    "keep_kernels": 1,
    "rings": 4,
    "coupling_in": (0.03,),
    "coupling_drop": (0.03,),
    "channel_spacing_ghz": 200.0,
    "lasers_um": tuple(1.545 + 0.0015 * ring for ring in range(9)),
    "crosstalk_matrix": "crosstalk.csv",
    "model_fields": '{"width": 3}',
    "imperfections": '{"control_noise": 0.1}',
    "wavelengths": 2,
    "gaps_um": (40,),
    "focal_lengths_um": (100,),
    "masks": ("amplitude",),
    "spectrum_um": (9,),
    "spectrum_weights": (1, 2),
    "regions_um": (0, 0, 5, 5, 9, 0, 5, 5),
    "camera_pixels": (2, 2),
    "spectrum": "spectrum.csv",
    "material": "material.csv",
    "atoms": "atoms.csv",
    "lut": "lut.csv",
    "head": (2,),
    "index": 2.0,
    "pixel_um": 7.0,
    "aperture_rows": 2,
    "contrast": 5.0,
    "photons": 300.0,
    "full_scale": 100.0,
    "full_well_e": 10.0,
    "coherence_length_um": 20.0,
    "schedule": "constant",
    "task": "recognise",
}

# These change only the last figures of a run, so they have a quicker test of their own.
COSTS = {*PoweredBanks.names(), "locking_mw", "thermal_noise_e"} - {*WeightBanks.names()}
# These need an earlier run, a bench that can be registered or a larger budget, which test_real_bench.py has.
OWN_TESTS = {"surrogate_from", "camera_pixel_um", "captures"}
LAB_FILES = {
    "spectrum": "um,power 9.9,1 10.1,2",
    "material": "um,n,k 1,2,0.1 20,3,0.1",
    "atoms": "width_um,phase_rad 2,0 5,2 8,4",
    "lut": "grey,phase_rad,transmission 0,0,0.1 255,5,1",
}


class Head(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, images):
        return nn.Dense(3)(Filters(images.shape[1:3], self.width)(images.mean(axis=-1)))


def other_value(field, value):
    if field.name in OTHER:
        return OTHER[field.name] if value != OTHER[field.name] else field.default
    if get_origin(field.type) is Literal:
        return next(choice for choice in get_args(field.type) if choice != value)
    if field.type is bool:
        return not value
    if field.type is int:
        return value // 2 if value > 3 and field.name != "image_side" else max(2, 2 * value) + (value == 0)
    return 0.7 * value or 0.3


def digest(*things):
    leaves = (leaf if isinstance(leaf, str) else np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(things))
    return hashlib.sha256(repr(list(leaves)).encode()).hexdigest()


class Differs(BaseException):
    pass


class Trial:
    """Records a design's run. A variant is stopped at the first training step, capture or result in which it differs.

    Training steps are compared by their arguments and their traced program, so they need not be compiled and taken.
    """

    def __init__(self, config, patch):
        self.config, self.events, self.replay = config, [], None
        programs, frames, validate = {}, Camera._frames, Network.validate

        def stepping(optimisation, state, tables, data, batches, key, *rest):
            self.event(digest(state, tables, data, batches, jax.random.key_data(key)))
            if optimisation not in programs:
                batch = jax.tree.map(lambda array: array[batches[0]], data)
                program = jax.make_jaxpr(optimisation.step)(state, tables, batch, key)
                programs[optimisation] = digest(re.sub("0x[0-9a-f]+", "", str(program)), program.consts)
            self.event(programs[optimisation])
            return state, 1.0, 0.5

        def capturing(camera, inputs, controls):
            seen = frames(camera, inputs, controls)
            return self.event(digest(inputs, controls, seen), lambda: seen)

        def validating(network, params, split):
            """Not computed again: whatever would change it also changes the test at the end."""
            return self.event(digest(params, split), lambda: validate(network, params, split))

        patch.setattr(Network, "validate", validating)
        patch.setattr(Optimisation, "run", stepping)
        patch.setattr(Camera, "_frames", capturing)
        self.complete(config)

    def event(self, what, compute=lambda: None):
        if self.replay is None:
            self.events.append((what, compute()))
            return self.events[-1][1]
        expected, result = next(self.replay, (None, None))
        if what != expected:
            raise Differs
        return result

    def complete(self, config):
        shutil.rmtree("run", ignore_errors=True)
        given = Given(Head() if config.system == "model" else None)
        run = train_given(config, given, "run", resume=False, overwrite=False, pictures=False)
        metrics = {name: value for name, value in run.metrics.items() if name != "wall_seconds"}
        if hasattr(config, "photons") and not config.hardware_name:
            metrics |= light_needed(run.network, 0.5, 100, 1)
        self.event(digest(run.params, repr(metrics)))
        self.event(digest(hooks_of(run.network).arrays(run.network, run.params)))
        self.event(digest(run.scores(run.test_split().inputs)))

    def verdict(self, field):
        self.replay = iter(self.events)
        try:
            changed = self.config.replace(**{field.name: other_value(field, getattr(self.config, field.name))})
            self.complete(changed)
            return "ignored"
        except Differs:
            return "effective"
        except OptisimError:
            return "refused"


@pytest.fixture
def tiny(digits, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, start in (("a", 0), ("b", 100)):
        keep = start + np.flatnonzero(digits["y_train"][start : start + 200] < 3)
        np.savez(f"{name}.npz", x=digits["x_train"][keep], y=digits["y_train"][keep])
        np.savez("colour.npz", x=digits["x_train"][keep][..., None] * [1, 0.5, 0], y=digits["y_train"][keep])
        np.save(f"{name}.npy", rng.uniform([-4e4, -4e4, 2e4], [4e4, 4e4, 7e4], (20, 3)))
    for name, text in LAB_FILES.items():
        (tmp_path / f"{name}.csv").write_text(text.replace(" ", "\n"))
    np.savetxt("crosstalk.csv", np.eye(9) + 0.05 * np.eye(9, k=1), delimiter=",")
    return lambda system, **changes: SYSTEMS[system].preset(**{"data": "a.npz"} | TINY | DESIGNS[system][0] | changes)


def verdicts(config, fields):
    with pytest.MonkeyPatch.context() as patch:
        trial = Trial(config, patch)
        found = {field.name: trial.verdict(field) for field in fields}
    assert [name for name, verdict in found.items() if verdict == "ignored"] == []
    return found


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
def test_no_setting_is_ignored_and_each_has_an_effect_somewhere(system, tiny):
    fields = [field for field in dataclasses.fields(SYSTEMS[system]) if field.name not in COSTS | OWN_TESTS]
    has_rig = any(field.name == "hardware" for field in fields)
    found = [verdicts(tiny(system, **changes), fields) for changes in [SIMULATED.get(system, {}), *[RIG] * has_rig]]
    waiting = [field for field in fields if all(one[field.name] == "refused" for one in found)]
    if system == "nonnegative":  # its rings are the microring system's, and are slow to calibrate
        waiting = [field for field in waiting if field.name not in WeightBanks.names()]
    for changes in DESIGNS[system][1]:
        here = verdicts(tiny(system, **changes), waiting)
        waiting = [field for field in waiting if here[field.name] == "refused"]
    assert [field.name for field in waiting] == []


@pytest.mark.parametrize(
    ("system", "changes"),
    [("microring", {"locking": 0.5}), ("nonnegative", {}), ("nonnegative", {"optics": "drop-rings"})],
)
def test_each_constant_of_the_cost_changes_it_or_is_refused(system, changes):
    config, load = SYSTEMS[system].preset(**changes), Load(1000, 100, 1, 5000)
    cost = partial(cost_of, loads=[load], multiplications=1e6, passive=not changes)
    for field in (field for field in dataclasses.fields(config) if field.name in COSTS):
        other = config.replace(**{field.name: other_value(field, getattr(config, field.name))})
        figures = [cost(each).metrics() | {"illustrative_constants": ""} for each in (config, other)]
        assert (figures[0] == figures[1]) == (field.name in other.idle_settings()), field.name


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_presets_idle_values_are_refused_from_the_user_and_kept_from_a_runs_own_file(system):
    kind = SYSTEMS[system]
    for (name, values), start in itertools.product(kind.presets.items(), kind.presets):
        config = kind.preset(name)
        config.replace(seed=1).check_effects()
        kind.from_file(start, config.as_dict(), {}).check_effects()
        for setting in values.keys() & kind.preset(start).idle_settings().keys():
            if values[setting] not in (getattr(kind.preset(start), setting), getattr(kind, setting)):
                with pytest.raises(OptisimError, match="has no effect"):
                    kind.from_file(start, {setting: values[setting]}, {}).check_effects()


@pytest.mark.parametrize("system", SYSTEMS)
def test_huge_whole_numbers_are_refused_at_once(system):
    kind = SYSTEMS[system]
    for field in (field for field in dataclasses.fields(kind) if field.type in (int, tuple[int, ...])):
        with pytest.raises(OptisimError, match=field.name):
            kind.preset(**{field.name: 10**13 if field.type is int else (10**13,)})
