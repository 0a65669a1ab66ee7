"""Data sets: reading them from wherever they are, and splitting them."""

from optisim.data.dataset import Dataset, DataSpec, Split
from optisim.data.sources import load_dataset

__all__ = ["DataSpec", "Dataset", "Split", "load_dataset"]
