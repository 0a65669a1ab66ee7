"""A network's metric on many random devices."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optisim import devices
from optisim.data import Split
from optisim.learning.batches import equal_batches
from optisim.learning.network import Network
from optisim.memory import available_bytes
from optisim.physics.platforms import by_platform, on_cpu

DRAWS_AT_ONCE = 1, 4  # on a CPU, and on an accelerator
MOST_THREADS = 4


class Threads(NamedTuple):
    compiling: Executor
    drawing: Executor


@contextmanager
def spare_cores(network: Network) -> Iterator[Threads | None]:
    """Threads to compute draws side by side, if they would help and fit. One program seldom fills a CPU's cores."""
    fit = available_bytes() // (4 * network.training_bytes + 2e9)
    if (threads := int(min(os.cpu_count() or 1, MOST_THREADS, fit))) < 2 or devices.count() > 1 or not on_cpu():
        yield None
        return
    pools = Threads(ThreadPoolExecutor(threads), ThreadPoolExecutor(threads))
    try:
        yield pools
    finally:
        for pool in reversed(pools):
            pool.shutdown(cancel_futures=True)


class DrawnMetric:
    """From random keys, and the sizes of imperfections by name, to the metric of each key's device.

    It compiles once for all the sizes of the same imperfections, and holds only a few draws and inputs at a time.
    """

    def __init__(self, network: Network, params: PyTree, test: Split, metric: str = "accuracy") -> None:
        self.network, self.test, self.metric = network, test, metric
        self.params = jax.device_put(network.prepared(params))
        self.program: Any = devices.spread(self._outputs)
        self.compiled: dict[tuple, Future] = {}

    def _outputs(self, params: PyTree, tables: PyTree, keys: Array, sizes: PyTree, inputs: Array) -> Array:
        draw = partial(self.network.draw, params, tables, inputs, sizes=sizes, new_device=True)
        return jax.vmap(draw, out_axes=1)(keys) if len(keys) > 1 else draw(keys[0])[:, None]

    def __call__(self, keys: Array, **sizes: float) -> np.ndarray:
        return self.start(None, keys, sizes)()

    def start(self, threads: Threads | None, keys: Array, sizes: dict[str, float]) -> Callable[[], np.ndarray]:
        """Begin in the threads, if there are any, and return the function that waits for the result."""
        network, traced = self.network, {name: jnp.asarray(size, float) for name, size in sizes.items()}
        together = min(len(keys), by_platform(*DRAWS_AT_ONCE))
        groups = np.resize(np.arange(len(keys)), (-(-len(keys) // together), together))
        given, at_once = (self.params, network.tables), network.images_at_once
        if threads and (kind := (together, *sorted(sizes))) not in self.compiled:  # models are traced in this thread
            lowered = self.program.lower(
                *given, keys[groups[0]], traced, next(equal_batches(self.test.inputs, at_once))
            )
            self.compiled[kind] = threads.compiling.submit(lowered.compile)
        x64 = jax.config.values["jax_enable_x64"]

        def measured(some: np.ndarray) -> list[float]:
            program = self.compiled[kind].result() if threads else self.program
            with jax.enable_x64(x64):  # each thread has its own
                batches = equal_batches(self.test.inputs, at_once)
                outputs = np.concatenate([program(*given, keys[some], traced, batch) for batch in batches])
                found = [network.measure(one[: self.test.size], self.test.targets) for one in outputs.swapaxes(0, 1)]
            return [one.get(self.metric, next(iter(one.values()))) for one in found]

        results = threads.drawing.map(measured, groups) if threads else map(measured, groups)
        return cache(lambda: np.concatenate(list(results))[: len(keys)])
