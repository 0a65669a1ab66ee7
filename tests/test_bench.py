"""Light budgets, imperfections, and what the metasurface paper leaves open."""

import csv
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import central_difference, metasurface_intensity, metasurface_terms, relative_error
from scipy import stats

import optisim
from optisim import MetasurfaceConfig
from optisim.layers.ring_chip import RingChip
from optisim.learning.light import light_budget
from optisim.physics import diffraction, lightfield
from optisim.physics.grids import grid_points
from optisim.physics.photodetector import detect, photon_energy_pj
from optisim.studies.draws import DrawnMetric
from optisim.studies.tolerances import Point, Sweep
from optisim.systems.metasurface.settings import POINTS
from optisim.systems.microring.detectors import detected_product, passed_share

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).random((3, 4, 4, 1))


def surface(**settings):
    optics = MetasurfaceConfig(apertures=64, detector_distance_um=100, **POINTS | settings).optics((4, 4), detectors=3)
    return optics, jax.jit(optics.init)(KEY, IMAGES[..., 0])["params"], optics.layout


def light(optics, params):
    return jax.jit(optics.apply)({"params": params}, jnp.asarray(IMAGES[..., 0]))


def plain(layout, phase, wavelength=10.0, coherence="incoherent", **moved):
    points = {"source": layout.source_um, "aperture": layout.aperture_um, "detector": layout.detector_um} | moved
    return metasurface_intensity(IMAGES.reshape(3, -1), *points.values(), wavelength, np.ravel(phase), coherence)


@pytest.mark.parametrize("mean", [0.0, 0.3, 12.0, 25.0, 4000.0])
def test_shot_noise_is_poisson(mean):
    counts = np.asarray(jax.jit(detect)(KEY, jnp.full(100_000, mean)))
    at = np.unique(counts)
    assert (at == np.rint(at)).all()
    np.testing.assert_allclose(
        np.searchsorted(np.sort(counts), at, "right") / len(counts), stats.poisson.cdf(at, mean), atol=0.006
    )


def test_read_noise_dark_current_saturation_and_the_converter():
    reading = detect(KEY, jnp.full(50_000, 400.0), read_noise_e=30.0, dark_e=100.0)
    assert (reading.mean(), reading.var()) == (pytest.approx(500, abs=1), pytest.approx(500 + 900, rel=0.03))
    assert np.unique(detect(KEY, jnp.linspace(0, 900, 500), full_well_e=300.0, adc_bits=2)).tolist() == [
        0,
        100,
        200,
        300,
    ]
    assert photon_energy_pj(1.23984) == pytest.approx(1.602e-7, rel=1e-3)


def test_a_clear_sheet_and_clear_panels_pass_the_light_of_free_space():
    # Half-wavelength apertures that fill a wide sheet, tapered so that its edge does not ring.
    aperture = grid_points((400, 400), 0.5)
    incoming, outgoing = metasurface_terms(np.array([[0, 0, -20.0]]), aperture, np.array([[0, 0, 30.0]]), 1.0)
    transfer = abs(np.sum(incoming[0] * outgoing[:, 0] * np.exp(-((np.hypot(*aperture[:, :2].T) / 60) ** 4)))) ** 2
    assert transfer * diffraction.absolute_gain(1.0, 0.25, 2.0) == pytest.approx(2 / (4 * np.pi * 50**2), rel=0.01)
    bench = lightfield.Bench(side=25, depth_um=60_000.0)
    transfer = lightfield.transfer_matrix(lightfield.plan_panels(bench, 2), np.ones((2, 25, 25)))
    assert float(transfer[25**2 // 2].sum()) * bench.absolute_gain() == pytest.approx(1, rel=0.03)


def test_shifting_a_panel_by_a_cell_shifts_its_pattern(rng):
    bench, controls = lightfield.Bench(side=6), rng.random((2, 6, 6))
    array, moved = lightfield.plan_panels(bench, 2), np.zeros((2, 6, 6))
    moved[0, :, 1:], moved[1, :-1] = controls[0, :, :-1], controls[1, 1:]
    shifted = lightfield.shifted_panels(array, bench, bench.pitch_um * jnp.array([[1.0, 0], [0, -1]]))
    assert (
        relative_error(lightfield.transfer_matrix(shifted, controls), lightfield.transfer_matrix(array, moved)) < 1e-5
    )


def test_a_band_sums_over_wavelengths_at_fixed_thickness_with_dispersion():
    optics, params, layout = surface(bandwidth=0.3, wavelengths=3, index=2.0, dispersion_per_um=-0.02)
    thickness = optics.arrays(params)["thickness_um"]
    parts = [plain(layout, 2 * np.pi * thickness * (1 - 0.02 * (w - 10)) / w, w) * (10 / w) ** 2 for w in (9, 10, 11)]
    assert relative_error(light(optics, params), np.mean(parts, axis=0)) < 1e-5


@pytest.mark.parametrize(("length_um", "limit"), [(0.1, "incoherent"), (1e6, "coherent"), (25.0, None)])
def test_partial_coherence_has_both_limits_and_matches_the_mutual_intensity(length_um, limit):
    optics, params, layout = surface(coherence_length_um=length_um)
    incoming, outgoing = metasurface_terms(layout.source_um, layout.aperture_um, layout.detector_um, 10.0)
    field = np.sqrt(IMAGES.reshape(3, -1, 1)) * (incoming * np.exp(1j * np.float64(params["phase_rad"])) @ outgoing)
    coherence = np.exp(-np.sum((layout.source_um[:, None] - layout.source_um) ** 2, axis=2) / (2 * length_um**2))
    expected = np.einsum("bsp,st,btp->bp", field, coherence, field.conj()).real
    assert (
        relative_error(
            light(optics, params), plain(layout, params["phase_rad"], coherence=limit) if limit else expected
        )
        < 1e-5
    )


def test_layers_and_moved_positions_match_the_direct_sum_and_its_slope(x64, rng):
    optics, params, layout = surface(layers=2, layer_spacing_um=50.0, train_apertures=True, train_detectors=True)
    moves = rng.normal(size=(67, 2))

    def direct(moves):
        aperture, detector = np.split(
            np.r_[layout.aperture_um, layout.detector_um] + np.pad(moves, ((0, 0), (0, 1))), [64]
        )
        incoming, outgoing = metasurface_terms(layout.source_um, aperture, detector, 10.0)
        gap = metasurface_terms(layout.source_um, aperture, aperture + np.array([0, 0, 50]), 10.0)[1] * 25 / 10j
        first, second = np.exp(1j * np.asarray(params["phase_rad"][0]))
        return IMAGES.reshape(3, -1) @ abs((incoming * first) @ gap * second @ outgoing) ** 2

    def ours(moves):
        return light(optics, params | {"aperture_move_um": moves[:64], "detector_move_um": moves[64:]})

    assert relative_error(ours(moves), direct(moves)) < 1e-10
    direction, slope = rng.normal(size=moves.shape), jax.grad(lambda m: jnp.log(ours(m)).sum())(moves)
    assert np.vdot(slope, direction) == pytest.approx(
        central_difference(lambda m: np.log(direct(m)).sum(), moves, direction), rel=1e-5
    )
    on_grid = surface(layers=2, layer_spacing_um=50.0)[0]
    assert relative_error(light(on_grid, {"phase_rad": params["phase_rad"]}), direct(0 * moves)) < 1e-10
    plane = diffraction.plan_plane(
        layout.source_um, layout.aperture_um, layout.detector_um, 10.0, layer_spacing_um=50.0
    )
    assert (
        relative_error(
            2.5**2 * diffraction.plane_intensity(plane, params["phase_rad"][0], IMAGES[0].ravel()), direct(0 * moves)[0]
        )
        < 1e-10
    )


@pytest.mark.parametrize(("size_um", "error"), [(0.0, 1e-5), (4.0, 5e-3)])
def test_levels_misalignment_and_detector_size_match_the_direct_sum(size_um, error):
    optics, params, layout = surface(phase_levels=4, misalignment_um=3.0, detector_size_um=size_um)
    phase, within = np.rint(params["phase_rad"] / (np.pi / 2)) * np.pi / 2, grid_points((6, 6), size_um / 6)
    found, errors = light(optics, params), []
    for angle in np.arange(8) * np.pi / 4:
        aperture = layout.aperture_um + 3 * np.array([np.cos(angle), np.sin(angle), 0])
        expected = np.mean(
            [plain(layout, phase, aperture=aperture, detector=layout.detector_um + w) for w in within], axis=0
        )
        errors.append(relative_error(found, expected))
    assert min(errors) < error


def test_rounding_to_two_levels_keeps_the_value_and_borrows_the_unrounded_slope():
    phase = jnp.array([0.4, 2.0, 5.0])

    def transmission(phase):
        rounded = diffraction.in_levels(phase, 2)
        parts = diffraction.transmission_parts(
            rounded + diffraction.unrounded_gradient(phase, phase - rounded), "incoherent"
        )
        return jax.lax.complex(*parts)

    value, slope = jax.jvp(transmission, (phase,), (jnp.ones(3),))
    np.testing.assert_allclose(value, [1, -1, 1], atol=1e-6)
    np.testing.assert_allclose(slope, 1j * np.exp(1j * phase), atol=1e-6)


def test_a_ring_convolution_counts_the_light_of_both_ports(rng):
    chip, images = RingChip(), rng.random((2, 5, 5, 2)).astype(np.float32)
    kernel = jnp.asarray(rng.normal(size=(3, 3, 2, 2)), float)
    realised, programmed = chip.realise(kernel)
    passed, seen = passed_share(chip, programmed, 0), []
    assert 0.9 < passed.min() <= passed.max() < 1
    product = partial(
        detected_product, chip, passed, chip.targets(kernel)[1], lambda light: seen.append(light) or light
    )
    plain = jax.lax.conv(images.transpose(0, 3, 1, 2), realised.transpose(3, 2, 0, 1), (1, 1), "SAME")
    assert relative_error(product(images, realised), plain.transpose(0, 2, 3, 1)) < 1e-5
    # At the middle pixel, each of the two kernels gets the patch's light, less the banks' loss.
    assert seen[0][0, 12].sum() == pytest.approx(2 * images[0, 1:4, 1:4].sum() * float(passed.mean()), rel=0.02)


@pytest.mark.parametrize("system", ["microring", "nonnegative"])
@pytest.mark.slow
def test_photon_noise_falls_with_the_square_root_of_the_light(system):
    run = optisim.load_run(Path(__file__).parent / "reference/format-1" / system)
    network, images = run.network, jnp.asarray(run.test_split().inputs[:200])
    noisy = jax.jit(lambda photons: network.draw(run.params, network.tables, images, KEY, sizes={"photons": photons}))
    exact, bright, dim = (np.asarray(noisy(jnp.float32(photons))) for photons in (1e15, 1e8, 1e6))
    assert relative_error(exact, run.scores(images)) < 1e-3
    assert np.std(dim - exact) == pytest.approx(10 * np.std(bright - exact), rel=0.1)
    budget = light_budget(network, run.params, images, 1e6)
    assert 0 < budget["throughput"] < 1
    assert budget["emitted_photons"] == pytest.approx(
        {"microring": 1, "nonnegative": 2}[system] * 1e6 / budget["throughput"]
    )


def test_the_limit_is_the_last_value_before_a_point_is_lost():
    points = [Point(value, mean, 0, 1) for value, mean in ((1, 0.9), (2, 0.891), (3, 0.88), (4, 0.9))]
    assert (Sweep(0.9, points).limit, Sweep(0.95, points).limit) == (2, None)


@pytest.mark.slow
def test_training_with_imperfections_and_for_brightness(few_digits, cli, refused, tmp_path, monkeypatch):
    config = MetasurfaceConfig.preset(data=few_digits, apertures=784, detector_distance_um=300, epochs=8, batch_size=50)
    config = config.replace(source_distance_um=100, detector_spread=0.25, logit_scale=20, **POINTS)
    ideal = optisim.train(config, tmp_path / "ideal", pictures=False)
    robust = optisim.train(
        config.replace(phase_levels=8, photons=300, logit_scale=8), tmp_path / "robust", pictures=False
    )
    bright = optisim.train(config.replace(brightness_weight=2.0), tmp_path / "bright", pictures=False)
    assert bright.metrics["throughput"] > 1.3 * ideal.metrics["throughput"]
    assert robust.metrics["emitted_photons"] == pytest.approx(300 / robust.metrics["throughput"])
    assert robust.metrics["test_accuracy"] > robust.accuracy_of(ideal.params) + 0.03

    report = cli("tolerance", ideal.path, "--only", "thickness_error_rad", "photons", "--draws", 8)
    assert "light energy pj" in report
    with (ideal.path / "tolerance.csv").open() as file:
        rows = [[float(cell) for cell in row[1:6]] for row in csv.reader(file) if row[0] == "thickness_error_rad"]
    assert rows[0][4] == pytest.approx(ideal.metrics["test_accuracy"])
    assert rows[-1][2] < rows[-1][1] < rows[-1][3] < rows[0][1] - 0.1
    assert "did you mean 'photons'" in refused("tolerance", ideal.path, "--only", "photon")

    traced, draw = [], ideal.network.draw
    monkeypatch.setattr(ideal.network, "draw", lambda *args, **options: traced.append(1) or draw(*args, **options))
    sweep = DrawnMetric(ideal.network, ideal.params, ideal.test_split())
    for size, draws in ((0.1, 8), (0.5, 400)):
        assert sweep(jax.random.split(KEY, draws), thickness_error_rad=size).std() > 0
    assert len(traced) == 1  # so one program, and its memory, serve any size and any number of draws


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        MetasurfaceConfig.preset("bench", apertures=784, detector_distance_um=300, severity=1.5, hardware="simulated"),
        optisim.MicroringConfig.preset("bench", image_side=14, severity=2.0, hardware="simulated"),
        optisim.PercolationConfig.preset(
            "bench", voters=3, grid_rows=4, grid_columns=4, training_bits=64, severity=3.0, hardware="simulated"
        ),
    ],
    ids=lambda config: config.system,
)
def test_functional_learning_runs_on_other_hardware(config, few_digits, tmp_path):
    run = optisim.train(
        config.replace(
            data=few_digits, epochs=3, batch_size=50, settings_per_epoch=8, control_steps=50, surrogate_steps=50
        ),
        tmp_path / "run",
    )
    assert run.metrics["test_accuracy"] > 0.5
    assert abs(run.metrics["test_accuracy"] - run.metrics["surrogate_accuracy"]) < 0.1
    assert optisim.load_run(run.path).evaluate() == run.metrics
    run.export(tmp_path / "controls.csv")
    assert len((tmp_path / "controls.csv").read_text().splitlines()) == 1 + np.prod(
        next(iter(run.network.drivers.values())).control_shape
    )
