"""What a command sets up before it computes: its compute devices, and a cache of compiled programs."""

import argparse
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import jax
import pooch
from filelock import FileLock

from optisim import devices
from optisim.cli.flags import given_flags

CACHE_BYTES = 500_000_000
# A run compiles dozens of small programs, and loading one takes less than this.
WORTH_KEEPING_SECONDS = 0.03


def choose_devices(args: argparse.Namespace) -> None:
    cluster, count = given_flags(args, "coordinator", "processes", "process_id"), getattr(args, "devices", None)
    if cluster or getattr(args, "distributed", False):
        # The library that joins CPUs greets on descriptor 1. Results keep that output, and it gets standard error.
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
        os.dup2(2, 1)
        devices.join_processes(**cluster)
        devices.use_devices(count)
    else:
        devices.use_devices(1 if count is None else count)


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, in a folder of the user's own, unless they have set JAX's themselves."""
    if (
        jax.config.values["jax_compilation_cache_dir"] is not None
        or not jax.config.values["jax_enable_compilation_cache"]
    ):
        return
    # Not in $OPTISIM_CACHE, which a group may share: whoever can write a compiled program can run it.
    folder = Path(pooch.os_cache("optisim")) / "compiled"
    with suppress(OSError):  # without a cache, a command is only slower
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name == "posix" and (folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022):
            return
        _drop_unfinished(folder)
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")  # it then compiles
        jax.config.update("jax_compilation_cache_dir", str(folder))
        for name, value in (
            ("jax_compilation_cache_max_size", CACHE_BYTES),
            ("jax_persistent_cache_min_compile_time_secs", WORTH_KEEPING_SECONDS),
        ):
            if name.upper() not in os.environ:
                jax.config.update(name, value)


def _drop_unfinished(folder: Path) -> None:
    """JAX writes a program and then its time of use. After a kill between the two, it could never add another."""
    with FileLock(folder / ".lockfile", timeout=2):
        for program in folder.glob("*-cache"):
            if not program.with_name(program.name.removesuffix("cache") + "atime").exists():
                program.unlink()
