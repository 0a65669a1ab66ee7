"""The devices and processes that optisim computes on.

Only what goes through `spread` runs on all devices. Its results come back as ordinary local arrays, so the rest of
optisim is the same for one device and for a cluster. Every process runs all of it, and only the first writes.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from optisim.errors import FAILURES, OptisimError
from optisim.physics.sharding import AXIS, along, filled, split

MAX_DEVICES = 256
_mesh: Mesh | None = None


def join_processes(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Join the other processes of a job through `jax.distributed`, which finds under Slurm or MPI what is not given.

    Call it before anything computes, and then `use_devices`.
    """
    if processes is not None and process_id is not None and not 0 <= process_id < processes:
        raise OptisimError(f"the process id must be from 0 to one less than the {processes} processes")
    if coordinator is not None and not re.fullmatch(r".+:\d+", coordinator):
        raise OptisimError(f"the coordinator must be HOST:PORT, not '{coordinator}'")
    # JAX would swallow the SIGTERM that ends a job, and would listen on every interface even for loopback.
    jax.config.update("jax_enable_preemption_service", False)
    local = coordinator if coordinator and coordinator.startswith(("localhost:", "127.", "[::1]:")) else None
    try:
        jax.distributed.initialize(coordinator, processes, process_id, coordinator_bind_address=local)
    except (ValueError, RuntimeError) as error:
        remedy = "outside Slurm or MPI, give --coordinator HOST:PORT, --processes and --process-id"
        raise OptisimError(f"cannot join the other processes ({error}): {remedy}") from error


def use_devices(count: int | None = None) -> None:
    """Compute on `count` of each process's devices from now on, or on all that it has.

    A CPU is divided into that many virtual devices, which JAX allows only before its first computation.
    """
    global _mesh
    if count is not None and not 1 <= count <= MAX_DEVICES:
        raise OptisimError(f"devices must be from 1 to {MAX_DEVICES}, not {count}")
    if count is not None and count > max(1, jax.config.values["jax_num_cpu_devices"]):
        with suppress(RuntimeError):  # too late, which matters only if the check below fails
            jax.config.update("jax_num_cpu_devices", count)
    by_process = [jax.local_devices(process) for process in range(jax.process_count())]
    if count is not None and count > (there := min(map(len, by_process))):
        late = ": call use_devices before anything computes" if jax.default_backend() == "cpu" else ""
        raise OptisimError(f"{count} devices were asked for, and JAX has {there}{late}")
    chosen = [device for devices in by_process for device in devices[:count]]
    _mesh = Mesh(np.array(chosen), (AXIS,)) if len(chosen) > 1 else None
    if processes() > 1 and jax.default_backend() == "cpu":
        # CPU processes wait only 30 s to connect, so they do that now, while none has other work.
        spread(lambda ones: split(ones).sum())(np.ones(len(chosen)))


def count() -> int:
    return 1 if _mesh is None else _mesh.size


def processes() -> int:
    return 1 if _mesh is None else jax.process_count()


def leads() -> bool:
    """Whether this is the process that writes files and reports progress."""
    return _mesh is None or jax.process_index() == 0


def on_host() -> Any:
    """A context in which new arrays stay in the host's memory, for tables that no one device could hold."""
    return jax.default_device(None if _mesh is None else jax.local_devices(backend="cpu")[0])


def placed(arrays: PyTree, axes: PyTree = None) -> PyTree:
    """Large arguments, moved to the devices once: whole, or filled up and split along each array's entry in `axes`."""
    if (mesh := _mesh) is None:
        return jax.device_put(arrays)

    def place(array: Any, axis: int | None = None) -> jax.Array:
        if isinstance(array, jax.Array) and getattr(array.sharding, "mesh", None) == mesh:
            return array
        whole = filled(np.asarray(array), axis, mesh.size)
        return jax.make_array_from_callback(
            whole.shape, NamedSharding(mesh, along(axis, whole.ndim)), whole.__getitem__
        )

    return jax.tree.map(place, arrays) if axes is None else jax.tree.map(place, arrays, axes)


def spread(function: Callable) -> Callable:
    """`jax.jit`, over all devices in use. The function says what to split, with `physics.sharding`."""
    if _mesh is None:
        return jax.jit(function)
    jitted = jax.jit(lambda *args, **kwargs: split(function(*args, **kwargs), None))

    def call(*args: Any, **kwargs: Any) -> Any:
        if _mesh is None or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            return jitted(*args, **kwargs)
        with jax.set_mesh(_mesh):
            results = jitted(*args, **kwargs)
        return jax.tree.map(lambda result: jnp.asarray(np.asarray(result)), results)

    return call


@contextmanager
def in_step() -> Iterator[None]:
    """Wait for every process to get through the block. If one cannot, all raise its error, and none is left waiting."""
    if processes() == 1:
        yield
        return
    failure = ""
    try:
        yield
    except FAILURES as error:
        failure = str(error) or type(error).__name__
    message = json.dumps(failure[:600]).encode().ljust(8192)
    for process, heard in enumerate(process_allgather(np.frombuffer(message, np.uint8))):
        if cause := json.loads(heard.tobytes()):
            raise OptisimError(f"process {process}: {cause}" if process else cause)
