"""Read ranges of rows from a dataset's chunks, with no more I/O than each range needs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from zephon_prep.formats.decoding import Rows
from zephon_prep.reader import Dataset
from zephon_prep.reader.io.cache import Cache
from zephon_prep.reader.io.registry import open_shard
from zephon_prep.reader.io.shard_content import ReadOptions


class RowRange(NamedTuple):
    chunk_index: int
    start: int  # within the chunk
    stop: int


def locate_row(dataset: Dataset, row_index: int) -> tuple[int, int]:
    """Return the index of the chunk that has row `row_index`, and the row's index in it."""
    chunk_index = int(dataset.row_offsets.searchsorted(row_index, "right")) - 1
    return chunk_index, row_index - int(dataset.row_offsets[chunk_index])


def read_ranges(dataset: Dataset, ranges: Sequence[RowRange], columns: Sequence[str] | None = None) -> list[list[Rows]]:
    """Return the rows of each range, in one part or several. Verifying checksums would read whole chunks."""
    with ThreadPoolExecutor(dataset.storage.connections) as pool:
        options = ReadOptions(Cache(None, None), pool, tuple(columns) if columns else None, verify=False, by_range=True)
        return dataset.storage.map(
            lambda rows: open_shard(dataset, rows.chunk_index, options).read(rows.start, rows.stop),
            ranges,
            dataset.is_remote,
        )
