"""Every part of every study runs, on a few small images and with the least training."""

from functools import partial

import numpy as np
import pytest
from bench_rigs import DESIGN

from optisim.layers.microring import convert
from optisim.layers.ring_chip import RingChip
from optisim.studies.reproduce import STUDIES, modulator, networks, nonnegative, percolation, reproduce, transform
from optisim.studies.reproduce.study import Study

pytestmark = pytest.mark.slow

TINY = {
    "epochs": 2,
    "batch_size": 20,
    "settings_per_epoch": 2,
    "surrogate_steps": 2,
    "control_steps": 2,
    "validation_frames": 4,
    "fine_tune_frames": 8,
}
BY_SYSTEM = {
    "metasurface": {"apertures": 16},
    "lightfield": {},
    "microring": {"prune_step": 60, "programming": "ring-by-ring"},
    "nonnegative": {"hidden": (2,)},
    "percolation": {"voters": 1, "grid_rows": 2, "grid_columns": 2, "bits": 4096},
}
# The smallest modulator whose camera can be registered.
BENCH = DESIGN | {"detectors": 6, "head": (2,), "captures": 256, "settings_per_epoch": 1, "batch_size": 20}
# Runs that differ only in these share one training. test_settings.py checks that each has its effect.
SHARED = {"lightfield": ("rig_seed", "severity", "target_weight")}
# Each further value in a study's lists would compile another program for the same lines of the study.
SHORTER = {
    "lightfield": {
        "DEAD_FRACTIONS": (0.2,),
        "BUDGETS": (300,),
        "PAPERS_FNN": {"surrogate": "fnn"},
        "METHODS": {"functional": "", "spsa": ""},
    },
    "chip": {
        "NETWORKS": {"lstm": networks.LSTM(2)},
        "PARTS": ("lstm",),
        "CHIPS": 2,
        "convert": partial(convert, chip=RingChip(programming="ring-by-ring")),
    },
    "modulator": {"RIG": (rig := modulator.RIG | {"severity": 1.0}), "TWO_ON_RIG": rig, "TWO_MODULATORS": {}},
    "microring": {"BITS": (4.3,) * 3, "SPACINGS": (5.0,), "BANKS": 20},
    "nonnegative": {"FROM_SCRATCH": nonnegative.FROM_SCRATCH[::7]},
    "percolation": {
        "digital_curve": lambda *_, curve=percolation.digital_curve, **__: curve(4, 256),
        "STREAM_LENGTHS": (4,),
    },
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_runs_whole_at_a_tiny_size(name, digits, tmp_path, monkeypatch):
    configure, train, asked, trained = Study.configure, Study.train, set(), {}

    def shrunk(study, config, data):
        small = {"image_side": 4} | TINY | (BENCH if name == "modulator" else BY_SYSTEM[config.system])
        small = {key: value for key, value in small.items() if hasattr(config, key)}
        small |= {"layers": 2} if config.system == "lightfield" and config.layers > 2 else {}
        small |= {"image_side": 8} if config.system == "lightfield" and config.camera_pixel_um else {}
        idle = config.replace(**small).idle_settings()
        return configure(study, config.replace(**{k: v for k, v in small.items() if k not in idle}), data)

    def train_once(study, name, config, data):
        shrunk(study, config, data).check_effects()
        config = config.replace(**{key: getattr(type(config), key) for key in SHARED.get(config.system, ())})
        if (config, data) not in trained:
            trained[config, data] = train(study, name, config, data)
        return trained[config, data]

    def wants(study, part, data=None, wants=Study.wants):
        asked.add(part)
        return wants(study, part, data)

    for constant, value in SHORTER.get(name, {}).items():
        monkeypatch.setattr(STUDIES[name], constant, value)
    monkeypatch.setattr(Study, "configure", shrunk)
    monkeypatch.setattr(Study, "train", train_once)
    monkeypatch.setattr(Study, "wants", wants)
    monkeypatch.setattr(Study, "pictures", False)
    for constant, value in {"PORTS": 2, "SIDES": (4,), "STEPS_PER_EPOCH": 2}.items():
        monkeypatch.setattr(transform, constant, value)
    keep = np.flatnonzero(digits["y_train"][:250] < (10 if name == "chip" else 3))  # its networks have ten outputs
    np.savez(tmp_path / "d.npz", x=digits["x_train"][keep], y=digits["y_train"][keep])
    np.savez(tmp_path / "c.npz", **np.load(tmp_path / "d.npz"), class_names=["airplane", "b", "c"])
    data = [f"{one}={tmp_path / ('c.npz' if one == 'cifar10' else 'd.npz')}" for one in STUDIES[name].DATA]
    study = reproduce(name, tmp_path / "out", data=data)
    assert asked == set(STUDIES[name].PARTS) and len(study.rows) >= len(asked)
    assert all(any(map(str.isdigit, row.ours)) and "nan" not in row.ours for row in study.rows)
    assert (tmp_path / "out/results.md").read_text(encoding="utf-8") == study.table() + "\n"
