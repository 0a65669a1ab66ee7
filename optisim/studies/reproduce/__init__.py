"""The papers' results, measured again. A module here has `DATA`, `PARTS` and `reproduce(study)`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optisim.errors import OptisimError, unknown
from optisim.studies.reproduce import (
    bench,
    chip,
    lightfield,
    metasurface,
    microring,
    modulator,
    nonnegative,
    percolation,
    real_light,
)
from optisim.studies.reproduce.study import Study

STUDIES = {
    "metasurface": metasurface,
    "lightfield": lightfield,
    "microring": microring,
    "nonnegative": nonnegative,
    "percolation": percolation,
    "bench": bench,
    "chip": chip,
    "real-light": real_light,
    "modulator": modulator,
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
    for part in set(only) - set(module.PARTS):
        raise unknown("part", part, module.PARTS)
    sources: dict[str, str] = {}
    for data_set, source in (_named_source(entry, module.DATA) for entry in data or module.DATA):
        if sources.setdefault(data_set, source) != source:
            raise OptisimError(f"both {sources[data_set]} and {source} stand for {data_set}: write NAME=SOURCE")
    changed = "".join(f"-{key}-{value}" for key, value in (overrides or {}).items())
    study = Study(Path(out or f"runs/reproduce-{name}{changed}"), sources, only, overrides or {})
    module.reproduce(study)
    if not study.rows:
        raise OptisimError("nothing to reproduce with this --data and --only")
    study.write(f"{'-'.join(['results', *only])}.md", f"{study.table()}\n".encode())
    return study


def _named_source(entry: str, names: Sequence[str]) -> tuple[str, str]:
    """A bare source stands for the data set that its file name mentions, or else for the study's first."""
    name, _, source = entry.partition("=")
    if source and name in names:
        return name, source
    letters = re.sub(r"[\W_]", "", Path(entry).name.lower())
    mentioned = [name for name in names if name.replace("-", "") in letters]
    return max(mentioned, key=len, default=names[0]), entry
