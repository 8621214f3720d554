"""Split a shard into pieces: runs of rows that can be decoded independently.

The sizes here are part of the order. Changing one needs a new `STATE_FORMAT`.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from zephon_prep.reader.order.hashing import IntArray

PIECE_BYTES = 1 << 20
MAX_PIECE_ROWS = 4096
MAX_UNSPLIT_GROUP_BYTES = 16 << 20
MAX_UNSPLIT_GROUP_ROWS = 32_768


class Pieces(NamedTuple):
    edges: IntArray  # [piece] -> its first row; then the row count
    runs: IntArray  # [piece] -> its run. The pieces of a large row group are one run, which a shuffle keeps in order.


def is_large_group(row_count: int, size: int) -> bool:
    """The row count matters too: with a dictionary, a row group of a few kilobytes can decode to gigabytes."""
    return size > MAX_UNSPLIT_GROUP_BYTES or row_count > MAX_UNSPLIT_GROUP_ROWS


def split_rows(row_count: int, row_size: int, block_rows: int) -> Pieces:
    """Return equal pieces, each a multiple of `block_rows`."""
    edges = np.append(np.arange(0, row_count, _count_piece_rows(row_size, block_rows)), row_count)
    return Pieces(edges, np.arange(len(edges) - 1))


def split_row_groups(row_groups: Iterable[tuple[int, int]]) -> Pieces:
    """Return one piece for each small (row count, size) group, and several for each large one."""
    starts: list[int] = []
    runs: list[int] = []
    first = 0
    for run, (row_count, size) in enumerate(group for group in row_groups if group[0]):
        step = _count_piece_rows(max(1, size // row_count), 1) if is_large_group(row_count, size) else row_count
        starts += range(first, first + row_count, step)
        runs += [run] * (len(starts) - len(runs))
        first += row_count
    return Pieces(np.array([*starts, first]), np.array(runs))


def _count_piece_rows(row_size: int, block_rows: int) -> int:
    return max(1, min(PIECE_BYTES // row_size, MAX_PIECE_ROWS) // block_rows) * block_rows
