"""A chip with the user's own band, couplings, lasers and crosstalk, and what its export says."""

import csv

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ring_references import bank_weights

import optisim
from optisim import MicroringConfig, NonNegativeConfig, OptisimError
from optisim.data.crosstalk import CrosstalkMatrix
from optisim.layers.nonnegative import two_rail_layer
from optisim.layers.ring_chip import RingChip
from optisim.systems.microring.optics import HeaterBanks
from optisim.systems.nonnegative.optics import TwoRailNetwork

# A row for each ring and a column for each heater, in nm/mW. It is far from symmetric.
SHIFTS = np.array([[0.20, 0.03, 0.004], [0.008, 0.24, 0.02], [0.001, 0.006, 0.18]])
OWN = {
    "rings": 3,
    "radius_um": 8.0,
    "center_wavelength_um": 1.31,
    "n_eff": 2.6,
    "n_group": 4.0,
    "coupling_in": (0.05, 0.06, 0.045),
    "coupling_drop": (0.045, 0.055, 0.05),
    "lasers_um": (1.3085, 1.3117, 1.31),
}
RAD_PER_MW = 2 * np.pi * SHIFTS * 1e-3 / (np.mean(OWN["lasers_um"]) ** 2 / (4.0 * 16 * np.pi))


@pytest.fixture
def own(tmp_path):
    np.savetxt(tmp_path / "heat.csv", SHIFTS, delimiter=",", header="H1 (nm/mW),H2 (nm/mW),H3 (nm/mW)", comments="")
    return OWN | {"crosstalk_matrix": tmp_path / "heat.csv"}


def independent_weights(heater_mw, scatter_rad, radius_um):
    rings = radius_um, OWN["coupling_in"], OWN["coupling_drop"]
    tunings = (np.float64(heater_mw) - 10) @ RAD_PER_MW.T + scatter_rad
    return np.array([bank_weights(OWN["lasers_um"], *rings, tuning, 30, 3, 2.6, 4.0, 1.31) for tuning in tunings])


def test_the_exported_voltages_give_the_trained_kernel_on_the_users_chip(own, few_digits, tmp_path):
    design = {"image_side": 8, "kernels": [2], "keep_kernels": 0, "epochs": 1, "bank_epochs": 0, "heater_ohm": 400}
    run = optisim.train(MicroringConfig.preset(data=few_digits, **design, **own), tmp_path / "run", pictures=False)
    own["crosstalk_matrix"].unlink()
    run = optisim.load_run(run.path)
    for suffix in ("csv", "npz"):
        run.export(tmp_path / f"chip.{suffix}")
    with (tmp_path / "chip.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:5] == ["layer", "bank", "ring", "heater_mw", "channel_um"]
    table = {name: np.reshape([float(row[name]) for row in rows], (6, 3)) for name in list(rows[0])[1:]}
    np.testing.assert_allclose(table["heater_v"], 0.4 * table["heater_ma"], rtol=1e-5)
    weights = independent_weights(1e3 * table["heater_v"] ** 2 / 400, table["scatter_rad"], table["radius_um"][0])
    np.testing.assert_allclose(weights, table["ring_weight"], atol=2e-4)
    np.testing.assert_allclose(weights, table["target_weight"], atol=2e-3)
    np.testing.assert_allclose(
        (table["bank_gain"] * weights).reshape(2, 9).T, run.params["Conv_0"]["kernel"].reshape(9, 2), atol=3e-3
    )
    with np.load(tmp_path / "chip.npz") as arrays:
        np.testing.assert_allclose(arrays["crosstalk_rad_per_mw"], RAD_PER_MW)
        for name, column in {
            "target_weights": "target_weight",
            "heater_ma": "heater_ma",
            "heater_v": "heater_v",
        }.items():
            np.testing.assert_allclose(arrays[f"Conv_0_{name}"], table[column], rtol=1e-6)

    study = optisim.tolerance(run, values={"crosstalk_error": [1e-4, 20]}, draws=3, images=100)
    slight, severe = study.sweeps["crosstalk_error"].points
    assert slight.mean > severe.mean + 0.05


def test_calibration_does_not_see_the_crosstalks_error(own, rng):
    chip, heater_mw = RingChip(**own, crosstalk_error=0.2, tuning_bits=24), rng.uniform(9, 11, (4, 3))
    error = np.float64(chip.heating_error(0.2)).T
    assert not np.diag(error).any()
    expected = independent_weights(heater_mw, (heater_mw - 10) @ error.T, chip.radii_um)
    np.testing.assert_allclose(chip.weights_at(heater_mw, np.zeros(3)), expected, atol=2e-4)
    assert np.abs(expected - independent_weights(heater_mw, 0, chip.radii_um)).max() > 0.005
    draws = jax.vmap(lambda number: chip.heating_error(0.2, number))(np.arange(500))
    assert np.std(draws[:, 1, 0]) == pytest.approx(0.2 * RAD_PER_MW[0, 1], rel=0.1)
    assert "crosstalk_error" in MicroringConfig.after_training()


def test_the_rig_and_the_surrogate_follow_the_chip(own, rng):
    chip, controls, inputs = RingChip(**own), rng.uniform(0.4, 0.6, (2, 3)), np.eye(3)
    banks = HeaterBanks(chip, (3,), (3, 2))
    expected = 0.5 + independent_weights(chip.heater_mw_for(controls), 0, chip.radii_um).T / 6
    rig = banks.simulated_rig({}, 0, 0.0)
    np.testing.assert_allclose(rig.expected(rig.faults, inputs, controls), expected, atol=1e-3)
    z = dict.fromkeys(("efficiency", "resonance", "gain", "offset", "crosstalk", "temperature", "black"), 0.0)
    np.testing.assert_allclose(banks.surrogate({})(z, None, inputs, controls), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*did not reach")
def test_a_non_negative_network_runs_on_the_chip(own, rng):
    config = NonNegativeConfig.preset(optics="balanced-rings", programming="ring-by-ring", **own)
    config.check_effects()
    direct, inverted = np.float32(rng.random((2, 3, 2)))
    layers = {"Dense_0": two_rail_layer(direct, inverted, np.zeros(2), 1.0)}
    made = TwoRailNetwork(config, (3,), 2).prepared({"layers": layers})["on_rings"]["Dense_0"]
    expected = RingChip(**own, programming="ring-by-ring").realise(direct - inverted)[0]
    np.testing.assert_allclose(made["direct"] - made["inverted"], expected, atol=1e-3)
    with pytest.raises(OptisimError, match="has no effect unless optics"):
        NonNegativeConfig.preset(n_group=3).check_effects()


def test_a_grid_in_gigahertz_is_even_in_frequency():
    np.testing.assert_allclose(np.diff(299_792.458 / RingChip(channel_spacing_ghz=200).channel_um), -200)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lasers_um": (1310, 1311, 1312)}, "units"),
        ({"lasers_um": (1.30, 1.31, 1.32)}, "alias"),
        ({"lasers_um": (1.31, 1.31, 1.312)}, "twice"),
        ({"channel_spacing_ghz": 100}, "leave one out"),
        ({"coupling_in": (0.1, 0.1)}, "2 values for 3 rings"),
        ({"rings": 2, "lasers_um": (), "coupling_in": (), "coupling_drop": ()}, "crosstalk of 3 rings"),
        ({"heater_crosstalk": 0.1}, "no effect"),
        ({"heater_mw_per_pi": 30}, "no effect"),
        ({"coupling": 0.1}, "no effect"),
        ({"channel_spacing": 5}, "no effect"),
    ],
)
def test_a_chip_that_contradicts_itself_is_refused(own, changes, message):
    with pytest.raises(OptisimError, match=message):
        MicroringConfig.preset(**own | changes).check_effects()


@settings(max_examples=60)
@given(
    rings=st.integers(2, 5),
    above=st.sampled_from([None, "Heater {}", "{}"]),
    beside=st.sampled_from([None, "Ring {}", "{}"]),
    start=st.integers(0, 1),
    separator=st.sampled_from(",;\t"),
    scale=st.sampled_from([1, 100]),
)
def test_a_matrix_of_shares_is_read_with_any_labels(tmp_path_factory, rings, above, beside, start, separator, scale):
    shares = np.eye(rings) + 0.07 * np.eye(rings, k=1) + 0.02 * np.eye(rings, k=-1)
    rows = [[beside.format(start + i)] if beside else [] for i in range(rings)]
    rows = [row + [f"{scale * share:.2f}" for share in values] for row, values in zip(rows, shares, strict=True)]
    header = [[""] * bool(beside) + [above.format(start + i) for i in range(rings)]] if above else []
    path = tmp_path_factory.getbasetemp() / "shares.csv"
    path.write_text("\n".join(map(separator.join, header + rows)))
    np.testing.assert_allclose(CrosstalkMatrix.read(str(path)).matrix, shares)


def test_a_matrixs_unit_and_rows_come_from_its_labels_or_from_options(tmp_path):
    def read(text, **options):
        (tmp_path / "m.csv").write_text(text)
        return RingChip(rings=2, crosstalk_matrix={"file": tmp_path / "m.csv", **options})

    bare, heating = "0.2,0.02\n0.01,0.3", np.array([[0.2, 0.02], [0.01, 0.3]])
    np.testing.assert_allclose(read(bare, unit="rad/mW", rows="heaters").heating, heating)
    np.testing.assert_allclose(read(bare, unit="share").heating, heating.T / 0.25 * np.pi / 20)
    labelled = read("K/mW,ring a,ring b\nheater a,0.2,0.02\nheater b,0.01,0.3")
    np.testing.assert_allclose(labelled.heating, heating * 2 * np.pi * 8e-5 / (1.55**2 / (4.2 * 12 * np.pi)))
    assert labelled.crosstalk_matrix.picture().axes[0].get_title() == "m.csv"
    for text, message in {
        bare: "no stated unit",
        "1,0.1,0.2\n0.1,1,0.3": "2 × 3 numbers",
        "0.1,1\n1,0.1": "in one order",
        "1,1\n1,1": "singular",
        "1,0.1\n0.1,-1": "heater 2 moves ring 2",
    }.items():
        with pytest.raises(OptisimError, match=message):
            read(text)
