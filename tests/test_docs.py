import ast
import doctest
import graphlib
import importlib
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest

import optisim
from optisim.studies.sweeps.grid import read_grid
from optisim.systems.microring.spectrum import read_bank

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = [module.name for module in pkgutil.walk_packages(optisim.__path__, "optisim.") if "__main__" not in module.name]
MODULES = {name: importlib.import_module(name) for name in NAMES}
LAYERS = ["cli", "studies", "systems", "runs", "learning", "tasks", "hardware", "layers", "data", "output", "physics"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    assert len(names) > 1


@pytest.mark.parametrize(
    "name", [name for name, module in MODULES.items() if ">>>" in Path(module.__file__).read_text(encoding="utf-8")]
)
def test_the_docstrings_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(MODULES[name])
    assert tried and not failed


def test_imports_point_down_and_form_no_circle():
    graph = {}
    for name, module in MODULES.items():
        nodes = [n for n in ast.walk(ast.parse(Path(module.__file__).read_bytes())) if isinstance(n, ast.ImportFrom)]
        named = [(f"{node.module}.{alias.name}", node.module) for node in nodes for alias in node.names]
        graph[name] = {next(filter(MODULES.__contains__, pair), None) for pair in named} - {None}
    graphlib.TopologicalSorter(graph).prepare()
    rank = {name: LAYERS.index(part) for name in MODULES if (part := name.split(".")[1]) in LAYERS}
    assert [(a, b) for a in rank for b in graph[a] if rank.get(b, len(LAYERS)) < rank[a]] == []


def test_the_example_bank_is_valid(tmp_path):
    (tmp_path / "bank.toml").write_text(blocks(ROOT / "docs/microring.md", "toml")[0], encoding="utf-8")
    assert len(read_bank(tmp_path / "bank.toml").spectrum()["drop"]) == 3


def test_the_example_sweep_is_valid():
    grid = read_grid(tomllib.loads(blocks(ROOT / "docs/sweeps.md", "toml")[0]), {})
    assert len({grid.config(point) for point in grid.points()}) == 18


def test_the_api_page_has_every_top_level_name_and_none_that_is_gone():
    top, _, modules = (ROOT / "docs/api.md").read_text(encoding="utf-8").partition("## `optisim.physics`")
    assert all(re.search(rf"`{name}[`(]", top) for name in optisim.__all__)
    for module, names in re.findall(r"^\| `([\w.]+)` \|([^|]+)", modules, re.MULTILINE):
        imported = importlib.import_module(f"optisim.{module}" if "." in module else f"optisim.physics.{module}")
        assert set(re.findall(r"`(\w+)`", names)) <= set(dir(imported))


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
