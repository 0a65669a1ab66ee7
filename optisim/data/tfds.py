"""Data sets from TensorFlow Datasets, which the `tfds` extra installs."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from optisim.data.raw import RawData, Stack
from optisim.errors import OptisimError, reading


def read_tfds(name: str, format_1: bool = False) -> RawData:
    """A supervised image data set from `$TFDS_DATA_DIR`, as `tfds.load` or `tfds.data_source` prepared it."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise OptisimError("tfds: sources need the tfds extra: pip install '.[tfds]' in the checkout") from error

    source, folder = f"tfds:{name}", os.environ.get("TFDS_DATA_DIR")
    with reading(source):
        builder = tfds.builder(name, data_dir=folder)
        if builder.is_prepared() and builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            info = builder.info
            splits = {part: _tfrecords(split.filepaths) for part, split in info.splits.items()}
        else:
            sources = tfds.data_source(name, data_dir=folder, builder_kwargs={"file_format": "array_record"})
            info = next(iter(sources.values())).dataset_info
            splits = {part: _stored_records(records) for part, records in sources.items()}
        image_key, label_key = info.supervised_keys or ("image", "label")
        decode, transposed = info.features.deserialize_example_np, name.startswith("emnist") and not format_1

        def image_of(record: bytes) -> np.ndarray:
            image = decode(record)[image_key][None]
            return image.swapaxes(1, 2) if transposed else image

        def stacks(part: str) -> list[Stack]:
            return [
                _stack(f"{source} ({part})", record, image_of, decode(record)[label_key]) for record in splits[part]
            ]

        parts, used = {"train": stacks("train")}, ["train"]
        # Where the test labels are withheld, as in many challenges, the validation split stands in.
        for part in ("test", "validation"):
            if part in splits and "test" not in parts and (found := stacks(part))[0].targets >= 0:
                parts["test"], used = found, [*used, part]
        unused = [f"the split {part}" for part in splits if part not in used]
        notes = ["its images are turned upright, since EMNIST stores them transposed"] * transposed
        return RawData(source, parts, info.features[label_key].names, unused, notes)


def _stack(name: str, record: bytes, image_of: Callable[[bytes], np.ndarray], label: Any) -> Stack:
    return Stack(name, partial(image_of, record), np.asarray(label), picture=True)


def _stored_records(records: Any) -> Iterator[bytes]:
    return (records.data_source[i] for i in range(len(records)))


def _tfrecords(paths: list[Any]) -> Iterator[bytes]:
    """Each record is its length, a checksum, its bytes and another checksum. TFDS needs TensorFlow to read that."""
    for path in paths:
        with Path(path).open("rb") as file:
            while header := file.read(12):
                yield file.read(int.from_bytes(header[:8], "little") + 4)[:-4]
