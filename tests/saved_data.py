"""Saving digits in the forms that users have, and comparing what is read."""

import gzip

import numpy as np
from PIL import Image


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_idx(folder, data, rename=str):
    folder.mkdir(exist_ok=True)
    for part, key in (("train", "train"), ("t10k", "test")):
        (folder / rename(f"{part}-images-idx3-ubyte.gz")).write_bytes(gzip.compress(idx_bytes(data[f"x_{key}"])))
        (folder / rename(f"{part}-labels-idx1-ubyte")).write_bytes(idx_bytes(data[f"y_{key}"]))
    return folder


def with_pillow(path, image):
    Image.fromarray(image).save(path)


def write_pictures(folder, images, labels, place="{label}/{i}.png", save=with_pillow):
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = folder / place.format(label=label, i=i)
        path.parent.mkdir(parents=True, exist_ok=True)
        save(path, image)
    return folder


def assert_same(a, b):
    assert a.spec == b.spec
    for name in ("train", "validation", "test"):
        for ours, theirs in zip(getattr(a, name), getattr(b, name), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


def assert_holds(splits, images, labels):
    """The splits together hold just these images with these labels, in any order."""

    def examples(images, labels):
        return sorted(
            (int(label), image.astype(np.uint8).tobytes()) for image, label in zip(images, labels, strict=True)
        )

    inputs, targets = (np.concatenate(arrays) for arrays in zip(*splits, strict=True))
    np.testing.assert_allclose(inputs * 255, np.rint(inputs * 255), atol=1e-3)
    assert examples(np.rint(inputs[..., 0] * 255), targets) == examples(images, labels)


def assert_digits(data, small):
    assert data.spec.class_names == tuple("0123456789")
    assert_holds([data.train, data.validation], small["x_train"], small["y_train"])
    assert_holds([data.test], small["x_test"], small["y_test"])


def as_format_1_misread(folder, small):
    """Two data sets that runs of format 1 read in a way of their own: 12-bit and float pictures, and EMNIST."""

    def save(path, image):
        with_pillow(path, image.astype(np.uint16) * 16 if path.suffix == ".png" else image * np.float32(1.5))

    write_pictures(folder / "pictures", small["x_train"], small["y_train"], save=save)
    write_pictures(folder / "pictures", small["x_test"][:, 2:], small["y_test"], "{label}/{i}.tif", save)
    write_idx(folder / "emnist", small, lambda name: f"emnist-digits-{name}")
    return {name: folder / name for name in ("pictures", "emnist")}
