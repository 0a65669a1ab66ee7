"""Run folders as releases 0.1.0 and 0.3.0 wrote them (less their pictures) still open, resume and go into a report."""

import csv
import shutil
from html.parser import HTMLParser
from pathlib import Path

import jax
import numpy as np
import pytest
from own_devices import TwoSystems
from PIL import Image
from saved_data import as_format_1_misread
from systems import FIVE

import optisim
from optisim.output.files import read_json, write_json
from optisim.runs.folder import RunFolder
from optisim.runs.run import stored_config
from optisim.settings import read_toml

pytestmark = pytest.mark.optimised

RELEASED = Path(__file__).parent / "reference" / "format-1"
HOSTILE = "=1+1<img src=x onerror=alert(1)>&amp;$x$"


@pytest.mark.parametrize("system", FIVE)
def test_a_released_run_evaluates_as_it_did(system):
    run = optisim.load_run(RELEASED / system)
    again = run.evaluate()
    assert again.keys() - run.metrics.keys() == (
        {"test_whole_pixel_accuracy"} if system in ("metasurface", "lightfield") else set()
    )
    assert again["test_accuracy"] == pytest.approx(run.metrics["test_accuracy"], abs=0.003)


@pytest.mark.parametrize("name", ["metasurface", "lightfield", "model"])
def test_a_run_of_format_2_opens_and_resumes_as_the_points_that_it_was(name, tmp_path):
    stored, given = RELEASED.with_name("format-2") / name, {"model": TwoSystems()} if name == "model" else {}
    stopped = shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("me*", "params*"))
    run = optisim.load_run(stored, **given)
    if given:
        resumed = optisim.fit(TwoSystems(), "mnist-sample", out=stopped, resume=True, pictures=False)
    else:
        resumed = optisim.train(run.config, stopped, resume=True, pictures=False)
    expected, images = np.load(stored / "expected.npz")["test"], run.test_split().inputs[:20]
    np.testing.assert_allclose(run.scores(images), expected, atol=1e-4)
    assert resumed.metrics["test_accuracy"] == pytest.approx(run.metrics["test_accuracy"], abs=0.003)


@pytest.mark.parametrize("run", ["format-1/metasurface", "format-2/metasurface"])
def test_a_released_runs_settings_repeat_it_with_points(run):
    stored = stored_config(RunFolder(folder := RELEASED.parent / run))
    assert stored.is_points and type(stored).from_file("quick", read_toml(folder / "config.toml"), {}) == stored
    assert type(stored).migrated({"index": 3.42, "wavelength_um": 0.532})["index"] == 0


def test_a_released_checkpoint_resumes(cli, tmp_path):
    run = shutil.copytree(RELEASED / "metasurface", tmp_path / "run", ignore=shutil.ignore_patterns("me*", "params*"))
    cli("train", "metasurface", "--resume", "--out", run, "--no-pictures")
    jax.tree.map(
        np.testing.assert_array_equal, *(optisim.load_run(at).params for at in (run, RELEASED / "metasurface"))
    )


@pytest.mark.parametrize("name", ["pictures", "emnist"])
def test_a_released_run_reads_its_users_data_as_it_did(name, small, cli, tmp_path):
    data, run = as_format_1_misread(tmp_path, small), optisim.load_run(RELEASED / f"own-data-{name}")
    expected = np.load(run.path / "expected.npz")  # the scores that the release gave
    np.testing.assert_allclose(run.scores(sorted(data["pictures"].glob("3/*"))), expected["files"], atol=1e-5)
    np.testing.assert_allclose(run.scores(run.test_split(data[name]).inputs), expected["test"], atol=1e-5)
    stopped = shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("me*", "params*"))
    cli("train", "metasurface", "--resume", "--out", stopped, "--data", data[name], "--no-pictures")
    assert optisim.load_run(stopped).evaluate()["test_accuracy"] == run.metrics["test_accuracy"]


def test_a_released_run_is_replaced_cleanly_and_an_edit_to_it_is_named(few_digits, cli, refused, tmp_path):
    run = shutil.copytree(RELEASED / "microring", tmp_path / "run")
    shutil.copy(run / "checkpoint/banks.npz", run / "checkpoint/mine.npz")
    words = ["--data", few_digits, "--image-side", 4, "--apertures", 16, "--epochs", 1, "--no-pictures"]
    cli("train", "metasurface", *words, "--out", run, "--overwrite")
    assert sorted(path.name for path in (run / "checkpoint").iterdir()) == ["mine.npz", "train.npz"]
    config = shutil.copytree(RELEASED / "metasurface", tmp_path / "edited") / "config.toml"
    config.write_text(config.read_text().replace("apertures = 256", "apertures = 64"))
    assert "was edited" in refused("evaluate", config.parent)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_a_report_stands_alone_and_keeps_names_as_text(cli, refused, tmp_path):
    run = shutil.copytree(RELEASED / "metasurface", tmp_path / HOSTILE)
    manifest = read_json(run / "run.json")
    write_json(run / "run.json", manifest | {"class_names": ["<script>x</script>", *"123456789"]})
    Image.new("L", (5, 5)).save(run / "phase_map.png")
    Image.new("L", (5, 5)).save(tmp_path / "private.png")
    (run / "detector_plane.png").symlink_to(tmp_path / "private.png")
    rows = "imperfection,value,mean,low,high,without", "photons,1e6,0.8,0.8,0.8,0.8", "photons,1e3,0.5,0.4,0.6,0.8"
    (run / "tolerance.csv").write_text("\n".join(rows))
    runs, to = [run, *(RELEASED / system for system in list(FIVE)[1:])], tmp_path / "page.html"

    cli("report", *runs, "--no-tolerances", "--to", to)
    page = Page(to)
    assert HOSTILE in page.texts and any("<script>x</script>" in text for text in page.texts)
    assert "script" not in dict(page.tags) and str(tmp_path) not in "".join(page.texts)
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert sum(link.startswith("data:image/png") for link in links) == 2 == len(links) - len(runs)
    assert "exists" in refused("report", run, "--to", to)

    cli("report", *runs, "--no-tolerances", "--to", tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(encoding="utf-8") as file:
        surface, panels, _, rails, grids = csv.DictReader(file)
    assert (surface["run"], surface["devices"]) == ("'" + HOSTILE, "256 apertures, 20 detectors")
    throughput = read_json(run / "metrics.json")["throughput"]
    assert float(surface["light_energy_pj"]) == pytest.approx(
        1e6 / throughput * 6.626e-34 * 2.998e8 / 10e-6 * 1e12, 1e-3
    )
    assert [int(row["parameters"]) for row in (surface, rails, grids)] == [256, 2 * (64 * 8 + 8 * 10) + 18, 20 * 9]
    assert not panels["light_energy_pj"]


@pytest.mark.slow
def test_a_report_measures_missing_tolerances_and_leaves_the_run_alone(tmp_path):
    before = sorted((RELEASED / "percolation").rglob("*"))
    page = Page(optisim.write_report(RELEASED / "percolation", tmp_path / "page.html"))
    assert "From 8 draws on up to 500 images of mnist-sample." in page.texts and page.texts.count("stuck_fraction") == 2
    assert sorted((RELEASED / "percolation").rglob("*")) == before
