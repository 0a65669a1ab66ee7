"""What a run has learnt of its hardware, and the files that keep it: the camera's regions and the fitted surrogate."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from optisim.console import say
from optisim.errors import OptisimError, reading
from optisim.hardware.record import Capture
from optisim.hardware.residual import Residual
from optisim.hardware.surrogate import Surrogate
from optisim.hardware.view import View
from optisim.output.files import read_tree, tree_bytes
from optisim.output.ledger import Ledger

CAMERA_FILE, SURROGATE_FILE = "camera.npz", "surrogate.npz"


class Fitted(NamedTuple):
    """A surrogate's state: what a compiled function needs to stand in for the hardware.

    Attributes:
      level: the frames' typical size.
      noise: the fit's error at a pixel is about noise · √frame.
      residual: the parameters of the learned residual, or None.
      trust: the share of that residual that is added.
    """

    z: PyTree
    tables: PyTree
    level: Any
    noise: Any
    residual: PyTree = None
    trust: Any = 0.0

    def correction(self, inputs: Array, frames: Array) -> Array:
        """The whole of the learned residual, for the frames that physics gave."""
        return self.level * jnp.asarray(Residual().apply({"params": self.residual}, inputs, frames / self.level))


def predicted(
    surrogate: Surrogate, fitted: Fitted, inputs: Array, controls: Array, key: PRNGKeyArray | None = None
) -> Array:
    """The frames that a fitted surrogate expects. With a `key` they may be a cheaper estimate, for training."""
    arguments = fitted.z, fitted.tables, inputs, controls
    frames = surrogate(*arguments) if key is None else surrogate.sampled(key, *arguments)
    return frames if fitted.residual is None else frames + fitted.trust * fitted.correction(inputs, frames)


class Calibration(NamedTuple):
    """A fitted surrogate as it is saved.

    Attributes:
      kind: the name of the surrogate's class.
      fitted: with the tables that were measured, before `Surrogate.plan`.
      reference: the last capture of the input that shows drift.
      error: on captures that it was not fitted to.
    """

    kind: str
    fitted: Fitted
    reference: Capture
    error: float


def write_calibrations(folder: Path, calibrations: Mapping[str, Calibration]) -> None:
    """Save each device's surrogate in a run's folder, by the label of its optics."""
    tree = {label: one._asdict() for label, one in calibrations.items()}
    for one in tree.values():
        one |= {name: one[name]._asdict() for name in ("fitted", "reference")}
    try:
        content = tree_bytes(tree)
    except TypeError as error:
        say(f"the surrogate is not saved: {error}")
    else:
        Ledger(folder).write(folder / SURROGATE_FILE, content)


def read_calibrations(folder: Path) -> dict[str, Calibration]:
    """The surrogates that a run has saved."""
    if not folder.is_dir():
        raise OptisimError(f"there is no run folder {folder}")
    if not (path := folder / SURROGATE_FILE).is_file():
        raise OptisimError(
            f"{folder} holds no {SURROGATE_FILE}, which a run saves when it has been trained by functional learning"
        )
    with reading(path):
        return {
            label: Calibration(one["kind"], Fitted(**one["fitted"]), Capture(**one["reference"]), one["error"])
            for label, one in read_tree(path).items()
        }


def write_views(folder: Path, views: Mapping[str, View]) -> None:
    """Save each whole camera's regions in a run's folder."""
    Ledger(folder).write(folder / CAMERA_FILE, tree_bytes({label: view.as_dict() for label, view in views.items()}))


def read_views(folder: Path) -> dict[str, View]:
    """The regions of a run's whole cameras, if it had any."""
    with reading(path := folder / CAMERA_FILE):
        return {label: View(**view) for label, view in read_tree(path).items()} if path.is_file() else {}
