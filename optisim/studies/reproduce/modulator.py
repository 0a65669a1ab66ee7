"""Functional learning of the LED bench, on a simulated rig with a whole camera."""

from typing import Any

from optisim.runs.building import Given, connect, network_for
from optisim.runs.run import Run
from optisim.studies.reproduce.study import Study, accuracy, on_rig, percent
from optisim.systems.metasurface import MetasurfaceConfig

DATA = ("mnist", "fashion-mnist")
PARTS = ("slm", "reuse", "slm-head", "two-modulators")
RIG: dict[str, Any] = {"hardware": "simulated", "severity": 3.0, "camera_pixel_um": 100.0}
# A small bench, since the rig sums every source pixel's light through both modulators for each setting.
TWO_MODULATORS: dict[str, Any] = {
    "image_side": 14,
    "pixel_um": 200.0,
    "layers": 2,
    "apertures": 32**2,
    "pitch_um": 16.0,
    "bandwidth": 0.01 / 0.532,
    "source_distance_um": 150_000.0,
    "layer_spacing_um": 15_000.0,
    "detector_distance_um": 150_000.0,
    "focal_lengths_um": (150_000.0, 150_000.0),
    "pairs": 1,
    "detector_pitch_um": 900.0,
    "detector_size_um": 200.0,
    "wavelengths": 1,
    "learning_rate": 0.2,
    "epochs": 15,
}
# Both have a rig's whole aberration over half a millimetre, so this one is milder.
TWO_ON_RIG: dict[str, Any] = RIG | {"severity": 1.5, "surrogate_steps": 50, "control_steps": 120}


def reproduce(study: Study) -> None:
    """Train each bench in the simulator, deploy that design on a faulty rig, and train on the rig."""

    def trained(name: str, preset: str, data: str = "mnist", **changes: Any) -> Run:
        return study.train(name, MetasurfaceConfig.preset(preset, **changes), data)

    def compare(name: str, preset: str, rig: dict[str, Any], target: str = "", **design: Any) -> None:
        ideal, run = trained(name, preset, **design), trained(f"{name}-on-rig", preset, **design, **rig)
        study.report(f"{name} in the simulator", "mnist", percent(ideal.metrics["test_accuracy"]))
        deployed = _deployed(ideal, run)
        study.report(
            "that design on the registered rig", "mnist", percent(deployed), target=target and "loses ≥ 30 points"
        )
        study.report(f"{name} by functional learning", "mnist", on_rig(run), target=target)

    if study.wants("slm", "mnist"):
        compare("slm", "slm", RIG, "within 3 points of the simulator, from ≤ 2,048 captures")
    if study.wants("reuse", "mnist") and study.wants("reuse", "fashion-mnist"):
        first = trained("slm-on-rig", "slm", **RIG)
        study.report("a full run", "fashion-mnist", on_rig(trained("slm-on-rig", "slm", "fashion-mnist", **RIG)))
        run = trained("slm-reused", "slm", "fashion-mnist", **RIG, surrogate_from=first.path)
        target = "within 1 point, from ≤ 128 captures"
        study.report("with the surrogate from MNIST", "fashion-mnist", on_rig(run), target=target)
    if study.wants("slm-head", "mnist"):
        run = trained("slm-head-on-rig", "slm-head", **RIG)
        study.report("slm-head by functional learning", "mnist", on_rig(run))
    if study.wants("two-modulators", "mnist"):
        compare("two-modulators", "slm", TWO_ON_RIG, **TWO_MODULATORS)


def _deployed(ideal: Run, on_rig: Run) -> float:
    """The accuracy of a design on another run's rig, which is registered afresh and read at the design's detectors."""
    network = network_for(on_rig.config, Given(), ideal.network.task, ideal.network.spec)
    return accuracy(connect(network, None, ideal.params), ideal.params, ideal.test_split())
