"""The pytree chunk format: serialized items, stored as they are, as a zstd frame each, or in frames of several."""

import struct
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from zephon_prep.errors import PrepError
from zephon_prep.formats.decoding import (
    ByteSource,
    EncodedRow,
    Rows,
    ShardDecoder,
    decompress_frame,
    read_items_end,
    read_offsets,
    require_row_count,
    require_valid,
)
from zephon_prep.formats.litdata.chunk_format import ChunkFormat, ReadRequest
from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.index import create_item_config
from zephon_prep.formats.litdata.pytree import ItemDecoder

_FRAMED_MAGIC = b"LDFZ01\0\0"
_FRAMED_HEAD = struct.Struct("<8xH2xIII")  # version, items, items a frame, frames
_FRAME = np.dtype([("first", "<u4"), ("items", "<u4"), ("start", "<u8"), ("size", "<u4"), ("decompressed_size", "<u4")])
_MAX_ITEM_BYTES = 1 << 32


class PytreeFormat(ChunkFormat):
    restricts_rows = True

    def __init__(self) -> None:
        from zephon_prep.formats.litdata import pytree_encoding  # imports pyarrow.compute, which readers do not need

        self._encoding = pytree_encoding
        self._leaves: pytree_encoding.Leaves | None = None

    def check_schema(self, schema: pa.Schema, source: str) -> None:
        with self._encoding.report_unsupported_fields(source):
            if not self._encoding.get_leaves(schema):
                raise PrepError(f"--layout pytree cannot hold the rows of {source}, which have no fields.")

    def encode_rows(self, batch: pa.RecordBatch, source: str) -> pa.RecordBatch:
        self.check_schema(batch.schema, source)
        with self._encoding.report_unsupported_fields(source):
            leaves = self._encoding.get_leaves(batch.schema)
            self._encoding.check_compatible(self._leaves or leaves, leaves)
            self._leaves = leaves
            items = self._encoding.encode_items(batch, leaves) if len(batch) else pa.nulls(0, pa.binary())
        return pa.RecordBatch.from_arrays([items], ["item"])

    def create_config(
        self, schema: pa.Schema, task_schemas: Iterable[tuple[str, pa.Schema]], chunk_bytes: int, is_compressed: bool
    ) -> dict[str, Any]:
        """Check each task's serializers against those of `schema`, since the index has one list for all."""
        with self._encoding.report_unsupported_fields("the sources"):
            leaves = self._encoding.get_leaves(schema)
        for source, task_schema in task_schemas:
            with self._encoding.report_unsupported_fields(source):
                self._encoding.check_compatible(self._encoding.get_leaves(task_schema), leaves)
        return create_item_config(self._encoding.get_data_format(leaves), chunk_bytes, is_compressed)

    @staticmethod
    def open_chunk(source: ByteSource, head: bytes, request: ReadRequest) -> ShardDecoder | None:
        layout, row_count, is_framed = request.layout, request.row_count, head == _FRAMED_MAGIC
        if not is_framed:
            [item_count] = struct.unpack_from("<I", head)
            require_row_count(item_count, row_count)
            if read_items_end(source, item_count) != source.size:
                return None
        decode = ItemDecoder(
            layout.data_format or (), layout.data_spec or "", request.location, request.columns, request.allow_pickle
        )
        if is_framed:
            return FramedChunkDecoder(source, row_count, decode)
        return PytreeChunkDecoder(source, row_count, decode, layout)


class PytreeChunkDecoder:
    """Decodes contiguous items, each of which may be a zstd frame."""

    def __init__(self, source: ByteSource, row_count: int, decode: ItemDecoder, layout: Layout) -> None:
        self._decode, self._is_compressed = decode, layout.compression_level == "sample"
        self._offsets = read_offsets(source, 4, row_count + 1)
        require_valid(self._offsets[0] == 4 * (row_count + 2), "its first item does not follow its header")

    def read(self, source: ByteSource, start: int, stop: int) -> list[Rows]:
        offsets = self._offsets[start : stop + 1].tolist()
        items = _split_items(source.view(offsets[0], offsets[-1]), offsets, offsets[0])
        items = [decompress_frame(item, _MAX_ITEM_BYTES) for item in items] if self._is_compressed else items
        return [[EncodedRow(self._decode, item) for item in items]]


class FramedChunkDecoder:
    """Decodes zstd frames of several items each."""

    def __init__(self, source: ByteSource, row_count: int, decode: ItemDecoder) -> None:
        self._decode = decode
        version, item_count, self._frame_rows, frame_count = _FRAMED_HEAD.unpack(source.read(0, _FRAMED_HEAD.size))
        require_valid(version == 1, f"its frames have the unknown version {version}")
        require_row_count(item_count, row_count)
        require_valid(self._frame_rows and frame_count == -(-row_count // self._frame_rows), "its frame count is wrong")
        self._offsets = read_offsets(source, _FRAMED_HEAD.size, row_count + 1)
        table_offset = _FRAMED_HEAD.size + 4 * (row_count + 1)
        self._frames = np.frombuffer(source.read(table_offset, table_offset + frame_count * _FRAME.itemsize), _FRAME)
        ends = self._frames["start"] + self._frames["size"]
        require_valid((ends[:-1] == self._frames["start"][1:]).all(), "its frames are not contiguous")

    def read(self, source: ByteSource, start: int, stop: int) -> list[Rows]:
        items = []
        for frame in range(start // self._frame_rows, -(-stop // self._frame_rows)):
            _, _, offset, size, decompressed_size = self._frames[frame].tolist()
            first = frame * self._frame_rows
            offsets = self._offsets[first : first + self._frame_rows + 1].tolist()
            data = decompress_frame(source.read(offset, offset + size), decompressed_size)
            require_valid(len(data) == offsets[-1] - offsets[0], "a frame does not match the offsets of its items")
            items += _split_items(memoryview(data), offsets[max(0, start - first) : stop - first + 1], offsets[0])
        return [[EncodedRow(self._decode, item) for item in items]]


def _split_items(data: memoryview, offsets: list[int], base_offset: int) -> list[bytes]:
    return [bytes(data[start - base_offset : end - base_offset]) for start, end in pairwise(offsets)]
