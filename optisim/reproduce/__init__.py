"""The papers' results, measured again. A module here has `DATA` and `reproduce(study)`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optisim.errors import OptisimError, unknown
from optisim.reproduce import lightfield, metasurface, microring, nonnegative, percolation
from optisim.reproduce.study import Study
from optisim.runs.files import write_text

STUDIES = {
    "metasurface": metasurface,
    "lightfield": lightfield,
    "microring": microring,
    "nonnegative": nonnegative,
    "percolation": percolation,
}


def reproduce(
    name: str,
    out: str | Path | None = None,
    *,
    data: Sequence[str] = (),
    only: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Study:
    """Run a study. `data` holds sources or NAME=SOURCE entries; with none, the published sets are downloaded."""
    if name not in STUDIES:
        raise unknown("study", name, STUDIES)
    module = STUDIES[name]
    sources = dict(_named_source(entry, module.DATA) for entry in data or module.DATA)
    study = Study(Path(out or f"runs/reproduce-{name}"), sources, only, overrides or {})
    module.reproduce(study)
    study.check_parts()
    if not study.rows:
        raise OptisimError("nothing to reproduce with this --data and --only")
    write_text(study.folder / "results.md", study.table() + "\n")
    return study


def _named_source(entry: str, names: Sequence[str]) -> tuple[str, str]:
    """A bare source stands for the data set that its file name mentions, or else for the study's first."""
    name, _, source = entry.partition("=")
    if source and name in names:
        return name, source
    mentioned = [name for name in names if name in Path(entry).name.lower()]
    return max(mentioned, key=len, default=names[0]), entry
