import pytest
from notebook_runs import NAMES, run_notebook
from systems import FIVE

# These take longer to optimise than to run.
SMALL = ("chip", "hardware", "microring", "nonnegative", "your_own_device")


@pytest.mark.slow
@pytest.mark.parametrize("name", dict.fromkeys([*FIVE, *NAMES]))
def test_a_notebook_runs_and_shows_pictures(name, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(name in SMALL))
    outputs = [output for cell in run_notebook(name).cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
