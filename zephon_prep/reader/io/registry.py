"""The implementations of `RandomAccessFormat`, by the name in `ShardListing.format`."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from zephon_prep.formats.decoding import EncodedRow, Rows
from zephon_prep.formats.listing import ShardInfo
from zephon_prep.reader.io.jsonl import JsonlRandomAccess
from zephon_prep.reader.io.litdata import LitdataRandomAccess
from zephon_prep.reader.io.parquet import ParquetRandomAccess
from zephon_prep.reader.io.random_access import RandomAccessFormat, RawFormat, ShardReader
from zephon_prep.reader.io.shard_content import ReadOptions
from zephon_prep.reader.io.snapshot import DatasetSnapshot


class MemoryRandomAccess(RandomAccessFormat):
    """The rows of `Dataset.from_dict`."""

    def open_shard(self, dataset: DatasetSnapshot, shard: ShardInfo, options: ReadOptions) -> ShardReader:
        return _MemoryReader((dataset.in_memory or {})[int(shard.name)], options.columns)


class _MemoryReader(ShardReader):
    def __init__(self, rows: Sequence[Any], columns: Sequence[str] | None) -> None:
        self._rows, self._columns = rows, columns

    def read(self, start: int, stop: int) -> list[Rows]:
        return [[EncodedRow(self._copy_row, row) for row in self._rows[start:stop]]]

    def _copy_row(self, row: Any) -> Any:
        return deepcopy(row if self._columns is None else {name: row.get(name) for name in self._columns})


FILE_FORMATS = {"litdata": LitdataRandomAccess(), "parquet": ParquetRandomAccess(), "jsonl": JsonlRandomAccess()}
RAW_FORMATS = {name: value for name, value in FILE_FORMATS.items() if isinstance(value, RawFormat)}
_FORMATS = FILE_FORMATS | {"memory": MemoryRandomAccess()}


def get_format(dataset: DatasetSnapshot) -> RandomAccessFormat:
    return _FORMATS[dataset.format]


def open_shard(dataset: DatasetSnapshot, shard_index: int, options: ReadOptions) -> ShardReader:
    """`shard_index` counts shards in the order of `dataset.ids()`."""
    return get_format(dataset).open_shard(dataset, dataset.listing.shards[shard_index], options)
