import itertools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import central_difference, relative_error
from scipy.stats import qmc

import optisim
from optisim import LightFieldConfig
from optisim.hardware.protocol import Shapes
from optisim.physics import lightfield, source_rows
from optisim.physics import polarization as pol
from optisim.systems.lightfield.rig import LightFieldRig

pytestmark = pytest.mark.optimised

BENCH = lightfield.Bench(side=5, width_um=10.0, depth_um=9.0)
POINTS = replace(BENCH, pixel_fill=0.0)


def traced_rays(neuron_um, controls, share, shared_polarizers=False):
    """Every ray past every neuron, one at a time. `share` is how much of a ray a cell takes, by their distance."""
    cells = [(x, y) for y in range(-4, 5, 2) for x in range(-4, 5, 2)]
    matrix = np.zeros((2, 25, 25))
    for (i, start), (o, end) in itertools.product(enumerate(np.array(cells)), repeat=2):
        angle = math.atan2(math.dist(start, end), 9.0)
        taken = np.prod(share(np.abs(start + neuron_um[:, 2:] / 9 * (end - start) - neuron_um[:, :2]) / 2), axis=1)
        passed = np.sin(np.pi / 2 * (taken @ controls)) ** 2
        if not shared_polarizers:
            planes = [(taken > 0) & (neuron_um[:, 2] == z) for z in np.unique(neuron_um[taken > 0, 2])]
            passed = np.prod([taken[plane] @ np.sin(np.pi / 2 * controls[plane]) ** 2 for plane in planes])
        matrix[:, i, o] = np.array([passed, 1]) * math.cos(angle) ** 4 * (angle <= math.radians(35))
    return matrix[0] / matrix[1].sum(axis=0).max()


@pytest.mark.parametrize(("panels", "shared"), [(2, False), (3, False), (2, True)])
def test_panels_match_rays_traced_one_by_one(rng, panels, shared):
    controls = rng.uniform(size=(panels, 5, 5))
    ours = lightfield.transfer_matrix(lightfield.plan_panels(POINTS, panels, shared_polarizers=shared), controls)
    expected = traced_rays(BENCH.panel_neurons(panels), controls.ravel(), lambda d: np.maximum(0, 1 - d), shared)
    assert relative_error(ours, expected) < 1e-5


@pytest.mark.parametrize("shared", [False, True])
def test_loose_neurons_match_rays_traced_one_by_one(rng, shared):
    neuron_um, controls = BENCH.uniform_neurons(rng, 60), rng.uniform(size=60)
    ours = lightfield.transfer_matrix(lightfield.plan_loose(POINTS, neuron_um, shared_polarizers=shared), controls)
    assert relative_error(ours, traced_rays(neuron_um, controls, lambda d: d < 0.5, shared)) < 1e-5


def traced_bundles(bench, neuron_um, controls, shared=False, panels=0):
    """Rays from anywhere in a source to anywhere in a detector, past hard-edged cells. Panels have an opaque frame."""
    pitch, side = bench.width_um / bench.side, bench.side
    centres = pitch * (np.indices((side, side)).reshape(2, -1) - (side - 1) / 2)
    offsets = bench.pixel_fill * pitch * (qmc.Sobol(4, seed=0).random(1024).reshape(-1, 2, 2, 1) - 0.5)
    start, end = (centres + offsets).transpose(2, 1, 0, 3)[..., None]  # (y or x, ray, pair, neuron)
    crossing = start + neuron_um[:, 2] / bench.depth_um * (end - start)
    in_y, in_x = (np.abs(crossing - neuron_um.T[[1, 0], None, None]) < pitch / 2).astype(float)
    turn = np.pi / 2 * controls.ravel()
    summed = in_y * (turn if shared else np.log(np.sin(turn) ** 2)) @ in_x.mT
    passed = (np.sin(summed) ** 2 if shared else np.exp(summed)) * (in_y @ in_x.mT >= panels)
    along_y, along_x = end - start
    angle = np.arctan(np.hypot(along_y, along_x.mT) / bench.depth_um)
    light = np.cos(angle) ** 4 * (angle <= bench.field_of_view_rad / 2)
    matrix, clear = (rays.mean(axis=0).reshape((side,) * 4).swapaxes(1, 2) for rays in (light * passed, light))
    return matrix.reshape(side**2, -1) / clear.sum(axis=(0, 1)).max()


# So deep that every ray is in the cone and of one brightness, which leaves the cells' shadows alone to compare.
DEEP = replace(BENCH, depth_um=200.0)


@pytest.mark.parametrize(
    ("panels", "shared", "fill", "shift_um"),
    [(1, False, 1, 0), (2, False, 1, 0), (3, False, 1, 0), (2, True, 0.7, 0), (3, False, 1, 1.5), (2, True, 0.7, 1.5)],
)
def test_panels_match_rays_from_anywhere_in_their_pixels(rng, panels, shared, fill, shift_um):
    bench, controls = replace(DEEP, pixel_fill=float(fill)), rng.choice([0.05, 0.6, 1], (panels, 5, 5))
    shifts, neuron_um = shift_um * rng.uniform(-1, 1, (panels, 2)), bench.panel_neurons(panels)
    neuron_um[:, :2] += np.repeat(shifts, 25, axis=0)
    array = lightfield.plan_panels(bench, panels, shared_polarizers=shared)
    if shift_um:
        array = jax.jit(lightfield.shifted_panels, static_argnums=1)(array, bench, shifts)
    expected = traced_bundles(bench, neuron_um, controls, shared, panels)
    assert relative_error(jax.jit(lightfield.transfer_matrix)(array, controls), expected) < 0.01


def test_the_edge_of_the_cone_is_averaged_over_the_pixels():
    clear = np.ones((2, 5, 5))
    expected = traced_bundles(BENCH, BENCH.panel_neurons(2), clear)
    assert relative_error(lightfield.transfer_matrix(lightfield.plan_panels(BENCH, 2), clear), expected) < 0.01


@pytest.mark.parametrize("shared", [False, True])
def test_a_loose_neurons_shadow_is_exact_and_many_are_far_closer_than_with_one_ray(rng, shared):
    def errors(count, *fills):
        neuron_um, controls = DEEP.uniform_neurons(rng, count), rng.choice([0.05, 0.8], count)
        expected = traced_bundles(DEEP, neuron_um, controls, shared)
        for fill in fills:
            array = lightfield.plan_loose(replace(DEEP, pixel_fill=float(fill)), neuron_um, shared_polarizers=shared)
            yield np.linalg.norm(jax.jit(lightfield.transfer_matrix)(array, controls) - expected) / np.linalg.norm(
                expected
            )

    assert next(errors(1, 1)) < 0.02
    whole, points = errors(60, 1, 0)
    assert whole < 0.3 * points


def test_a_faultless_rig_has_the_devices_pixels(rng):
    shapes, controls = Shapes((5, 5), (2, 5, 5), (5, 5)), jnp.asarray(rng.choice([0.0, 1], (2, 5, 5)))

    def error(fill):
        rig = LightFieldRig(replace(DEEP, pixel_fill=float(fill)), shapes, severity=0.0)
        frames = jax.jit(rig.expected)(rig.faults, jnp.eye(25).reshape(25, 5, 5), controls).reshape(25, 25)
        return relative_error(
            (frames - 0.002) / 4, lightfield.transfer_matrix(lightfield.plan_panels(DEEP, 2), controls)
        )

    assert error(1) < 0.07 < error(0)


def test_gradients_match_finite_differences_and_closed_cells_stay_finite(x64, rng):
    weights = rng.normal(size=(25, 25))
    for array, shape in (
        (lightfield.plan_panels(BENCH, 2), (2, 5, 5)),
        (lightfield.plan_loose(BENCH, BENCH.normal_neurons(rng)), (75,)),
        (lightfield.plan_loose(BENCH, BENCH.normal_neurons(rng), shared_polarizers=True), (75,)),
    ):
        total = jax.jit(lambda controls, array=array: jnp.sum(weights * lightfield.transfer_matrix(array, controls)))
        controls, direction = rng.uniform(0.1, 0.9, shape), rng.normal(size=shape)
        assert np.vdot(jax.grad(total)(controls), direction) == pytest.approx(
            central_difference(total, controls, direction), rel=1e-6
        )
        assert np.isfinite(jax.grad(total)(0 * controls)).all()


def test_the_folded_readout_equals_summing_the_frames(rng):
    optics = LightFieldConfig(image_side=5).optics(colours=3)
    inputs, controls, weights = (jnp.asarray(rng.uniform(size=s)) for s in ((4, 5, 5, 3), (2, 5, 5, 3), (5, 5, 3, 7)))
    expected = np.einsum("byxc,yxck->bk", optics.light(inputs, controls), weights)
    assert relative_error(optics.weighted_sums(inputs, controls, weights), expected) < 1e-5


def test_x_activation_subtracts_the_turned_frame():
    assert lightfield.x_activation(jnp.array([[[5.0, 1], [2, 3]]])).tolist() == [[[2, -1], [1, -2]]]


@given(st.floats(0, 1), st.floats(0, 1), st.floats(0, 0.2))
def test_malus_matches_jones_and_mueller_calculus(first, second, leakage):
    elements = (pol.rotator(np.pi / 2 * first), pol.rotator(np.pi / 2 * second), pol.polarizer(np.pi / 2, leakage))
    expected = pytest.approx(float(pol.malus(first + second, leakage)), abs=2e-6)
    assert pol.stokes(pol.chain(*elements)[:, 0])[0] == expected
    assert (pol.chain(*map(pol.mueller, elements)) @ jnp.array([1.0, 1, 0, 0]))[0] == expected


def test_wave_plates_and_polarisers_give_textbook_results():
    along_x = jnp.array([1.0 + 0j, 0])
    np.testing.assert_allclose(pol.stokes(pol.retarder(np.pi, np.pi / 8) @ along_x), [1, 0, 1, 0], atol=1e-6)
    np.testing.assert_allclose(
        np.abs(pol.stokes(pol.retarder(np.pi / 2, np.pi / 4) @ along_x)), [1, 0, 0, 1], atol=1e-6
    )
    crossed = pol.mueller(pol.chain(pol.polarizer(0.0, 0.01), pol.polarizer(np.pi / 2, 0.01)))
    assert crossed[0, 0] == pytest.approx(0.01, rel=1e-4)


def test_a_twisted_cell_is_a_stack_of_thin_retarders_and_obeys_gooch_tarry():
    slices = np.asarray(pol.retarder(4.0 / 200, np.pi / 2 * (1 + (np.arange(200) + 0.5) / 200)))
    np.testing.assert_allclose(pol.twisted_nematic(4.0), np.linalg.multi_dot(slices[::-1]), atol=1e-3)
    u = 4.0 / np.pi
    assert abs(pol.twisted_nematic(4.0)[0, 0]) ** 2 == pytest.approx(
        np.sin(np.pi / 2 * np.hypot(1, u)) ** 2 / (1 + u**2), abs=1e-6
    )


def test_voltage_closes_a_cell_only_above_threshold():
    control = np.asarray(pol.control_from_voltage(jnp.linspace(0, 8, 33)))
    np.testing.assert_allclose(control[:5], 1, atol=2e-3)
    assert (np.diff(control[5:]) <= 1e-6).all()
    assert control[-1] < 1e-3


@pytest.mark.parametrize(("fill", "panels", "devices"), [(1.0, 2, 1), (0.0, 3, 1), (0.7, 2, 3)])
def test_a_row_of_sources_at_a_time_gives_the_whole_matrix(fill, panels, devices, rng, monkeypatch):
    bench = lightfield.Bench(side=8, pixel_fill=fill)
    whole, controls = lightfield.plan_panels(bench, panels), rng.random((panels, 8, 8))
    images, weights = rng.random((3, 64)), rng.random((64, 2))
    monkeypatch.setattr(source_rows, "WIDEST_WHOLE", (0, 0))
    monkeypatch.setattr(lightfield, "SHORTEST_STRETCH", 4)

    def by_rows(array, controls, images, weights):
        return source_rows.frames(array, controls, images), source_rows.weighted_sums(array, controls, weights)

    def at_once(array, controls, images, weights):
        return images @ (matrix := lightfield.transfer_matrix(array, controls)), matrix @ weights

    def with_gradients(function, array):
        def run(*arguments):
            found, pull_back = jax.vjp(lambda *arguments: function(array, *arguments), *arguments)
            return *found, *pull_back(found)

        return optisim.devices.spread(run)(controls, images, weights)

    expected = with_gradients(at_once, whole)
    optisim.use_devices(devices)
    for ours, theirs in zip(with_gradients(by_rows, lightfield.plan_panels(bench, panels)), expected, strict=True):
        assert relative_error(ours, np.asarray(theirs)) < 1e-5
