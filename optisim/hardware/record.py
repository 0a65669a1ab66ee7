"""The captures of a run, as files."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optisim.output.files import arrays_bytes, read_arrays
from optisim.output.ledger import Ledger

STORED = re.compile(r"(.+-\d{6})_(\d+)\.npz")


class Capture(NamedTuple):
    """A batch of inputs, the one setting of the controls that they were shown at, and the frames that came back."""

    inputs: Any
    controls: Any
    frames: Any


def read_capture(path: str | Path) -> Capture:
    """One file of a run's `captures` folder, with its frames exactly as the driver gave them in single precision.

    Of the final test on a whole camera, the frames are the regions' readings.
    """
    arrays = read_arrays(Path(path))
    frames = arrays["levels"][arrays["codes"]] if "codes" in arrays else arrays["frames"]
    return Capture(arrays["inputs"], arrays["controls"], frames)


def _as_codes(frames: np.ndarray) -> dict[str, np.ndarray]:
    """A sensor gives few distinct values, so each pixel takes one or two bytes: its index in a table of them."""
    levels = np.unique(frames)
    if len(levels) > 2**16:
        return {"frames": frames}
    kind = np.min_scalar_type(len(levels) - 1)
    return {"levels": levels, "codes": np.stack([np.searchsorted(levels, frame).astype(kind) for frame in frames])}


class Record:
    """Named captures in a folder, or only their sizes if there is none. Those of several cameras differ in `prefix`."""

    def __init__(self, folder: Path | None, prefix: str = "") -> None:
        self.folder, self.prefix = folder, prefix
        files = folder.glob(f"{prefix}*.npz") if folder else ()
        stored = (STORED.fullmatch(path.name.removeprefix(prefix)) for path in files)
        self.sizes = {match[1]: int(match[2]) for match in stored if match}

    def __contains__(self, name: str) -> bool:
        return bool(self.folder) and name in self.sizes

    def read(self, name: str) -> Capture:
        return read_capture(self._path(name))

    def keep(self, name: str, capture: Capture, *, whole: bool = False) -> None:
        """`whole` says that the frames are a whole camera's."""
        self.sizes[name] = len(capture.inputs)
        if self.folder:
            frames = _as_codes(capture.frames) if whole else {"frames": capture.frames}
            content = arrays_bytes({"inputs": capture.inputs, "controls": capture.controls, **frames}, compress=True)
            Ledger(self.folder.parent).write(self._path(name), content)

    def set_aside(self, name: str) -> None:
        """Move a capture to where a resumed run does not look."""
        if self.folder:
            path, aside = self._path(name), self.folder / "set-aside"
            Ledger(self.folder.parent).write(aside / f"{len(list(aside.glob('*')))}-{path.name}", path.read_bytes())
            path.unlink()
        del self.sizes[name]

    def _path(self, name: str) -> Path:
        assert self.folder
        return self.folder / f"{self.prefix}{name}_{self.sizes[name]}.npz"
