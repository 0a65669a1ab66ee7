"""Which files in a folder optisim wrote. It deletes or replaces no others."""

import hashlib
import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from optisim.devices import leads
from optisim.errors import OptisimError
from optisim.output.files import write_bytes

NAME = ".written"


@dataclass(frozen=True)
class Ledger:
    """The list of the files that optisim wrote in a folder: a name and a SHA-256 for each, added before writing.

    A file that the user has since changed, or replaced by a link, does not match and so is the user's.
    """

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / NAME

    def files(self) -> list[Path]:
        return [self.folder / name for name, hashes in self._entries().items() if self._matches(name, hashes)]

    def owns(self, path: Path) -> bool:
        return self._matches(self._name(path), self._entries()[self._name(path)])

    def is_free(self, path: Path) -> bool:
        return not os.path.lexists(path) or self.owns(path)

    def require_free(self, *paths: Path) -> None:
        for path in (path for path in paths if not self.is_free(path)):
            raise OptisimError(f"{path} exists and is not as optisim wrote it: move it, or choose another --out")

    def free_path(self, path: Path) -> Path:
        """The path itself, or a numbered one beside it if a file of the user's is there."""
        numbered = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in count(1))
        return next(filter(self.is_free, numbered))

    def write(self, path: Path, content: bytes) -> None:
        if leads():
            self.require_free(path)
            self.enter(path, content)
            write_bytes(path, content)

    def enter(self, path: Path, content: bytes) -> None:
        """Note that `content` at `path` is optisim's. Each entry starts a line, in case a kill cut the last short."""
        self.folder.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        with os.fdopen(os.open(self.path, flags, 0o666), "w", encoding="ascii") as file:
            file.write("\n" + json.dumps([self._name(path), hashlib.sha256(content).hexdigest()]))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _entries(self) -> defaultdict[str, set[str]]:
        entries: defaultdict[str, set[str]] = defaultdict(set)
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with suppress(ValueError, TypeError):
                name, digest = json.loads(line)
                entries[str(name)].add(digest)
        return entries

    def _matches(self, name: str, hashes: set[str]) -> bool:
        path = self.folder / name
        if not hashes or not path.is_file() or path.is_symlink() or ".." in path.parts[len(self.folder.parts) :]:
            return False
        with path.open("rb") as file:
            return not Path(name).is_absolute() and hashlib.file_digest(file, "sha256").hexdigest() in hashes
