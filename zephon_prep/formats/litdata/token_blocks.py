"""The token chunk format: the pytree header, then contiguous tokens.

Each block is an item, so that every reader counts the same rows.
Shuffling moves only the indices of blocks in a mapped file. They are copied when their batch is requested.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.formats.decoding import (
    ByteSource,
    Rows,
    read_items_end,
    read_offsets,
    require_row_count,
    require_valid,
)
from zephon_prep.formats.litdata.chunk_format import ChunkFormat, ReadRequest
from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.index import create_item_config
from zephon_prep.formats.litdata.item_chunk import FLAT, create_binary_array, get_type_code
from zephon_prep.formats.litdata.pytree import get_flat_array_type

_PAGE_BYTES = 4096
_array_ids = count()


def get_token_type(layout: Layout) -> np.dtype[Any]:
    return get_flat_array_type((layout.data_format or [""])[0])


class TokenFormat(ChunkFormat):
    """Takes rows of one column, a fixed-size list of token ids."""

    def encode_rows(self, batch: pa.RecordBatch, source: str) -> pa.RecordBatch:
        blocks = batch.column(0)
        self.tokens_per_row = blocks.type.list_size
        items = create_binary_array(np.from_dlpack(blocks.flatten()).reshape(len(blocks), -1))
        return pa.RecordBatch.from_arrays([items], ["item"])

    def create_config(
        self, schema: pa.Schema, task_schemas: Iterable[tuple[str, pa.Schema]], chunk_bytes: int, is_compressed: bool
    ) -> dict[str, Any]:
        [block_type] = schema.types
        serializer = f"{FLAT}:{get_type_code(str(block_type.value_type))}"
        config = create_item_config({(): serializer}, chunk_bytes, is_compressed)
        return config | {"item_loader": "TokensLoader", "block_size": block_type.list_size}

    @staticmethod
    def open_chunk(source: ByteSource, head: bytes, request: ReadRequest) -> TokenChunkDecoder | None:
        if not request.layout.block_size:
            return None
        return TokenChunkDecoder(source, request, struct.unpack_from("<I", head)[0])


class TokenChunkDecoder:
    def __init__(self, source: ByteSource, request: ReadRequest, item_count: int) -> None:
        layout, row_count, self._is_verified = request.layout, request.row_count, request.is_verified
        self._dtype, self._block_size = get_token_type(layout), layout.block_size or 0
        self._offset, self._block_bytes = 4 * (item_count + 2), self._block_size * self._dtype.itemsize
        self._row_count, self._mapping_id = row_count, next(_array_ids)
        bounds = read_offsets(source, 4, 1)[0], read_items_end(source, item_count)
        require_valid(bounds == (self._offset, source.size), "its header does not match its size")
        require_row_count((source.size - self._offset) // self._block_bytes, row_count, "blocks")

    def read(self, source: ByteSource, start: int, stop: int) -> list[Rows]:
        # All reads of a mapped chunk share one array, so that a batch refers to few arrays.
        is_mapped = source.mapped is not None
        first, end, array_id = (0, self._row_count, self._mapping_id) if is_mapped else (start, stop, next(_array_ids))
        data = source.view(self._offset + first * self._block_bytes, self._offset + end * self._block_bytes)
        array = np.frombuffer(data, self._dtype).reshape(-1, self._block_size)
        if not self._is_verified:  # cause the page faults on this thread, as verification does
            array[start - first : stop - first].view(np.uint8).ravel()[::_PAGE_BYTES].max()
        keys = (array_id << 32) + np.arange(start - first, stop - first)
        return [TokenBlocks(keys, {array_id: (array, source.check_mapping)})]


@dataclass(slots=True)
class TokenBlocks:
    keys: npt.NDArray[np.int64]  # [block] -> array id << 32 | row of that array
    arrays: dict[int, tuple[npt.NDArray[Any], Callable[[], None]]]  # by id, each with its `check_mapping`

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> TokenBlocks:
        return TokenBlocks(self.keys[rows], self.arrays)

    @staticmethod
    def gather(parts: Sequence[TokenBlocks], row_indices: npt.NDArray[np.int64]) -> TokenBlocks:
        arrays = {array_id: array for part in parts for array_id, array in part.arrays.items()}
        return TokenBlocks(np.concatenate([part.keys for part in parts])[row_indices], arrays)

    def check_mappings(self) -> None:
        """Call this directly before `copy`: reading a mapped file that was truncated would kill the process."""
        for _, check_mapping in self.arrays.values():
            check_mapping()

    def copy(self, dtype: np.dtype[Any] | None = None) -> npt.NDArray[Any]:
        """Return a writable array [block, token]."""
        arrays = {array_id: array for array_id, (array, _) in self.arrays.items()}
        template = next(iter(arrays.values()))
        dtype, shape = template.dtype if dtype is None else dtype, (len(self), template.shape[1])
        array_ids, rows = np.divmod(self.keys, 1 << 32)
        if any(array.dtype != dtype for array in arrays.values()):
            blocks = [arrays[array_id][row] for array_id, row in zip(array_ids.tolist(), rows.tolist(), strict=True)]
            return np.array(blocks, dtype).reshape(shape)
        # A join copies each block once. NumPy indexes one array at a time, so it would gather and then scatter.
        size, data = (
            shape[1] * dtype.itemsize,
            {key: array.view(np.uint8).ravel().data for key, array in arrays.items()},
        )
        locations = zip(array_ids.tolist(), (rows * size).tolist(), strict=True)
        joined = bytearray().join([data[array_id][start : start + size] for array_id, start in locations])
        return np.frombuffer(joined, dtype).reshape(shape)
