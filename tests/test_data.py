import functools
import hashlib
import http.server
import io
import struct
import tarfile
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from saved_data import assert_same, idx_bytes, write_idx

from optisim import OptisimError, load_dataset
from optisim.data import download
from optisim.data.containers import parse_idx
from optisim.data.images import fit_images
from optisim.data.pictures import read_picture


def test_the_sample_splits_evenly_and_without_overlap():
    data = load_dataset()
    assert (data.train.size, data.validation.size, data.test.size) == (5400, 600, 1000)
    assert np.ptp(np.bincount(data.validation.targets)) <= 1
    assert (
        len({image.tobytes() for split in (data.train, data.validation, data.test) for image in split.inputs}) == 7000
    )
    assert data.train.inputs.max() == 1


def test_idx_folders_ignore_letter_case_and_hidden_files(small, clean, tmp_path):
    folder = write_idx(tmp_path / "idx", small, str.upper)
    (folder / "._train-images-idx3-ubyte.gz").write_bytes(b"junk")
    assert_same(load_dataset(folder), clean)


@given(arrays.arrays(np.uint8, arrays.array_shapes(max_dims=3, max_side=4)), st.integers(1, 30))
def test_idx_round_trips_and_any_truncation_is_refused(array, cut):
    np.testing.assert_array_equal(parse_idx(idx_bytes(array), "f"), array)
    with pytest.raises(OptisimError, match=r"truncated|empty|not an IDX"):
        parse_idx(idx_bytes(array)[:-cut], "f")


@pytest.mark.parametrize(
    "change",
    [
        lambda k, v: (k.upper(), v),
        lambda k, v: (k.replace("_", ""), v),
        lambda k, v: (k[2:] + k[0].upper(), v.reshape(60, -1)),
        lambda k, v: (k, v / 255 if k == "x_test" else v),
        lambda k, v: (k, v.astype(np.uint16) * 16 if "x" in k else v),
        lambda k, v: (k, v * 1e-9 if "x" in k else v),
        lambda k, v: (k.replace("x_train", "train_images").replace("y_train", "train_labels"), v),
        lambda k, v: (k, v / 255 if "x" in k else v.astype(float)),
        lambda k, v: (k, v.astype(np.uint16) * 257 if "x" in k else v[:, None]),
        lambda k, v: (k, np.stack([v, v, v], axis=1) if "x" in k else np.eye(10)[v]),
        lambda k, v: (k, np.stack([v, v, v, 0 * v + 255], axis=3) if "x" in k else v.astype(str)),
    ],
)
def test_npz_conventions_give_the_same_data(small, clean, tmp_path, change):
    np.savez(tmp_path / "other.npz", **dict(change(*item) for item in small.items()))
    assert_same(load_dataset(tmp_path / "other.npz"), clean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: {"y_train": d["y_train"][:-1]}, "60 train images but 59 labels"),
        (lambda d: {"x_train": d["x_train"] * np.nan}, "NaN"),
        (lambda d: {"x_test": d["x_test"] - 1.0}, "negative"),
        (lambda d: {"x_test": d["x_test"][:, :20]}, "differ in size"),
        (lambda d: {"y_test": d["y_test"] + 5}, "no training image has"),
        (lambda d: {"y_train": d["y_train"] + 0.5}, "whole numbers"),
        (lambda d: {"y_train": d["y_train"] * 0}, "only one class"),
        (lambda d: {"y_train": d["y_train"].astype(object)}, "allow_pickle"),
        (lambda d: {"x_train": d["x_train"].reshape(60, 2, 2, 14, 14)}, "must have shape"),
        (lambda d: {"x_train": d["x_train"].reshape(60, -1)[:, 1:]}, "rows of 783 values"),
        (lambda d: {"x": d["x_train"], "y": d["y_train"]}, "both x and x_train"),
        (lambda d: {"train_images": d["x_train"]}, "both x_train and train_images"),
        (lambda d: {"x_test": d["x_train"]}, "all 60 test images are also training images"),
        (lambda d: {"y_train": np.array(["cat", "Cat", "dog"] * 20)}, "one class or two"),
    ],
)
def test_bad_arrays_are_named(small, tmp_path, change, message):
    np.savez(tmp_path / "bad.npz", **small | change(small))
    with pytest.raises(OptisimError, match=message):
        load_dataset(tmp_path / "bad.npz")


@pytest.mark.parametrize("keep", [0, 100])
def test_empty_and_truncated_files_are_named(small, few_digits, tmp_path, keep):
    (tmp_path / "cut.npz").write_bytes(few_digits.read_bytes()[:keep])
    with pytest.raises(OptisimError, match=r"cut\.npz"):
        load_dataset(tmp_path / "cut.npz")
    images = write_idx(tmp_path / "idx", small) / "train-images-idx3-ubyte.gz"
    images.write_bytes(images.read_bytes()[:keep])
    with pytest.raises(OptisimError, match="train-images"):
        load_dataset(tmp_path / "idx")


def cifar_batches(rng):
    images = rng.integers(0, 256, (40, 3, 32, 32), np.uint8)
    records = np.c_[np.arange(40, dtype=np.uint8) % 2 * 3, images.reshape(40, -1)]
    return images, {"data_batch_1.bin": records[:30].tobytes(), "test_batch.bin": records[30:].tobytes()}


def test_cifar_batches_keep_colour_or_become_grey(rng, tmp_path):
    images, batches = cifar_batches(rng)
    for name, content in batches.items():
        (tmp_path / name).write_bytes(content)
    colour, grey = load_dataset(tmp_path, colour=True), load_dataset(tmp_path)
    assert colour.spec.class_names == ("airplane", "cat")
    np.testing.assert_allclose(colour.test.inputs, images[30:].transpose(0, 2, 3, 1) / 255, atol=1e-6)
    np.testing.assert_allclose(grey.test.inputs[..., 0], colour.test.inputs @ [0.299, 0.587, 0.114], atol=1e-6)


@pytest.mark.parametrize("parts", [("",), ("Train", "TEST")])
def test_image_folders_with_and_without_a_test_part(small, tmp_path, parts):
    for i, image in enumerate(small["x_train"]):
        folder = tmp_path / parts[i // 30 % len(parts)] / ("2", "10", "train")[i % 3]
        folder.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(image)
        (picture.resize((56, 56)) if i == 7 else picture).save(folder / f"{i}.{'PNG' if i % 2 else 'bmp'}")
        (folder / ".DS_Store").write_bytes(b"junk")
        (folder / "._0.png").write_bytes(b"junk")
        (folder / "Thumbs.db").write_bytes(b"junk")
    data = load_dataset(tmp_path)
    assert data.spec.class_names == ("2", "10", "train")
    assert data.spec.image_shape == (28, 28, 1)
    assert data.test.size == (12 if len(parts) == 1 else 30)
    assert data.train.size + data.validation.size + data.test.size == 60


def test_transparency_is_dark_and_black_on_transparent_is_refused(tmp_path):
    rgba = np.zeros((4, 4, 4), np.uint8)
    rgba[0, 0, 3] = 255
    Image.fromarray(rgba).save(tmp_path / "ink.png")
    with pytest.raises(OptisimError, match="black on transparent"):
        read_picture(tmp_path / "ink.png")
    rgba[..., :3] = 255
    Image.fromarray(rgba).save(tmp_path / "light.png")
    assert fit_images(read_picture(tmp_path / "light.png"), (4, 4, 1), 255).sum() == 1


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Publishes files on loopback in place of a data set's real address."""
    monkeypatch.setenv("OPTISIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    root = tmp_path / "site"
    root.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()

        def publish(name):
            hashes = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in root.iterdir()}
            monkeypatch.setitem(
                download.DOWNLOADS, name, download.Download(f"http://127.0.0.1:{site.server_port}/", hashes)
            )

        yield root, publish
        site.shutdown()


def test_a_download_is_checked_and_happens_once(server, small, clean):
    root, publish = server
    write_idx(root, small)
    publish("mnist")
    labels = root / "train-labels-idx1-ubyte"
    good = labels.read_bytes()
    labels.write_bytes(good[:-1] + b"\x09")
    with pytest.raises(OptisimError, match="checksum"):
        load_dataset("mnist")
    labels.unlink()
    with pytest.raises(OptisimError, match="cannot download"):
        load_dataset("mnist")
    labels.write_bytes(good)
    assert_same(load_dataset("mnist"), clean)
    for file in root.iterdir():
        file.unlink()
    assert_same(load_dataset("mnist"), clean)


def test_the_cifar_archive_is_read_after_download(server, rng):
    root, publish = server
    with tarfile.open(root / "cifar-10-binary.tar.gz", "w:gz") as tar:
        for name, content in cifar_batches(rng)[1].items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    publish("cifar10")
    assert load_dataset("cifar10").test.size == 10
    assert_same(load_dataset(root / "cifar-10-binary.tar.gz"), load_dataset("cifar10"))
    assert_same(load_dataset(root), load_dataset("cifar10"))


@pytest.mark.parametrize("form", ["array_record", "tfrecord"])
def test_a_prepared_tfds_data_set_reads_like_its_arrays(small, clean, tmp_path, monkeypatch, form):
    tfds = pytest.importorskip("tensorflow_datasets")
    from array_record.python.array_record_module import ArrayRecordWriter

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    folder = tmp_path / "few_digits" / "1.0.0"
    folder.mkdir(parents=True)
    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(shape=(28, 28, 1)), "label": tfds.features.ClassLabel(num_classes=10)}
    )
    for part in ("train", "test"):
        path, records = folder / f"few_digits-{part}.{form}-00000-of-00001", []
        for image, label in zip(small[f"x_{part}"], small[f"y_{part}"], strict=True):
            png = io.BytesIO()
            Image.fromarray(image).save(png, "PNG")
            png.seek(0)
            records.append(features.serialize_example({"image": png, "label": label}))
        if form == "tfrecord":
            path.write_bytes(b"".join(struct.pack("<QI", len(r), 0) + r + bytes(4) for r in records))
            continue
        writer = ArrayRecordWriter(str(path), "group_size:1")
        for record in records:
            writer.write(record)
        writer.close()
    splits = [tfds.core.SplitInfo(name=part, shard_lengths=[60], num_bytes=0) for part in ("train", "test")]
    tfds.folder_dataset.write_metadata(
        data_dir=str(folder),
        features=features,
        split_infos=splits,
        supervised_keys=("image", "label"),
        check_data=False,
    )
    assert_same(load_dataset("tfds:few_digits"), clean)


def test_parts_with_other_names_are_not_read_as_classes(tmp_path):
    for name in ("first/cat", "first/dog", "second/cat", "second/dog"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / name / "0.png")
    with pytest.raises(OptisimError, match="one part of a split"):
        load_dataset(tmp_path)
