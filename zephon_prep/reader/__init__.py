"""Read datasets for training. Importing this loads no torch, Ray, litdata or pandas."""

from zephon_prep.reader.dataset import Dataset
from zephon_prep.reader.inspector import DatasetInspector
from zephon_prep.reader.loader import Loader

__all__ = ["Dataset", "DatasetInspector", "Loader"]
