"""Fitting a ring to synthetic sweeps, in the forms that labs save them in."""

import json
import tomllib

import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from ring_references import ring_powers, synthetic_sweep

from optisim import MicroringConfig, OptisimError, fit_ring
from optisim.data.ring_sweep import read_sweep

ALL_PASS = {"coupling_drop": 0, "loss_db_cm": 60, "span_um": 0.03, "points": 2000}


@pytest.fixture
def sweep(tmp_path, rng):
    def write(header="wavelength (nm),through (dBm),drop (dBm)", name="sweep.csv", **design):
        np.savetxt(tmp_path / name, synthetic_sweep(rng, **design), "%.9g", ",", header=header, comments="")
        return tmp_path / name

    return write


def assert_recovers(ring, *truth):
    np.testing.assert_allclose([part.value for part in ring], truth, rtol=0.05)
    assert all(abs(value - true) <= 3 * spread <= 0.3 * true for (value, spread), true in zip(ring, truth, strict=True))


def test_one_file_gives_the_measured_spectrum_and_a_chip_that_calibrates(sweep, cli, refused, tmp_path, rng):
    file = sweep("$\\x$ nm,through (dBm),drop (dBm)", 'a $\\b$ "ring".csv', coupling_in=0.06, coupling_drop=0.06)
    command = "fit-ring", file, "--radius-um", 10, "--through", "through", "--drop", 3, "--to", tmp_path / "ring.toml"
    found = json.loads(cli(*command, "--json"))
    assert found["fsr_um"] == pytest.approx(found["center_wavelength_um"] ** 2 / (4.2 * 20 * np.pi), rel=1e-3)
    assert [found[name] for name in ("coupling_in", "loss_db_cm")] == pytest.approx([0.06, 10], rel=0.05)
    assert float(found["notes"][0].split("gain at ")[1].split()[0]) == pytest.approx(-1.5, abs=0.1)
    with Image.open(tmp_path / "ring.png") as picture:
        assert np.asarray(picture).std() > 10

    cli("spectrum", tmp_path / "ring.toml", "--to", tmp_path / "s.csv")
    wavelength_um, *ports = np.loadtxt(tmp_path / "s.csv", delimiter=",", skiprows=1).T
    np.testing.assert_allclose(ports, ring_powers(wavelength_um, 10, 0.06, 0.06), atol=0.02)

    config = MicroringConfig.from_file("quick", tomllib.loads((tmp_path / "ring.toml").read_text("utf-8")), {})
    config.check_effects()
    assert (config.rings, config.n_group) == (5, found["n_group"])
    assert config.calibrate(rng.normal(size=(9, 4))).unreached == 0

    (tmp_path / "ring.toml").unlink()
    assert "ring.png exists" in refused(*command)


def test_an_all_pass_ring_has_two_solutions(sweep):
    file = sweep(**ALL_PASS, coupling_in=0.2)
    fit = fit_ring(file, radius_um=10, through=2, coupled="over")
    over, under = fit.rings.values()
    assert_recovers(over, 0.2, 0, 60)
    assert_recovers(under, 1 - 10 ** (-60 * 20e-4 * np.pi / 10), 0, -10 * np.log10(0.8) / (20e-4 * np.pi))
    assert "cannot be told apart" in fit.report()


def test_unequal_couplers_need_the_drop_ports_gain(sweep):
    file = sweep(coupling_in=0.05, coupling_drop=0.08, loss_db_cm=30, span_um=0.03, points=2000)
    assert_recovers(fit_ring(file, radius_um=10, through=2, drop=3, drop_gain_db=-1.5).ring, 0.05, 0.08, 30)
    with pytest.raises(OptisimError, match="more light than it gets"):
        fit_ring(file, radius_um=10, through=2, drop=3, drop_gain_db=-6)


@pytest.mark.parametrize(
    ("design", "options"),
    [
        pytest.param({"coupling_in": 0.004, "ripple_db": 0.02, "noise_db": 0.02}, {}, id="shallow"),
        pytest.param({"coupling_in": 0.03, "ripple_db": 0.4}, {}, id="ripple"),
        pytest.param({"coupling_in": 0.002, "loss_db_cm": 3, "points": 40_000}, {}, id="high Q"),
        pytest.param({"radius_um": 120, "coupling_in": 0.25, "loss_db_cm": 50, "span_um": 0.004}, {}, id="low Q"),
        pytest.param({"coupling_in": 0.03, "split_rad": 0.25}, {}, id="split"),
        pytest.param({"coupling_in": 0.05, "span_um": 0.009, "envelope_db": 1}, {"n_group": 4.2}, id="one resonance"),
        pytest.param({"coupling_in": 0.05, "span_um": 0.1, "points": 6000, "envelope_db": 70}, {}, id="dark edges"),
        pytest.param({"coupling_in": 0.05, "coupling_drop": 0.05}, {"add_drop": True}, id="drop port not measured"),
    ],
)
def test_rings_of_many_kinds_are_recovered(design, options, rng, tmp_path):
    design = {"radius_um": 10} | ALL_PASS | design
    np.save(tmp_path / "sweep.npy", synthetic_sweep(rng, **design))
    fit = fit_ring(tmp_path / "sweep.npy", radius_um=design["radius_um"], through=2, **options)
    assert_recovers(fit.ring, design["coupling_in"], design["coupling_drop"], design["loss_db_cm"])
    assert fit.n_group.value == pytest.approx(4.2, rel=1e-3)
    assert ("are split" in fit.report()) == ("split_rad" in design)
    MicroringConfig.from_file("quick", tomllib.loads(fit.toml()), {}).check_effects()


def test_a_matlab_file_of_linear_powers_against_falling_metres(rng, tmp_path):
    nm, through, drop = synthetic_sweep(rng, span_um=0.03, points=2000)[::-1].T
    powers = 10 ** (np.column_stack([through, drop]) / 10)
    powers[100, 0] = np.nan
    scipy.io.savemat(tmp_path / "scan.mat", {"scandata": {"wavelength": nm * 1e-9, "power": powers, "speed": 40}})
    assert_recovers(
        fit_ring(tmp_path / "scan.mat", radius_um=10, through="power_1", drop="power_2").ring, 0.05, 0.05, 10
    )


def test_a_wrong_series_is_refused_and_the_right_one_named(rng, refused, tmp_path):
    nm, through, drop = synthetic_sweep(rng, span_um=0.03, points=2000).T
    dark = -70 + 10 * np.log10(rng.exponential(size=(2, len(nm))))
    rows = {"wavelength": nm, "channel_1": dark[0], "channel_2": through, "channel_3": dark[1], "channel_4": drop}
    lines = (",".join([name, *map("{:.8g}".format, values)]) for name, values in rows.items())
    (tmp_path / "rows.csv").write_text("# Test:\tLaser Sweep\n#Metric Tag, value [, value]\n" + "\n".join(lines))
    for flags, message in {
        "--through 1": "is the wavelength",
        "--through 2 --drop 4": "through port is probably 3 (channel_2)",
        "--through channel_4": "through port is probably 3 (channel_2)",
        "--through 3 --drop 4": "drop port is probably 5 (channel_4)",
        "--through 3 --drop 5 --coupled over": "--coupled has no effect",
        "--through 3 --drop-gain-db 0": "--drop",
        "--through 3 --n-group 4": "leave out --n-group",
        "--through 3 --radius-um 100": "group index of 0.42",
    }.items():
        assert message in refused("fit-ring", tmp_path / "rows.csv", "--radius-um", 10, *flags.split())


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"coupling_in": 0, "ripple_db": 0}, "no dips"),
        ({"coupling_in": 0, "ripple_db": 0.5, "ripple_um": 0.008}, "no dips"),
        ({"span_um": 0.009}, "give --n-group"),
    ],
)
def test_a_sweep_without_enough_resonances_is_refused(sweep, design, message):
    with pytest.raises(OptisimError, match=message):
        fit_ring(sweep(**ALL_PASS | design), radius_um=10, through=2)


@settings(max_examples=40)
@given(
    unit=st.sampled_from([("nm", 1e3), ("µm", 1), ("m", 1e-6)]),
    power_unit=st.sampled_from(["dBm", "mW"]),
    peak_db=st.sampled_from([-30, 0, 3]),
    separator=st.sampled_from(",;\t"),
    forms=st.sets(st.sampled_from(["named", "rows", "falling"])),
)
def test_every_form_of_a_table_gives_the_same_sweep(tmp_path_factory, unit, power_unit, peak_db, separator, forms):
    wavelength_um = np.linspace(1.54, 1.56, 50)
    power = 10 ** (peak_db / 10) * (1 - 0.97 * np.exp(-((np.arange(50) - 20.0) ** 2)))
    values = np.column_stack([wavelength_um * unit[1], 10 * np.log10(power) if power_unit == "dBm" else power])
    cells = values[:: -1 if "falling" in forms else 1].astype(str)
    cells = np.vstack([[f"Wavelength [{unit[0]}]", f"Power [{power_unit}]"], cells]) if "named" in forms else cells
    path = tmp_path_factory.getbasetemp() / "forms.csv"
    path.write_text("\n".join(map(separator.join, cells.T if "rows" in forms else cells)), "utf-8")
    read = read_sweep(path)
    axis, (found,) = read.powers(read.port(2, "--through"))
    np.testing.assert_allclose([1 / axis[::-1], found[::-1]], [wavelength_um, power], rtol=1e-9)
