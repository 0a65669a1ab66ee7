"""What every reader produces: stacks of images with their targets, found but not yet decoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Stack(NamedTuple):
    """An array of images, or the pages of one picture file."""

    name: str
    load: Callable[[], np.ndarray]
    targets: np.ndarray  # one for each image, or a single label for them all
    picture: bool = False  # pictures may differ in size


@dataclass(frozen=True)
class RawData:
    """A data set as a reader found it, before it is decoded, scaled and split."""

    source: str
    parts: dict[str, list[Stack]]  # under "train", "validation" and "test"
    class_names: Sequence[str] = ()  # what whole-number labels stand for, where the source says
    unused: list[str] = field(default_factory=list)  # the folders, files, arrays and columns that were passed over
    notes: list[str] = field(default_factory=list)  # choices in the reading that the user should know of
