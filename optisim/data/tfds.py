"""Data sets from TensorFlow Datasets, which the `tfds` extra installs."""

import os

import numpy as np

from optisim.data.dataset import RawData, Split
from optisim.data.images import fit_images, full_scale
from optisim.errors import OptisimError, reading, require_memory


def read_tfds(name: str, *, colour: bool, size: tuple[int, int] | None) -> RawData:
    """A supervised image data set, from `$TFDS_DATA_DIR`. Images take `size`, or else the first one's."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise OptisimError("tfds: sources need the tfds extra: pip install '.[tfds]' in the checkout") from error

    source = f"tfds:{name}"
    with reading(source):
        splits = tfds.data_source(
            name, data_dir=os.environ.get("TFDS_DATA_DIR"), builder_kwargs={"file_format": "array_record"}
        )
        info = next(iter(splits.values())).dataset_info
        image_key, label_key = info.supervised_keys or ("image", "label")
        # Where the test labels are withheld, as in many challenges, the validation split stands in.
        labelled = [part for part in ("test", "validation") if part in splits and splits[part][0][label_key] >= 0]
        chosen = {"train": splits["train"]} | ({"test": splits[labelled[0]]} if labelled else {})
        first = chosen["train"][0][image_key]
        height, width = size or first.shape[:2]
        shape = (height, width, 3 if colour and first.shape[2] == 3 else 1)
        scale = np.iinfo(first.dtype).max if first.dtype.kind == "u" else full_scale(first.max())
        values = sum(map(len, chosen.values())) * np.prod(shape, dtype=float)
        require_memory(20 * values, f"the data set {source}", "set image_side")
        parts = {}
        for part, records in chosen.items():
            pairs = [(fit_images(r[image_key][None], shape, scale)[0], r[label_key]) for r in records]
            parts[part] = Split(*map(np.array, zip(*pairs, strict=True)))
        return RawData(source, parts, info.features[label_key].names)
