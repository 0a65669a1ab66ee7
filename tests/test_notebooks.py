from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from systems import FIVE

# These take longer to optimise than to run.
SMALL = ("chip", "hardware", "microring", "nonnegative", "your_own_device")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FIVE, "led_bench", "chip", "hardware", "your_own_device"])
def test_a_notebook_runs_and_shows_pictures(name, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(name in SMALL))
    notebook = nbformat.read(Path(__file__).parents[1] / "notebooks" / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
