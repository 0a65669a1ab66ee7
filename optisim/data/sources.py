"""From the name or path that a user gives to a data set."""

from pathlib import Path

from optisim.data import formats
from optisim.data.dataset import Dataset, DataSpec, Provenance, RawData, Split, to_dataset, to_test_split
from optisim.data.download import DOWNLOADS, download
from optisim.data.folders import read_image_folder, visible
from optisim.data.tfds import read_tfds
from optisim.errors import OptisimError, reading, unknown

SAMPLE = "mnist-sample"
NAMES = (SAMPLE, *DOWNLOADS)
SYNTHETIC_DEPTH = "synthetic-depth"


def absolute_source(source: str) -> str:
    """The source in a form that means the same from any working directory."""
    if not source.strip():
        raise OptisimError("the data source is empty")
    return (
        source
        if source in (*NAMES, SYNTHETIC_DEPTH) or source.startswith("tfds:")
        else str(Path(source).expanduser().absolute())
    )


def load_dataset(
    source: str | Path = SAMPLE, *, validation_fraction: float = 0.1, colour: bool = False, image_side: int = 0
) -> Dataset:
    """Read and split a data set. Images become grey unless `colour`, and are resized if `image_side` is set."""
    raw = _read(str(source), colour, (image_side, image_side) if image_side else None)
    return to_dataset(raw, validation_fraction=validation_fraction, colour=colour, image_side=image_side)


def load_test_split(source: str | Path, spec: DataSpec, trained_on: Provenance) -> Split:
    """The images to test a trained device on. Its own data set never yields images that it trained on."""
    raw = _read(str(source), spec.image_shape[2] == 3, spec.image_shape[:2])
    return to_test_split(raw, spec, trained_on)


def existing_path(source: str, names: tuple[str, ...] = NAMES) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        hint = str(unknown("name", path.name, names)).partition(": ")[2]
        raise OptisimError(f"the data source {source} does not exist; if it is a name, {hint}")
    return path


def _read(source: str, colour: bool, size: tuple[int, int] | None) -> RawData:
    if source == SAMPLE:
        return formats.read_npz(Path(__file__).with_name("mnist_sample.npz"))
    if source == SYNTHETIC_DEPTH:
        raise OptisimError(f"{source} has depth maps and no classes: it is for lightfield with task = depth")
    if source == "cifar10":
        return formats.read_cifar_archive(source, *download(source))
    if source in DOWNLOADS:
        return formats.read_idx_files(source, download(source))
    if source.startswith("tfds:"):
        return read_tfds(source.removeprefix("tfds:"), colour=colour, size=size)

    path = existing_path(source)
    if not path.is_dir():
        if path.suffix.lower() != ".npz":
            raise OptisimError(f"{source} is neither a folder nor an .npz file")
        return formats.read_npz(path)
    with reading(source):
        files = [entry for entry in visible(path) if entry.is_file()]
        if idx := [file for file in files if formats.IDX_NAME.search(file.name)]:
            return formats.read_idx_files(source, idx)
        if batches := {str(file): file.read_bytes() for file in files if formats.CIFAR_NAME.search(file.name)}:
            return formats.parse_cifar_batches(source, batches)
        return read_image_folder(path, colour=colour, size=size)
