import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import central_difference, metasurface_intensity, relative_error

from optisim.physics import diffraction
from optisim.physics.detection import class_scores, differential_scores, direct_scores
from optisim.physics.grids import filled_square, grid_points, square_side
from optisim.physics.propagation import plan_dense
from optisim.physics.waves import Wave

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("strict")]
intensity = jax.jit(diffraction.detector_intensity)


@pytest.fixture
def strict():
    with jax.debug_nans(True):
        yield


def layout(image_shape, apertures, distance=100.0, pitch=10.0):
    rng = np.random.default_rng(1)
    width = square_side(apertures) * pitch
    detector = np.c_[rng.uniform(-width / 3, width / 3, (3, 2)), np.full(3, 2 * distance)]
    points = (grid_points(image_shape, width / max(image_shape), -distance), filled_square(apertures, pitch), detector)
    return (points, rng.uniform(0, 2 * np.pi, apertures).astype(np.float32), rng.uniform(size=(2, len(points[0]))))


def method_of(geometry):
    return type(getattr(geometry.aperture_sum, "propagator", geometry.aperture_sum)).__name__


def chunked(points, wavelength):
    geometry = diffraction.plan_geometry(*points, wavelength, method="dense")
    propagator = plan_dense(points[1], points[0], Wave(wavelength), max_entries=0)
    aperture_sum = diffraction.PropagatedSum(geometry.aperture_sum.outgoing, propagator)
    return diffraction.Geometry(aperture_sum, geometry.apertures, "incoherent")


@pytest.mark.parametrize(
    ("image_shape", "apertures", "wavelength", "distance", "expected"),
    [
        ((28, 28), 112**2, 10.0, 100.0, "MirrorSum"),
        ((28, 28), 56**2, 0.532, 1e6, "MirrorSum"),
        ((7, 5), 21**2, 10.0, 100.0, "MirrorSum"),
        ((5, 8), 1000, 10.0, 100.0, "MirrorSum"),
        ((28, 28), 14**2, 10.0, 100.0, "FftPropagator"),
        ((12, 8), 30**2, 0.532, 1e6, "FftPropagator"),
        ((8, 8), 23**2, 0.532, 1e6, "TablePropagator"),
    ],
)
def test_the_chosen_method_matches_the_float64_sum(image_shape, apertures, wavelength, distance, expected):
    points, phase, _ = layout(image_shape, apertures, distance)
    geometry = diffraction.plan_geometry(*points, wavelength)
    assert method_of(geometry) == expected
    reference = metasurface_intensity(np.eye(len(points[0])), *points, wavelength, phase)
    assert relative_error(jax.jit(diffraction.transfer_matrix)(geometry, phase), reference) < 1e-5


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 400), st.sampled_from(["auto", "fft"]))
def test_any_size_matches_the_float64_sum(height, width, apertures, method):
    points, phase, images = layout((height, width), apertures)
    ours = intensity(diffraction.plan_geometry(*points, 10.0, method=method), phase, images)
    assert relative_error(ours, metasurface_intensity(images, *points, 10.0, phase)) < 1e-5


def test_shuffled_and_shifted_grids_are_still_recognised(rng):
    (source, aperture, detector), phase, images = layout((6, 6), 144)
    points = rng.permutation(source) + np.array([3.3, -7.1, 0]), rng.permutation(aperture), detector
    geometry = diffraction.plan_geometry(*points, 10.0)
    assert method_of(geometry) == "FftPropagator"
    assert (
        relative_error(intensity(geometry, phase, images), metasurface_intensity(images, *points, 10.0, phase)) < 1e-5
    )


@pytest.mark.parametrize(("wavelength", "distance"), [(10.0, 100.0), (0.532, 1e6)])
def test_the_chunked_sum_is_exact_for_scattered_points(rng, wavelength, distance):
    points, phase, _ = layout((30, 30), 1500, distance, pitch=distance / 50)
    points = [p + rng.normal(size=p.shape) for p in points]
    reference = metasurface_intensity(np.eye(900), *points, wavelength, phase)
    assert relative_error(jax.jit(diffraction.transfer_matrix)(chunked(points, wavelength), phase), reference) < 1e-5


@pytest.mark.parametrize("coherence", ["incoherent", "coherent", "fully-incoherent"])
def test_coherence_regimes_at_the_detectors_and_over_the_plane(coherence):
    points, phase, images = layout((6, 6), 144)
    ours = intensity(diffraction.plan_geometry(*points, 10.0, coherence=coherence), phase, images)
    assert relative_error(ours, metasurface_intensity(images, *points, 10.0, phase, coherence)) < 1e-5

    points = *points[:2], grid_points((15, 10), 10.0, 300.0)
    plane = diffraction.plan_plane(*points, 10.0, coherence=coherence)
    ours = jax.jit(diffraction.plane_intensity)(plane, phase, images[0])
    assert relative_error(ours, metasurface_intensity(images[0], *points, 10.0, phase, coherence)) < 1e-5


@pytest.mark.parametrize("method", ["auto", "fft", "dense", "chunked"])
def test_float64_values_and_gradients_match_finite_differences(x64, rng, method):
    points, phase, images = layout((6, 5), 18**2)
    phase, direction = np.float64(phase), rng.normal(size=len(phase))
    geometry = chunked(points, 10.0) if method == "chunked" else diffraction.plan_geometry(*points, 10.0, method=method)
    assert (
        relative_error(intensity(geometry, phase, images), metasurface_intensity(images, *points, 10.0, phase)) < 1e-12
    )
    gradient = jax.jit(jax.grad(lambda p: jnp.log(intensity(geometry, p, images)).sum()))(phase)
    slope = central_difference(
        lambda p: np.log(metasurface_intensity(images, *points, 10.0, p)).sum(), phase, direction
    )
    assert gradient @ direction == pytest.approx(slope, rel=1e-6)


def test_surfaces_vmap_and_pmap_agree(rng):
    points, _, _ = layout((4, 4), 64)
    geometry, phases = diffraction.plan_geometry(*points, 10.0), rng.uniform(0, 6, (3, 64))
    together = jax.jit(diffraction.transfer_matrix)(geometry, phases)
    assert relative_error(jax.jit(jax.vmap(diffraction.transfer_matrix, (None, 0)))(geometry, phases), together) < 1e-6
    assert (
        relative_error(jax.pmap(diffraction.transfer_matrix, in_axes=(None, 0))(geometry, phases[:1]), together[:1])
        < 1e-6
    )


def test_thickness_counts_the_displaced_air():
    assert diffraction.thickness_um(np.pi, 10.0, index=3.0) == pytest.approx(2.5)


def test_scores_follow_their_formulas():
    readings = jnp.array([3.0, 1.0, 1.0, 1.0, 0.0, 2.0, 4.0, 4.0])
    assert np.allclose(direct_scores(readings[:3]), [1, 1 / 3, 1 / 3])
    scores = class_scores(readings, np.array([[0, 2], [4, 6]]), np.array([[1, 3], [5, 7]]))
    assert np.allclose(scores, [0.25, -0.5])


@pytest.mark.parametrize("level", [0.0, 1e-24])
def test_dark_and_faint_light_give_finite_scores_and_gradients(level):
    readings = level * jnp.arange(1.0, 7.0).reshape(3, 2)
    for score in (lambda r: direct_scores(r[:, 0]), lambda r: differential_scores(r[:, :1], r[:, 1:])):
        assert np.allclose(score(readings), score(readings * 1e24))
        assert np.isfinite(jax.jacobian(score)(readings)).all()


def test_the_coherence_length_can_be_traced(rng):
    field, images = jnp.asarray(rng.normal(size=(6, 2)) + 1j * rng.normal(size=(6, 2))), rng.random((1, 2, 3))
    light, lit = jax.jit(diffraction.partly_coherent_light), np.sqrt(images.reshape(6, 1)) * np.asarray(field)
    np.testing.assert_allclose(light(field, images, 0.0)[0], np.sum(np.abs(lit) ** 2, axis=0), rtol=1e-5)
    np.testing.assert_allclose(light(field, images, 1e4)[0], np.abs(lit.sum(axis=0)) ** 2, rtol=1e-4)

    def total(length):
        return light(field, images, length).sum()

    assert jax.grad(total)(1.0) == pytest.approx(float(total(1.01) - total(0.99)) / 0.02, rel=0.01)


@pytest.mark.parametrize("method", ["auto", "dense", "plane"])
def test_fully_incoherent_light_is_absorbed(method):
    points = grid_points((2, 2), 20.0, -50.0), grid_points((4, 4), 10.0), grid_points((1, 1), 10.0, 80.0)

    def light(phase):
        if method == "plane":
            plane = diffraction.plan_plane(*points, 10.0, coherence="fully-incoherent")
            return diffraction.plane_intensity(plane, phase, np.ones(4)).sum()
        geometry = diffraction.plan_geometry(*points, 10.0, coherence="fully-incoherent", method=method)
        return intensity(geometry, phase, np.ones((1, 4))).sum()

    phase = np.linspace(0, 6, 16) + 0j
    assert light(phase + 200j * (np.arange(16) < 8)) / light(phase) == pytest.approx(0.5, rel=1e-5)
    assert light(phase + 1j * np.log(2)) / light(phase) == pytest.approx(0.25, rel=1e-5)  # half of the field
