"""The public physics gives under `vmap` and `pmap` what it gives one input at a time, and refuses misfits."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optisim.layers.lightfield import LightFieldNetwork
from optisim.layers.metasurface import Metasurface
from optisim.layers.percolation import PercolationLayer
from optisim.layers.ring_chip import RingChip
from optisim.physics import (
    activations,
    bitstreams,
    detection,
    diffraction,
    lightfield,
    microring,
    percolation,
    photodetector,
    polarization,
    resistor_grid,
    stack,
)
from optisim.physics.grids import grid_points

KEY = jax.random.key(0)
POINTS = grid_points((2, 2), 20.0, -50.0), grid_points((4, 4), 10.0), grid_points((1, 2), 20.0, 80.0)


# Each case turns 16 numbers in (0, 1) into a call of every function that it names.
def metasurfaces(x):
    geometry, phase, image = diffraction.plan_geometry(*POINTS, 10.0), 6 * x, x[None, :4]
    field, layers = diffraction.transfer_field(geometry, phase), stack.plan_stack(*POINTS, 10.0, layer_spacing_um=30.0)
    return [
        diffraction.transmission_parts(phase, "incoherent"),
        diffraction.transfer_matrix(diffraction.plan_geometry(*POINTS, 10.0, method="fft"), phase),
        diffraction.detector_intensity(geometry, phase, image),
        diffraction.light_from(field, image, "coherent"),
        diffraction.partly_coherent_light(field, image.reshape(1, 2, 2), 1.0),
        diffraction.plane_intensity(diffraction.plan_plane(*POINTS, 10.0), phase, image[0]),
        diffraction.thickness_um(phase, 10.0, 3.4),
        diffraction.phase_at(phase, 1.1),
        diffraction.in_levels(phase, 8) + diffraction.unrounded_gradient(phase, x),
        stack.stack_field(stack.moved(layers, None, x[:4].reshape(2, 2)), jnp.stack([phase, x])[None]),
    ]


def light_fields(x):
    bench, controls = lightfield.Bench(side=4), jnp.stack([x, 1 - x]).reshape(2, 4, 4)
    panels, weights = lightfield.plan_panels(bench, 2), lightfield.crossing_weights(x, 4)
    loose = lightfield.plan_loose(bench, bench.uniform_neurons(np.random.default_rng(0), 16))
    return [
        lightfield.transfer_matrix(lightfield.shifted_panels(panels, bench, 1e3 * x[:4].reshape(2, 2)), controls),
        lightfield.transfer_matrix(loose, x),
        lightfield.rays_to_matrix(lightfield.sample_panel(controls[0], weights, weights)),
        lightfield.x_activation(controls),
    ]


def rings(x):
    ring, bank, tuning = (0.04, 0.04, 0.99), RingChip(rings=3).bank(), -0.05 - 0.05 * x[:3]
    return [
        microring.all_pass(x, 0.04, 0.99),
        microring.add_drop(x, *ring),
        microring.detuning_for(microring.ring_weight(0.02 + 0.1 * x, *ring), *ring),
        microring.lorentzian_detuning(x - 0.5, *ring),
        microring.with_implicit_gradient(bank, tuning[None]),
        microring.balanced_voltage(x, x**2),
        microring.bank_fields(bank, tuning),
        microring.solve_tuning(bank, microring.bank_weights(bank, tuning), tuning + 0.005),
        microring.quality_factor(1.55, microring.linewidth_um(0.01, microring.finesse(x / 9, 0.04, 0.99))),
        microring.free_spectral_range_um(1.55, 5 + x, 4.2) * microring.field_transmission(x, 3.0),
    ]


def grids(x):
    p = x.reshape(4, 4)
    cells = bitstreams.multiply(bitstreams.encode(KEY, p, 40), bitstreams.pack(jnp.ones((4, 4, 40))))
    threshold = resistor_grid.threshold_between(p > 0.1, p > 0.9, 14.0)
    return [
        jax.value_and_grad(partial(percolation.firing_probability, KEY, bits=40, connectivity=8))(p),
        bitstreams.decode(percolation.digital_neuron(cells, connectivity=4)),
        bitstreams.unpack(resistor_grid.analog_neuron(cells, 14.0, threshold)),
        percolation.connected_to_both(p > 0.4, connectivity=8),
        percolation.exact_curve([0, 0, 2, 4, 1], x),
        resistor_grid.grid_current(p > 0.5, 14.0),
    ]


def detectors(x):
    plus, minus = np.arange(16).reshape(2, 4, 2)
    return [
        detection.direct_scores(x),
        detection.differential_scores(x[plus], x[minus]),
        detection.class_scores(x, plus, minus),
        photodetector.shot_noise(KEY, 30 * x),
        photodetector.detect(KEY, 900 * x, read_noise_e=2.0, full_well_e=800.0, adc_bits=8),
        activations.sinusoidal(x),
        activations.photonic_sigmoid(x),
    ]


def polarizers(x):
    cell = polarization.twisted_nematic(polarization.cell_retardance(polarization.director_tilt(3 * x), 2.4, 0.55))
    parts = polarization.rotator(x), polarization.retarder(x, 0.3), cell, polarization.polarizer(x, 0.01)
    return [
        polarization.mueller(polarization.chain(*parts)),
        polarization.stokes(cell[..., 0]),
        polarization.malus(polarization.control_from_voltage(3 * x)),
    ]


CASES = [metasurfaces, light_fields, rings, grids, detectors, polarizers]
# These take sizes or plain numbers, and run on the host or within the functions above.
NOT_ON_ARRAYS = {
    *("as_points", "absolute_gain", "photon_energy_pj", "neighbourhood", "spanning_counts", "standard_patterns"),
    *("fit_sigmoid", "word_count", "used_bits", "trimmed", "random_words", "share_of", "check_wavelengths"),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_mapping_gives_what_one_call_at_a_time_does(case, rng):
    inputs, single = jnp.asarray(rng.uniform(0.05, 0.95, (2, 16)), float), jax.jit(case)
    expected = jax.tree.leaves(jax.tree.map(lambda *parts: np.stack(parts), *map(single, inputs)))
    for mapped in (jax.jit(jax.vmap(case)), jax.pmap(case)):
        for ours, one_at_a_time in zip(jax.tree.leaves(mapped(inputs)), expected, strict=True):
            np.testing.assert_allclose(ours, one_at_a_time, atol=1e-4 * np.abs(one_at_a_time).max())


def test_no_public_function_is_left_out():
    called = "".join(map(inspect.getsource, CASES))
    modules = activations, bitstreams, detection, diffraction, lightfield, microring, percolation, photodetector
    for module in (*modules, polarization, resistor_grid, stack):
        short = module.__name__.rpartition(".")[2]
        for name, function in vars(module).items():
            if (
                callable(function)
                and not inspect.isclass(function)
                and getattr(function, "__module__", "") == module.__name__
            ):
                assert name.startswith(("_", "plan_")) or name in NOT_ON_ARRAYS or f"{short}.{name}" in called, name


def misfits():
    """Calls whose arguments do not belong together, by a word of their refusal."""
    bench, ones = lightfield.Bench(side=4), jnp.ones
    panels, neuron_um = lightfield.plan_panels(bench, 2), bench.panel_neurons(3)
    geometry, plane = diffraction.plan_geometry(*POINTS, 10.0), diffraction.plan_plane(*POINTS, 10.0)
    layers, field, chip = stack.plan_stack(*POINTS, 10.0), ones((4, 2), complex), RingChip(rings=3)
    wired = {"wiring": {"input": np.full((1, 5, 5), 9)}, "params": {"weight": ones((1, 5, 5))}}
    # These skip the tests' own check of the annotations, which users do not have.
    plain = inspect.unwrap
    yield "controls", lambda: lightfield.transfer_matrix(panels, ones((1, 4, 4)))
    yield "controls", lambda: lightfield.transfer_matrix(panels, ones((3, 4, 4)))
    yield "controls", lambda: lightfield.transfer_matrix(lightfield.plan_loose(bench, neuron_um), ones(10))
    yield "between the sources", lambda: lightfield.plan_loose(bench, 2 * neuron_um)
    yield "shift_um", lambda: lightfield.shifted_panels(panels, bench, ones((3, 2)))
    yield "cells a side", lambda: lightfield.shifted_panels(panels, lightfield.Bench(side=5), ones((2, 2)))
    yield "do not fit", lambda: LightFieldNetwork((4, 4, 3), (1,)).init(KEY, None, ones((1, 3, 4, 4)))
    for option in ({"layers": 3}, {"train_apertures": True}, {"train_detectors": True}):
        yield "need a Stack", partial(Metasurface(**option).init, KEY, geometry, ones((1, 4)))
    yield "coherence", lambda: plain(diffraction.light_from)(field, ones((1, 4)), "Coherent")
    yield "method", lambda: plain(diffraction.plan_geometry)(*POINTS, 10.0, method="direct")
    yield "intensity", lambda: plain(diffraction.light_from)(field, ones((1, 1)), "incoherent")
    yield "4 sources", lambda: diffraction.partly_coherent_light(field, ones((1, 1, 2)), 1.0)
    yield "phase_rad", lambda: diffraction.plane_intensity(plane, ones(1), ones(4))
    yield "intensity", lambda: diffraction.plane_intensity(plane, ones(16), ones(8))
    yield "layer_spacing_um", lambda: diffraction.plane_intensity(plane, ones((2, 16)), ones(4))
    yield "positive", lambda: stack.plan_stack(*POINTS, -10.0)
    yield "phase_rad", lambda: stack.stack_field(layers, ones((1, 1, 1)))
    yield "aperture_um", lambda: stack.moved(layers, ones((1, 2)), None)
    yield "of only 4", lambda: detection.class_scores(ones(4), np.array([[0], [1]]), np.array([[2], [4]]))
    yield "minus", lambda: plain(detection.differential_scores)(ones((2, 3)), ones((2, 1)))
    yield "coupling_in", lambda: microring.plan_bank(np.array([1.55]), np.ones(2), *np.ones((4, 1)))
    yield "tuning_rad", lambda: microring.bank_fields(chip.bank(), ones(2))
    yield "target", lambda: microring.solve_tuning(chip.bank(), ones(1), ones(3))
    yield "target", lambda: chip.program(ones((2, 1)), ones((2, 3)))
    yield "only 4 inputs", lambda: PercolationLayer(1).apply(wired, KEY, ones((1, 4)))


def test_arguments_that_do_not_belong_together_are_refused():
    for word, call in misfits():
        with pytest.raises(ValueError, match=word):
            call()
