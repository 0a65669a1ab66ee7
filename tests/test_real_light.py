"""Sums over the areas of sources, apertures and detectors, against direct float64 integrals."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from references import area_nodes, bench_fields, bench_transfer, central_difference, relative_error

import optisim
from optisim.physics import padded_spread, sampling
from optisim.physics.area_sum import AreaSum
from optisim.physics.diffraction import absolute_gain
from optisim.physics.freespace import FreeSpace
from optisim.physics.grids import grid_points
from optisim.physics.hops import SpectralHop
from optisim.physics.padded_spread import PaddedSpread
from optisim.physics.point_spread import PointSpread
from optisim.physics.real_light import Planner, plan_light, transfer_matrix
from optisim.physics.regions import pixels, rectangles
from optisim.physics.spectrum import lines
from optisim.studies.reproduce import independent

NEAR = rectangles([[0, 0], [60, -30], [-90, 80]], [[10, 10], [20, 8], [10, 10]])
FAR = rectangles([[0, 0], [1000, -500], [-1500, 1500]], 100.0)
DISPLAY = pixels((3, 4), 100.0)
# Each bench with its wavelength, and the reference's Gauss points along a source, an aperture and a detector.
BENCHES = {
    "wide angles": (FreeSpace(pixels((2, 3), 37.0), (12, 14), 10.0, 5.0, NEAR, (50.0, 150.0)), 10.0, (13, 4, 6)),
    "gapless layers": (
        FreeSpace(pixels((3, 3), 23.0, 15.0), (6, 5), 10.0, 10.0, NEAR, (80.0, 60.0, 150.0)),
        10.0,
        (6, 6, 6),
    ),
    "camera": (
        FreeSpace(pixels((2, 2), 23.0), (12, 10), 10.0, 8.0, pixels((6, 7), 15.0), (80.0, 100.0), (200.0,)),
        10.0,
        (7, 6, 6),
    ),
    "in focus": (FreeSpace(DISPLAY, (24, 24), 8.0, 8.0, FAR, (5e4, 5e4), (2.5e4,)), 0.532, (4, 4, 4)),
    "out of focus": (FreeSpace(DISPLAY, (24, 16), 8.0, 7.0, pixels((17, 17), 30.0), (2e4, 3e4)), 0.532, (5, 3, 3)),
    "three visible": (
        FreeSpace(DISPLAY, (8, 8), 8.0, 8.0, FAR, (2e4, 2e3, 3e3, 5e4), (2e4, 0.0, -9e3)),
        0.532,
        (3, 4, 3),
    ),
}
matrix = jax.jit(transfer_matrix)


def random_masks(space):
    return np.exp(2j * np.pi * np.random.default_rng(0).random((1, space.layers, *space.shape)))


def integral(space, wavelength, masks, counts):
    ends = [(regions.centre_um, regions.width_um) for regions in (space.sources, space.detectors)]
    apertures = grid_points(space.shape, space.pitch_um), space.aperture_width_um
    flat = masks.reshape(space.layers, -1)
    return bench_transfer(ends[0], apertures, ends[1], space.gaps_um, wavelength, flat, counts, space.focal_lengths_um)


@pytest.mark.parametrize("name", BENCHES)
def test_the_transfer_matrix_is_within_one_percent_of_the_integral(name):
    space, wavelength, counts = BENCHES[name]
    masks, plan = random_masks(space), plan_light(space, lines(wavelength))
    assert isinstance(plan.shared, PointSpread if "focus" in name else AreaSum)
    reference = integral(space, wavelength, masks, counts)
    assert relative_error(matrix(plan, masks)[0], reference) < 0.005
    if name == "gapless layers":  # the integral has converged, and points are far from it
        assert relative_error(integral(space, wavelength, masks, (4, 5, 5)), reference) < 0.002
        assert relative_error(integral(space, wavelength, masks, (1, 1, 1)), reference) > 0.5


@pytest.mark.slow
def test_convolutions_give_the_integral_and_training_draws_it_without_bias():
    space = FreeSpace(pixels((7, 8), 41.0), (28, 32), 10.0, 5.0, NEAR, (60.0, 200.0))
    masks, exact, sampled = random_masks(space), *(plan_light(space, lines(10.0), samples=n) for n in (0, 1))
    assert all(isinstance(plan.tables.hops[0], SpectralHop) for plan in (exact, sampled))
    some = replace(space, sources=rectangles(space.sources.centre_um[::19], 41.0))
    found = matrix(exact, masks)[0]
    assert relative_error(found[::19], integral(some, 10.0, masks, (15, 3, 6))) < 0.005
    drawn = jax.lax.map(lambda key: transfer_matrix(sampled, masks, key)[0], jax.random.split(jax.random.key(0), 400))
    assert relative_error(drawn.mean(axis=0), found) < 0.05 < relative_error(drawn[0], found) / 4


@pytest.mark.parametrize("name", ["wide angles", "camera"], ids=["from detectors", "from sources"])
def test_fields_computed_afresh_match_their_table(name, monkeypatch):
    space, wavelength, _ = BENCHES[name]
    stored = plan_light(space, lines(wavelength), samples=1)
    monkeypatch.setattr(sampling, "LARGE_TABLE_BYTES", 0)
    direct = plan_light(space, lines(wavelength), samples=1)
    assert type(direct.tables.start) is not type(stored.tables.start)
    assert relative_error(*(matrix(plan, random_masks(space), jax.random.key(0)) for plan in (direct, stored))) < 0.03
    with pytest.raises(ValueError, match="moving_detectors"):
        transfer_matrix(direct, random_masks(space), jax.random.key(0), detector_move_um=np.zeros((3, 2)))


def test_the_small_angle_path_is_taken_only_while_it_is_within_one_percent():
    taken = []
    for distance in (3e4, 1.5e4, 8e3):
        space = FreeSpace(DISPLAY, (48, 48), 8.0, 8.0, rectangles(FAR.centre_um / 2, 20.0), (4e4, distance))
        taken.append(isinstance(Planner(space, lines(0.532)).plan().shared, PointSpread))
        if taken[-1]:
            fast, exact = (
                matrix(plan_light(space, lines(0.532), method=way), random_masks(space)) for way in ("auto", "exact")
            )
            assert np.linalg.norm(fast / exact.max() - exact / exact.max()) < 0.01 * np.linalg.norm(exact / exact.max())
    assert taken[0] and not taken[-1]


def test_a_wide_modulator_keeps_its_aberrations():
    detectors = rectangles([[0, 0], [190, -60], [-120, 170]], 10.0)
    space = FreeSpace(pixels((2, 2), 10.0), (95, 128), 8.0, 8.0, detectors, (8e3, 8e3), (4e3,))
    masks, reference = random_masks(space), integral(space, 0.532, random_masks(space), (6, 3, 6))
    plan = plan_light(space, lines(0.532))
    assert len(plan.shared.aberration_um) == len(detectors)
    assert relative_error(matrix(plan, masks)[0], reference) < 0.005
    without = replace(plan, shared=replace(plan.shared, aberration_um=0 * plan.shared.aberration_um))
    assert relative_error(matrix(without, masks)[0], reference) > 0.03


@pytest.mark.parametrize(("thin", "detectors"), [(False, FAR), (True, rectangles([[-500, 900], [700, 900]], 400.0))])
def test_padded_ffts_give_the_integral_over_a_spectrum_and_its_gradient(thin, detectors, rng, monkeypatch):
    monkeypatch.setattr(padded_spread, "FFT_COST", 0)  # for so few regions they would not be the cheaper
    space = FreeSpace(pixels((1, 2), 100.0), (150, 125), 8.0, 7.0, detectors, (2e5, 2e5), (1e5,), misalignment_um=40.0)
    light, phase = lines(np.linspace(0.5, 0.56, 5), [1, 3, 4, 3, 1]), 2 * np.pi * rng.random((1, 1, *space.shape))
    training, test = plan_light(space, light, samples=1, wavelengths=5, thin_masks=thin), plan_light(space, light)
    assert isinstance(training.shared, PaddedSpread) and len(training.shared.node_um) == 2 * thin

    @jax.jit
    def with_gradient(plan, phase):
        def found(phase):
            return transfer_matrix(plan, lambda um: jnp.exp(0.53j * phase / um), jax.random.key(0), direction=0)[0]

        return found(phase), jax.grad(lambda phase: jnp.log(found(phase)).sum())(phase)

    # Direction 0 moves the layer along x, which is as if both ends had moved the other way.
    ends = (rectangles(regions.centre_um - [40, 0], regions.width_um) for regions in (space.sources, space.detectors))
    moved = replace(space, **dict(zip(("sources", "detectors"), ends, strict=True)))
    reference = sum(
        share
        * (light.weight @ light.wavelength_um / um) ** 2
        * integral(moved, um, np.exp(0.53j * phase / um), (3, 2, 9))
        for um, share in zip(*light, strict=True)
    )
    (ours, gradient), (exact, exact_gradient) = with_gradient(training, phase), with_gradient(test, phase)
    assert relative_error(ours, reference) < 0.02 and relative_error(exact, reference) < 0.005
    assert np.linalg.norm(gradient - exact_gradient) < 0.05 * np.linalg.norm(exact_gradient)


def test_regions_as_wide_as_an_apertures_pattern_do_not_take_padded_ffts(monkeypatch):
    monkeypatch.setattr(padded_spread, "FFT_COST", 0)
    space = FreeSpace(DISPLAY, (24, 24), 8.0, 8.0, rectangles([[0, 0], [900, 0]], 9000.0), (2e5, 2e5), (1e5,))
    training, test = (plan_light(space, lines(0.532), samples=samples) for samples in (1, 0))
    masks = random_masks(space)
    assert relative_error(matrix(training, masks, jax.random.key(0)), np.asarray(matrix(test, masks))) < 0.02


@pytest.mark.slow
def test_a_spectrum_converges_and_training_meets_other_wavelengths():
    space, led = FreeSpace(pixels((2, 2), 100.0), (16, 16), 8.0, 8.0, FAR, (5e4, 5e4)), lines(0.532, 1, 0.1, "gaussian")
    phase, plan = np.angle(random_masks(space)) % (2 * np.pi), plan_light(space, led, reference_um=0.532)
    wavelengths = np.linspace(0.44, 0.624, 47)
    power = np.exp(-4 * np.log(2) * ((wavelengths / 0.532 - 1) / 0.1) ** 2)
    each = [integral(space, w, np.exp(1j * phase * 0.532 / w), (3, 3, 3)) * (0.532 / w) ** 2 for w in wavelengths]
    found = transfer_matrix(plan, lambda wavelength: jnp.exp(1j * phase * 0.532 / wavelength))[0]
    assert relative_error(found, np.average(each, axis=0, weights=power)) < 0.01
    assert not np.isin(
        Planner(space, led, samples=1).spectrum.wavelength_um, Planner(space, led).spectrum.wavelength_um
    ).any()
    np.testing.assert_allclose(lines([0.4, 0.5, 0.7], [1, 0, 3]).gauss_rule(7), [[0.4, 0.7], [0.25, 0.75]])


@pytest.mark.slow
def test_gradients_match_finite_differences_for_phases_and_positions(x64, rng):
    space = FreeSpace(pixels((2, 2), 20.0), (4, 3), 10.0, 5.0, NEAR, (60.0, 50.0, 90.0))
    plan = plan_light(space, lines(10.0), samples=1, moving_apertures=True, moving_detectors=True)
    weights = rng.normal(size=(1, 4, 3))

    def value(point):
        moves = {"aperture_move_um": point[24:48].reshape(4, 3, 2), "detector_move_um": point[48:].reshape(3, 2)}
        return jnp.sum(
            weights * transfer_matrix(plan, jnp.exp(1j * point[:24].reshape(1, 2, 4, 3)), jax.random.key(1), **moves)
        )

    point, both = rng.normal(size=54), jax.jit(jax.value_and_grad(value))
    for part in np.split(np.arange(54), [24, 48]):
        direction = rng.normal(size=54) * np.isin(np.arange(54), part)
        expected = central_difference(lambda at: both(at)[0], point, direction)
        assert both(point)[1] @ direction == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@settings(max_examples=6)
@given(
    wavelength=st.floats(0.4, 12),
    pitch=st.floats(0.3, 20),
    fill=st.sampled_from([0.5, 1.0]),
    gaps=st.lists(st.floats(0.2, 30), min_size=2, max_size=4),
)
def test_a_passive_stack_never_gives_out_more_light_than_it_takes(wavelength, pitch, fill, gaps):
    """The pitch is in wavelengths and the gaps in pitches. The first layer collimates, and one detector spans all."""
    pitch *= wavelength
    gaps, side = tuple(gap * pitch * max(1, pitch / wavelength / 4) for gap in gaps), 4 * pitch
    size = side + min(4 * gaps[-1], 3 * gaps[-1] * wavelength / (fill * pitch))
    space = FreeSpace(pixels((1, 1), pitch), (4, 4), pitch, fill * pitch, pixels((2, 1), size), gaps)
    try:
        plan = plan_light(space, lines(wavelength))
    except ValueError as error:
        assert "scalar optics does not hold" in str(error)
        reject()
    points, weights = area_nodes(grid_points((4, 4), pitch), fill * pitch, 8)
    distance = np.sqrt((points**2).sum(axis=-1) + gaps[0] ** 2)
    masks = np.ones((1, space.layers, 4, 4), complex)
    masks[0, 0] = np.exp(-2j * np.pi * distance @ weights / wavelength).reshape(4, 4)
    taken_in = (fill * pitch) ** 2 * np.sum(distance**-2 @ weights) / (4 * np.pi)
    given_out = matrix(plan, masks).sum() * absolute_gain(wavelength, (fill * pitch) ** 2, size**2)
    assert 0 < given_out <= 1.01 * taken_in <= 1


def frames(config, images, params=None):
    optics = config.optics(images.shape[1:])
    params = params or jax.jit(optics.init)(jax.random.key(0), images)["params"]
    found = np.asarray(jax.jit(optics.apply)({"params": params}, images))
    assert 1e-3 < found.mean() / images.mean() < 10
    return found / optics.layout.reading_scale, optics.arrays(params)


def from_file(design, counts, wavelength=None):
    """The fields that an exported design gives."""
    wavelength, phase = (
        wavelength or design["wavelength_um"],
        design["phase_rad"][0].reshape(-1, len(design["aperture_um"])),
    )
    masks = np.reshape(design.get("amplitude", np.ones_like(phase)), phase.shape) * np.exp(
        1j * phase * design["wavelength_um"] / wavelength
    )
    gaps = (
        -design["source_um"][0, 2],
        *np.resize(design.get("layer_spacing_um", 0), len(phase) - 1),
        design["detector_um"][0, 2],
    )
    planes = ((design[f"{name}_um"], design[f"{name}_width_um"]) for name in ("source", "aperture", "detector"))
    return bench_fields(*planes, gaps, wavelength, masks, counts, list(design.get("focal_length_um", ())))


SMALL = optisim.MetasurfaceConfig(
    apertures=23, pixel_um=12.0, source_distance_um=60.0, detector_distance_um=70.0, detectors=3
)


def test_every_part_of_a_bench_gives_what_its_exported_file_says(rng):
    layers = {
        "layers": 3,
        "gaps_um": (40, 55),
        "focal_lengths_um": (0, 150, 0),
        "masks": ("both", "clear", "amplitude"),
    }
    light = {"colour": True, "spectrum_um": (12, 10, 9), "spectrum_weights": (1, 2, 3), "source_width": 0.7}
    config = SMALL.replace(
        apertures=15, aperture_rows=3, regions_um=[[0, 5, 8, 20], [30, -10, 12, 6]], **layers, **light
    )
    found, design = frames(config, images := rng.random((4, 2, 3, 3)))
    expected = 0
    for channel, (wavelength, share) in enumerate(
        zip(design["spectrum_um"][:, 0], design["spectrum_weight"][:, 0], strict=True)
    ):
        field, by_source, by_detector = from_file(design, (4, 4, 6), wavelength)
        transfer = np.einsum("sapb,a,b,p->sp", abs(field) ** 2, by_source, by_detector, np.array([160, 72]) / 116)
        expected += share * (10 / wavelength) ** 2 * images[..., channel].reshape(4, -1) @ transfer
    assert relative_error(found, expected) < 0.005


@pytest.mark.slow
def test_moved_apertures_and_detectors_are_where_the_file_says(rng):
    params = {"phase_rad": rng.uniform(0, 6, (1, 23)), "aperture_move_um": rng.uniform(-2, 2, (23, 2))}
    params["detector_move_um"] = rng.normal(0, 5, (3, 2))
    found, design = frames(
        SMALL.replace(train_apertures=True, train_detectors=True), images := rng.random((4, 2, 3)), params
    )
    field, by_source, by_detector = from_file(design, (5, 4, 5))
    assert (
        relative_error(
            found, np.einsum("is,sapb,a,b->ip", images.reshape(4, -1), abs(field) ** 2, by_source, by_detector)
        )
        < 0.005
    )


@pytest.mark.parametrize(
    ("light", "length"), [({"coherence": "coherent"}, np.inf), ({"coherence_length_um": 15.0}, 15.0)]
)
def test_coherent_pixels_have_a_size_too(light, length, rng):
    found, design = frames(SMALL.replace(**light), images := rng.random((4, 2, 3)))
    field, by_source, by_detector = from_file(design, (6, 4, 5))
    points = area_nodes(design["source_um"], 12.0, 6)[0].reshape(-1, 2)
    coherence = np.exp(-((points[:, None] - points) ** 2).sum(axis=-1) / (2 * length**2))
    emitted = np.einsum("is,a,sapb->ipbsa", np.sqrt(images.reshape(4, -1)), by_source, field).reshape(4, 3, 25, -1)
    within_a_pixel = by_source @ coherence[:36, :36] @ by_source
    expected = ((emitted @ coherence) * emitted.conj()).real.sum(axis=-1) @ by_detector / within_a_pixel
    assert relative_error(found, expected) < 0.015


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"pixel_um": 20.0, "layers": 2}, {"preset": "slm", "pairs": 1}])
def test_the_check_of_reproduce_agrees(changes, rng):
    changes = {"apertures": 36} | changes
    config = optisim.MetasurfaceConfig.preset(changes.pop("preset", "quick"), **changes).replace(detectors=3)
    found, design = frames(config, np.eye(6, dtype=np.float32).reshape(6, 2, 3))
    checked = independent.transfer_matrix(design)
    assert relative_error(found / found.sum(), checked / checked.sum()) < 0.005


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--layers 2 --layer-spacing-um 12", "near field"),
        ("--preset paper --detector-distance-um 5", "near field"),
        ("--aperture-width 1 --source-distance-um 20", "grazing angles"),
        ("--focal-lengths-um 300", "thin lens"),
        ("--layers 3 --gaps-um 100", "must be 2, not 1"),
        ("--aperture-rows 9", "do not fill"),
        ("--regions-um 0 0 10 10", "takes 20 detectors, and regions_um gives 1"),
        ("--regions-um 0 0 10", "four numbers"),
        ("--detector-size-um 1e6", "make it smaller"),
        ("--spectrum-um 9 10 --spectrum-weights 1", "one value for each"),
        ("--colour", "no colour images"),
        ("--preset slm --hardware simulated --phase-noise-rad 0.3", "has no effect"),
        ("--wavelength-um 0.532 --bandwidth 0.1 --dispersion-per-um -0.1", "set index"),
    ],
)
def test_a_bench_that_cannot_be_simulated_is_refused_with_its_cause(flags, cause, refused, few_digits, tmp_path):
    assert cause in refused("train", "metasurface", *flags.split(), "--data", few_digits, "--out", tmp_path / "run")


def test_large_regions_and_cameras_take_little_memory():
    for changes in ({"detector_size_um": 200.0}, {"camera_pixels": (64, 48)}):
        sums = (
            optisim.MetasurfaceConfig.preset("quick", **changes)
            .optics((28, 28), 3072 if "camera_pixels" in changes else 20)
            .sums
        )
        assert max(sums.training_bytes(100), sums.planners(False)[0].bytes()) < 1e9


@pytest.mark.slow
def test_points_in_green_light_report_whole_pixels_a_true_throughput_and_no_silicon(few_digits, refused, tmp_path):
    green = {"wavelength_um": 0.532, "pitch_um": 8.0, "layers": 2, "layer_spacing_um": 2e3, "apertures": 64}
    far = {"source_distance_um": 2e3, "detector_distance_um": 2e3}
    config = optisim.MetasurfaceConfig.preset(
        "paper", data=few_digits, image_side=4, epochs=3, batch_size=50, **green, **far
    )
    run = optisim.train(config, tmp_path / "run", pictures=False)
    whole = run.evaluate(source_width=1.0, point_apertures=False, point_detectors=False)
    assert run.metrics["test_whole_pixel_accuracy"] == whole["test_accuracy"] != run.metrics["test_accuracy"]
    assert whole.keys() == run.metrics.keys() and run.evaluate(coherence_length_um=1e3)["throughput"] is None
    assert 0 < run.metrics["throughput"] == whole["throughput"] < 64**2 / (4 * np.pi * 2e3**2)
    run.export(tmp_path / "design.npz")
    design = np.load(tmp_path / "design.npz")
    assert design["source_width_um"] == design["detector_width_um"] == 0 and "thickness_um" not in design
    assert "needs a material" in refused("export", run.path, "--to", tmp_path / "solid.stl")


class Imager(nn.Module):
    @nn.compact
    def __call__(self, images):
        bench = optisim.MetasurfaceConfig.preset(
            "slm", apertures=256, pixel_um=900.0, camera_pixels=(4, 5), detector_pitch_um=900.0
        )
        frames = bench.optics((4, 4))(images[..., 0])
        return nn.Dense(10)((frames / frames.mean(axis=(1, 2), keepdims=True)).reshape(len(images), -1))


@pytest.mark.slow
def test_a_bench_with_a_camera_trains_in_a_model_of_ones_own_and_its_widths_are_swept(few_digits, tmp_path):
    run = optisim.fit(Imager(), few_digits, out=tmp_path, image_side=4, epochs=15, learning_rate=0.1)
    assert run.metrics["test_accuracy"] > 0.4 and {"side_view", "phase_map"} <= set(run.pictures)
    found = optisim.tolerance(run, values={"source_width": 0.1, "thickness_error_rad": 3.0}, draws=2)
    narrow, rough = (sweep.points[0].mean for sweep in found.sweeps.values())
    assert narrow == run.evaluate(source_width=0.1)["test_accuracy"] and rough < run.metrics["test_accuracy"] - 0.1
