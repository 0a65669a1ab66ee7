"""How much memory this process can still take: of the machine, its cgroup, its Slurm job and its accelerators."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from optisim import devices
from optisim.errors import OptisimError

PROC = Path("/proc/self")
# By file system: the limit, the usage, and the prefix of the statistics that include a cgroup's children.
CGROUP_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": ("memory.max", "memory.current", ""),
}


def available_bytes() -> int:
    """The host memory that this process can still take, leaving the job's other processes here as much."""
    return _on_host()[0]


def require_memory(needed_bytes: float, what: str, remedy: str, *, on_device: bool = False) -> None:
    """Refuse work for which this process lacks the memory.

    With `on_device`, the bytes are to be spread evenly over its compute devices. A CPU's memory is the host's.
    """
    if needed_bytes < 1e6:  # asked for every small file of a data set
        return
    free, where = (_on_devices() if on_device else None) or _on_host()
    if needed_bytes > free:
        raise OptisimError(
            f"{what} needs about {_size(needed_bytes)} of memory and {_size(free)} is free{where}: {remedy}"
        )


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _on_devices() -> tuple[int, str] | None:
    used = devices.local_devices()
    stats = [device.memory_stats() or {} for device in used]
    if not all(stat.get("bytes_limit") for stat in stats):
        return None
    least = min(stat["bytes_limit"] - stat.get("bytes_in_use", 0) for stat in stats)
    return len(used) * max(0, least), f" on {len(used)} x {used[0].device_kind}"


def _on_host() -> tuple[int, str]:
    """The free bytes under the tightest limit, and words that say which it is."""
    sharing = devices.processes_on_host() or _launched_here()
    limits = [(psutil.virtual_memory().available // sharing, sharing, ""), *_cgroup_limits(sharing)]
    if allocated := _slurm_bytes():
        limits.append((allocated // sharing - psutil.Process().memory_info().rss, sharing, " in the Slurm job"))
    free, sharing, where = min(limits)
    return max(0, free), where + (f" for each of {sharing} processes" if sharing > 1 else "")


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _launched_here() -> int:
    """How many processes mpirun or srun started on this node."""
    if size := _number("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return size
    node = _number("SLURM_NODEID")
    # "4(x2),3" is four tasks on each of two nodes and three on the next.
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return max(1, int(tasks))
    return 1


def _slurm_bytes() -> int:
    """The job's memory on this node, or 0 for no limit. Not every cluster enforces it with a cgroup."""
    return 2**20 * (
        _number("SLURM_MEM_PER_NODE")
        or _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
        or _number("SLURM_MEM_PER_GPU") * _number("SLURM_GPUS_ON_NODE")
    )


def _cgroup_limits(sharing: int) -> Iterator[tuple[int, int, str]]:
    for folder, system in _cgroups():
        limit_file, usage_file, prefix = CGROUP_FILES[system]
        with suppress(OSError, ValueError):  # no such file, or "max": this level sets no limit
            free = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
            free += _page_cache(folder, prefix)
            inside = _processes_in(folder, sharing)
            yield free // inside, inside, " under the cgroup's limit"


def _page_cache(folder: Path, prefix: str) -> int:
    """Cached files, which the kernel drops before it refuses memory. These two counts leave out tmpfs."""
    with suppress(OSError, ValueError):
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return 0


def _processes_in(folder: Path, at_most: int) -> int:
    """How many of the processes on this node can be under one limit, since each may have a container of its own."""
    found = 0
    with suppress(OSError):
        for file in folder.rglob("cgroup.procs"):
            if (found := found + len(file.read_text().split())) >= at_most:
                return at_most
        return found or at_most
    return at_most


def _cgroups() -> Iterator[tuple[Path, str]]:
    """The folders of this process's memory cgroup and of those above it, each with its file system."""
    try:
        memberships, mounts = ((PROC / name).read_text(errors="replace") for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    paths = {}
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", memberships, re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    pattern = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, mount, system, options in re.findall(pattern, mounts, re.MULTILINE):
        if system in paths and (system == "cgroup2" or "memory" in options.split(",")):
            # A container mounts only its own part of the hierarchy.
            below = paths[system].relative_to(root) if paths[system].is_relative_to(root) else PurePosixPath()
            yield from ((Path(mount, level), system) for level in (below, *below.parents))
