"""Taking a folder for one process alone, before any slow work."""

import _thread
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from optisim.errors import OptisimError

LOCK = ".lock"
# Where the file system has no locks, the holder renews a lease, which lapses this long after it is killed.
LEASE_SECONDS = 20.0


def is_vacant(folder: Path) -> bool:
    """Whether a folder is missing, or holds only hidden files."""
    return not folder.exists() or (folder.is_dir() and all(path.name[0] == "." for path in folder.iterdir()))


def latest_folder(system: str) -> Path:
    """Runs go to runs/SYSTEM, runs/SYSTEM-2 and so on. This is the last of them."""
    return _numbered(system, max(1, _highest(system)))


def new_folder(system: str) -> Path:
    """Create the next numbered run folder. `mkdir` is atomic, so no two processes get the same."""
    while True:
        with suppress(FileExistsError):
            (folder := _numbered(system, _highest(system) + 1)).mkdir(parents=True)
            return folder
        if not Path("runs").is_dir():
            raise OptisimError("runs is not a folder: choose an --out")


def _highest(system: str) -> int:
    matches = (re.fullmatch(rf"{system}(?:-(\d+))?", path.name.lower()) for path in Path("runs").glob("*"))
    return max((int(match[1] or 1) for match in matches if match), default=0)


def _numbered(system: str, number: int) -> Path:
    return Path("runs", system if number == 1 else f"{system}-{number}")


@contextmanager
def claimed(folder: Path, is_ours: Callable[[], bool], kind: str, *, made: bool = False) -> Iterator[None]:
    """Keep other processes out of a folder that is vacant or `is_ours`. If nothing gets written, leave no trace.

    `made` says that the caller has just made the folder.
    """
    # In this order, since another process may be making a vacant folder into one of ours.
    if not is_vacant(folder) and not is_ours():
        raise OptisimError(f"{folder} exists and is not {kind}: choose another --out")
    new = [path for path in (folder, *folder.parents) if not path.exists() or (made and path == folder)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptisimError(f"cannot write {folder}: {error.strerror}") from error
    with _locked(folder):
        try:
            yield
        finally:
            with suppress(OSError):
                if all(path.name.startswith(LOCK) for path in folder.iterdir()):
                    for path in list(folder.iterdir()):
                        path.unlink()
                    for path in new:
                        path.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as held:
        try:
            try:
                held.enter_context(filelock.FileLock(folder / LOCK, blocking=False, fallback_to_soft=False))
            except filelock.Timeout:
                raise
            except (OSError, NotImplementedError):
                lease = filelock.SoftFileLease(
                    folder / f"{LOCK}-lease",
                    lease_duration=LEASE_SECONDS,
                    timeout=1.2 * LEASE_SECONDS,
                    on_compromise=lambda _: _thread.interrupt_main() if folder.exists() else None,
                )
                held.enter_context(lease)
        except filelock.Timeout as error:
            raise OptisimError(f"another process is working in {folder}") from error
        yield
