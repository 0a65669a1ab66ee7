"""MkDocs hooks for the pages that are made from other files: the README, the notebooks and the docstrings."""

import posixpath
import re

from mkdocs.structure.files import File
from nbconvert import MarkdownExporter
from notebook_runs import NAMES, ROOT, with_outputs

import optisim

# Where files from outside `docs` go in the site.
MOVED = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "notebooks": "notebooks/index.md"}
MOVED |= {f"notebooks/{name}.ipynb": f"notebooks/{name}.md" for name in NAMES}
COPIED = ("CITATION.cff", "examples/tio2_pillars.py")


def _notebook_pages():
    titles = {}
    for name in NAMES:
        notebook = with_outputs(name)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]  # that is progress
        text, made = MarkdownExporter().from_notebook_node(notebook, {"output_files_dir": name})
        titles[name] = re.search(r"^# (.*)", text, re.MULTILINE)[1]
        yield f"notebooks/{name}.md", text
        yield from ((f"notebooks/{path}", picture) for path, picture in made["outputs"].items())
    about = "To run them, use `uv run --with jupyterlab jupyter lab notebooks` in a clone."
    yield MOVED["notebooks"], f"# Notebooks\n\n{about}\n\n" + "".join(f"- [{titles[n]}]({n}.ipynb)\n" for n in NAMES)


def _reference_pages():
    """The docstrings of the names that the page on the Python API lists."""
    names = {"optisim": [f"optisim.{name}" for name in optisim.__all__], "physics": [], "parts": []}
    names["optisim"] += [f"optisim.hardware.{name}" for name in optisim.hardware.__all__]
    tables = (ROOT / "docs/api.md").read_text(encoding="utf-8").partition("## `optisim.physics`")[2]
    for module, listed in re.findall(r"^\| `([\w.]+)` \|([^|]+)", tables, re.MULTILINE):
        page, path = ("parts", f"optisim.{module}") if "." in module else ("physics", f"optisim.physics.{module}")
        names[page] += [f"{path}.{name}" for name in re.findall(r"`(\w+)`", listed)]
    for page, title in (("optisim", "optisim"), ("physics", "Physics"), ("parts", "Parts for your own loop")):
        yield f"reference/{page}.md", f"# {title}\n\n" + "".join(f"::: {name}\n\n" for name in names[page])


def on_files(files, config):
    pages = {MOVED[name]: (ROOT / name).read_bytes() for name in ("README.md", "CHANGELOG.md")}
    pages |= {name: (ROOT / name).read_bytes() for name in COPIED} | dict(_notebook_pages()) | dict(_reference_pages())
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))


def on_page_markdown(markdown, page, **_):
    """Links are written to work in the repository. Point them at the same pages in the site."""
    here = page.file.src_uri
    origin = next((name for name, moved in MOVED.items() if moved == here and name != "notebooks"), None)
    folder = posixpath.dirname(origin or (here if here.startswith("notebooks/") else f"docs/{here}"))

    def in_site(link):
        target = posixpath.normpath(posixpath.join(folder, link[1]))
        return "](" + posixpath.relpath(MOVED.get(target, target.removeprefix("docs/")), posixpath.dirname(here) or ".")

    return re.sub(r"\]\((?!https?:)([\w./-]+)(?=[)#])", in_site, markdown)
