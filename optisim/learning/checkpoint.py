"""The state of one stage of training, saved after every epoch."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from optisim.devices import in_step, leads
from optisim.errors import OptisimError, reading
from optisim.output.figures import History
from optisim.output.files import arrays_bytes, read_arrays, write_bytes
from optisim.output.ledger import Ledger


@dataclass
class Checkpoints:
    """A folder with a file for each stage. A resumed model's stages run again, and finished stages return at once.

    With no folder, nothing is written.
    """

    folder: Path | None = None
    histories: dict[str, History] = field(default_factory=dict)
    _earlier_seconds: float = 0.0
    _started: float = field(default_factory=time.monotonic)

    @property
    def wall_seconds(self) -> float:
        """Time spent on the run, with what earlier attempts had spent by their last checkpoint."""
        return self._earlier_seconds + time.monotonic() - self._started

    def save(self, stage: str, state: Any, history: History) -> None:
        with in_step():
            self._write(stage, state, history)

    def restore(self, stage: str, initial: Any) -> tuple[Any, History]:
        """The stage's saved state and history; at its first start, `initial`, which is then saved."""
        # One barrier covers both branches, since a process may find the file that another has just written.
        with in_step():
            if self.folder and (path := self.folder / f"{stage}.npz").exists():
                return self._read(path, stage, initial)
            self._write(stage, initial, [])
            return initial, []

    def _write(self, stage: str, state: Any, history: History) -> None:
        self.histories[stage] = history
        if self.folder and leads():
            arrays = {f"leaf_{i}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}
            notes = json.dumps({"history": history, "wall_seconds": self.wall_seconds})
            # `restore` has validated the file that this replaces, so the ledger's ownership check is skipped.
            path, content = self.folder / f"{stage}.npz", arrays_bytes(arrays | {"notes": notes})
            Ledger(self.folder.parent).enter(path, content)
            write_bytes(path, content)

    def _read(self, path: Path, stage: str, initial: Any) -> tuple[Any, History]:
        arrays = read_arrays(path)
        expected, structure = jax.tree.flatten(initial)
        with reading(path):
            notes = json.loads(str(arrays.pop("notes")))
            leaves = [jnp.asarray(arrays[f"leaf_{i}"]) for i in range(len(arrays))]
        if [leaf.shape for leaf in leaves] != [jnp.shape(leaf) for leaf in expected]:
            raise OptisimError(f"{path} does not belong to this configuration")
        if stage not in self.histories:  # otherwise this attempt saved it, and its time is already counted
            self._earlier_seconds = max(self._earlier_seconds, notes["wall_seconds"])
        self.histories[stage] = notes["history"]
        return jax.tree.unflatten(structure, leaves), notes["history"]
