"""`DatasetInspector`: single rows, by shard or by number."""

import operator
import os
import threading
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, Self

from cachetools import LRUCache, cached

from zephon_prep.errors import UsageError, format_count
from zephon_prep.formats.decoding import Rows
from zephon_prep.reader.dataset import Dataset
from zephon_prep.reader.fields import check_columns
from zephon_prep.reader.formatting import decode_rows
from zephon_prep.reader.io.cache import Cache, parse_cache_size
from zephon_prep.reader.io.registry import get_format, open_shard
from zephon_prep.reader.io.shard_content import ReadOptions

BLOCK_CACHE_BYTES = 128 << 20
MAX_OPEN_SHARDS = 1024
_BLOCK_OVERHEAD_BYTES = 4096
_SETTINGS = ("dataset", "_cache", "_columns", "_verify", "_by_range", "_is_closed")


class DatasetInspector:
    """Of an Arrow chunk, only the block that holds the row is read and verified. Other chunks are verified whole, when
    first read. `whole_chunks` downloads remote chunks into the cache instead, which is faster for many reads.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        columns: Sequence[str] | None = None,
        whole_chunks: bool = False,
        verify: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError("a DatasetInspector takes a Dataset. Open one with Dataset.from_path(name, path).")
        self.dataset = dataset
        self._cache = Cache(cache_dir, parse_cache_size(cache_size))
        self._columns = check_columns(columns, [dataset], self._cache)
        self._verify, self._by_range, self._is_closed = verify, not whole_chunks, False
        self._initialize_process()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings)
        self._initialize_process()

    def _initialize_process(self) -> None:
        """Create this process's threads, locks and caches, which do not survive a fork."""
        dataset = self.dataset
        self._connections = ThreadPoolExecutor(dataset.storage.connections, "zephon-prep-download")
        options = ReadOptions(self._cache, self._connections, self._columns, self._verify, by_range=self._by_range)
        shards, get_block_edges = dataset.listing.shards, get_format(dataset).get_block_edges
        self._open_shard = open_cached = lru_cache(MAX_OPEN_SHARDS)(lambda index: open_shard(dataset, index, options))
        self._get_edges = lru_cache(MAX_OPEN_SHARDS)(lambda index: get_block_edges(dataset, shards[index]))
        self._shard_indices = {shard_id: index for index, shard_id in enumerate(dataset.ids().tolist())}

        @cached(LRUCache(BLOCK_CACHE_BYTES, getsizeof=operator.itemgetter(1)), lock=threading.Lock())
        def read_block(shard_index: int, start: int, stop: int) -> tuple[list[Rows], int]:
            size = _BLOCK_OVERHEAD_BYTES + (stop - start) * shards[shard_index].row_size
            return open_cached(shard_index).read(start, stop), min(size, BLOCK_CACHE_BYTES)  # any block is cached

        self._read_block = read_block
        self._process_id = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        """Rows are numbered through all shards; a negative number counts from the end."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no row {index:,}: the dataset has {format_count(len(self), 'row')}.")
        index %= len(self)
        shard_index = int(self.dataset.row_offsets.searchsorted(index, "right")) - 1
        return self._read_row(shard_index, int(index - self.dataset.row_offsets[shard_index]))

    def read(self, shard_id: int, sample_index: int) -> Any:
        return self.read_many(shard_id, [sample_index])[0]

    def read_many(self, shard_id: int, sample_indices: Iterable[int]) -> list[Any]:
        """Return the rows in the order of `sample_indices`. Each block is read once."""
        if shard_id not in self._shard_indices:
            raise IndexError(f"there is no shard {shard_id} among {format_count(len(self._shard_indices), 'shard')}.")
        shard_index, indices = self._shard_indices[shard_id], list(map(operator.index, sample_indices))
        row_count = self.dataset.listing.shards[shard_index].row_count
        rows: list[Any] = [None] * len(indices)
        for index in sorted(range(len(indices)), key=indices.__getitem__):
            if not 0 <= indices[index] < row_count:
                raise IndexError(f"there is no row {indices[index]:,} in shard {shard_id}, which has {row_count:,}.")
            rows[index] = self._read_row(shard_index, indices[index])
        return rows

    def close(self) -> None:
        self._is_closed = True
        self._connections.shutdown()
        self._open_shard.cache_clear()
        self._read_block.cache_clear()

    def _read_row(self, shard_index: int, index: int) -> Any:
        if self._is_closed:
            raise UsageError("this DatasetInspector is closed.")
        if self._process_id != os.getpid():
            self._initialize_process()
        edges, row_count = self._get_edges(shard_index), self.dataset.listing.shards[shard_index].row_count
        block = bisect_right(edges, index)
        index -= edges[block - 1]
        for part in self._read_block(shard_index, edges[block - 1], min(edges[block], row_count))[0]:
            if index < len(part):
                break
            index -= len(part)
        self._open_shard(shard_index).check_mapping()
        return decode_rows(part[index : index + 1])[0]
