"""Running the notebooks, which are committed without their outputs. The results are kept in `build/notebooks`."""

import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NAMES = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
KEPT = ROOT / "build" / "notebooks"


def run_notebook(name):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=600).execute(cwd=folder)
    KEPT.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, KEPT / f"{name}.ipynb")
    return notebook


def with_outputs(name):
    """The notebook as it last ran, unless it or the package has changed since."""
    kept, sources = KEPT / f"{name}.ipynb", [ROOT / "notebooks" / f"{name}.ipynb", *(ROOT / "optisim").rglob("*.py")]
    is_fresh = kept.exists() and kept.stat().st_mtime > max(source.stat().st_mtime for source in sources)
    return nbformat.read(kept, as_version=4) if is_fresh else run_notebook(name)
