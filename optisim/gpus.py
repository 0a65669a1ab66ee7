"""Dividing a machine's NVIDIA GPUs between the processes on it, before JAX opens any of them."""

import os
import subprocess
from collections.abc import Sequence
from importlib.metadata import entry_points

import jax

from optisim.errors import OptisimError


def visible_gpus() -> list[tuple[int, str]]:
    """The CUDA number and the UUID of each GPU that this process may use. Empty if JAX would use none.

    Numbers alone cannot be compared between processes: Slurm can show each task a different GPU as number 0.
    """
    platforms = jax.config.values["jax_platforms"] or "cuda"
    installed = any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))
    if not installed or not {"cuda", "gpu"} & set(platforms.split(",")):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        uuids = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        uuids = _named(uuids, names)
    numbers = os.environ.get("JAX_LOCAL_DEVICE_IDS")
    return [gpu for gpu in enumerate(uuids) if not numbers or gpu[0] in map(int, numbers.split(","))]


def _named(uuids: list[str], names: str) -> list[str]:
    """The GPUs in a list of numbers and UUIDs. CUDA stops reading it at the first that it does not know."""
    found = []
    for name in map(str.strip, names.split(",")):
        if name.isdigit() and int(name) < len(uuids):
            found.append(uuids[int(name)])
        elif name.startswith(("GPU-", "MIG-")):
            found.append(next((uuid for uuid in uuids if uuid.startswith(name)), name))
        else:
            break
    return found


def share_gpus(visible: Sequence[Sequence[tuple[int, str]]]) -> list[list[int]]:
    """The CUDA numbers that each process takes, given what each sees. Those that see the same GPUs divide them."""
    seen = [{uuid: number for number, uuid in gpus} for gpus in visible]
    groups: dict[frozenset[str], list[int]] = {}
    for process, gpus in enumerate(seen):
        if gpus:
            groups.setdefault(frozenset(gpus), []).append(process)
    shares: list[list[int]] = [[] for _ in seen]
    owners: dict[str, int] = {}
    for uuids, group in groups.items():
        for uuid in uuids:
            if (owner := owners.setdefault(uuid, group[0])) != group[0]:
                raise OptisimError(
                    f"processes {owner} and {group[0]} see some of the same GPUs: "
                    "make their CUDA_VISIBLE_DEVICES the same, or give them none in common"
                )
        if not (each := len(uuids) // len(group)):
            raise OptisimError(
                f"{len(group)} processes on one machine have {len(uuids)} GPU{'s' * (len(uuids) > 1)} between them: "
                "start at most one for each GPU, or set JAX_PLATFORMS=cpu"
            )
        in_order = list(seen[group[0]])
        for rank, process in enumerate(group):
            shares[process] = [seen[process][uuid] for uuid in in_order[rank * each : (rank + 1) * each]]
    return shares
