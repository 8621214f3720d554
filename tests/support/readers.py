"""Read a dataset back through every reader."""

import shutil
import tempfile

from tests.support.datasets import assert_rows, read_index, read_with_litdata, read_with_zephon
from zephon_prep.reader import Dataset, DatasetInspector


def read_with_loader(out):
    with DatasetInspector(Dataset.from_path("test", out)) as samples:
        return [samples[at] for at in range(len(samples))]


def read_with_every_reader(out):
    """Each reader's rows. The outside ones get a copy, since they inflate whole-file zstd where it lies."""
    from litdata import TokensLoader

    block_size = read_index(out)["config"].get("block_size")
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(out, f"{scratch}/copy")
        theirs = [read_with_zephon(copy), read_with_litdata(copy, item_loader=block_size and TokensLoader(block_size))]
    return [read_with_loader(out), *theirs]


def assert_all_read(out, expected):
    for rows in read_with_every_reader(out):
        assert_rows(rows, expected)
