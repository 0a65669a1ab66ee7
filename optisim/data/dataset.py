"""A data set as a device sees it, and its training, validation and test splits."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from optisim.console import say
from optisim.data.names import listed
from optisim.errors import OptisimError
from optisim.text import one_line

TEST_SHARE = 0.2
# Classes count as uneven if the largest has more than this many times the images of the smallest.
UNEVEN = 1.5


class Split(NamedTuple):
    """Intensities in [0, 1] of shape (examples, height, width, channels), and class indices or depth maps."""

    inputs: Any
    targets: Any

    @property
    def size(self) -> int:
        return len(self.inputs)

    def take(self, index: Any) -> "Split":
        return Split(self.inputs[index], self.targets[index])

    def image_hashes(self) -> np.ndarray:
        """A number for each image, the same wherever it is and whatever lossless form it was saved in."""
        # The odd offset keeps the means of whole grey levels away from the edges between steps.
        steps = ((image * np.float32(4080) + np.float32(0.3183)).astype("<u2") for image in self.inputs)
        return np.frombuffer(b"".join(hashlib.blake2b(s.tobytes(), digest_size=8).digest() for s in steps), "<u8")

    def fingerprint(self) -> str:
        """The same for the same examples in any order."""
        hashes = self.image_hashes()
        order = np.argsort(hashes, kind="stable")
        return hashlib.sha256(hashes[order].tobytes() + self.targets[order].tobytes()).hexdigest()


@dataclass(frozen=True)
class DataSpec:
    """What a device must know about its data, and how it was read. Depth maps have no class names."""

    image_shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    # The saved value that meant full light, for each number type in the data, and whether the user chose it.
    full_scales: dict[str, float] = field(default_factory=lambda: {"other": 1.0}, compare=False)
    scale_is_set: bool = field(default=False, compare=False)
    background: str = field(default="", compare=False)  # "dark" or "light", where the training images agree
    class_counts: tuple[int, ...] = field(default=(), compare=False)  # among the training images
    # Runs of format 1 had each picture divided by its own format's range, and EMNIST left transposed.
    format_1: bool = field(default=False, compare=False)


class Provenance(NamedTuple):
    """The data that a run was trained on."""

    source: str
    fingerprint: str
    seen: np.ndarray | None  # the hashes of its training and validation images; format 1 did not keep them


@dataclass(frozen=True)
class Dataset:
    train: Split
    validation: Split
    test: Split
    spec: DataSpec
    fingerprint: str
    seen: np.ndarray  # the hashes of the training and validation images
    found_counts: tuple[int, ...] = ()  # of each class over the three splits

    def __post_init__(self) -> None:
        if self.spec.class_names and not self.found_counts:
            labels = np.concatenate([split.targets for split in (self.train, self.validation, self.test)])
            object.__setattr__(self, "found_counts", tuple(np.bincount(labels, minlength=len(self.spec.class_names))))

    def summary(self) -> str:
        """What was found, for the user to check."""
        spec, (height, width, channels) = self.spec, self.spec.image_shape
        scales = ", ".join(f"{scale:g}" + f" in {kind} numbers" * (kind != "other") for kind, scale in self._scales)
        lines = [
            f"images: {self.train.size:,} to train, {self.validation.size:,} to validate and {self.test.size:,} to "
            f"test, of {height}×{width} {'colour' if channels == 3 else 'grey'} pixels; full light is {scales}"
        ]
        if spec.class_names:
            counts, classes = self.found_counts, len(spec.class_names)
            named = [f"{one_line(name)} ({count:,})" for name, count in zip(spec.class_names, counts, strict=True)]
            lines.append(f"{classes:,} classes: {listed(named, 100)}")
        return "\n".join(lines)

    @property
    def _scales(self) -> list[tuple[str, float]]:
        return [(kind or "other", scale) for kind, scale in self.spec.full_scales.items()]


def are_uneven(counts: Any) -> bool:
    present = [count for count in counts if count]
    return bool(present) and max(present) > UNEVEN * min(present)


def split_parts(train: Split, test: Split | None, validation_fraction: float) -> tuple[Split, Split, Split, np.ndarray]:
    """The three splits, of which none repeats an image of those before it, and the hashes of the first two."""
    train, test = (train, test) if test else hold_out(train, TEST_SHARE)
    train, validation = hold_out(train, validation_fraction)
    trained = train.image_hashes()
    seen = np.union1d(trained, validation.image_hashes())
    return train, unseen(validation, trained, "validation images"), unseen(test, seen, "test images"), seen


def unseen(split: Split, seen: np.ndarray, what: str) -> Split:
    """The split without the images that training has seen, whose accuracy would say nothing about new ones."""
    new = ~np.isin(split.image_hashes(), seen)
    if not new.any():
        raise OptisimError(f"all {split.size:,} {what} are also training images, so they would test nothing")
    if not new.all():
        say(f"left out {np.sum(~new):,} of the {split.size:,} {what}, which are also training images")
    return split if new.all() else split.take(new)


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Set a share of every class aside. The choice ignores the run's seed, so that runs can be compared."""
    classes = split.targets if split.targets.ndim == 1 else np.zeros(split.size, int)
    shuffled = np.random.default_rng(0).permutation(split.size)
    order = shuffled[np.argsort(classes[shuffled], kind="stable")]
    _, first = np.unique(classes[order], return_index=True)
    spare = np.delete(order, first)  # every class keeps an example to train on
    if not len(spare):
        raise OptisimError("too few images: some must be left over for validation and testing")
    count = min(len(spare), max(1, round(share * split.size)))
    held = np.zeros(split.size, bool)
    held[spare[((np.arange(count) + 0.5) * len(spare) / count).astype(int)]] = True
    return split.take(~held), split.take(held)
