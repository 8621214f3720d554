"""The Arrow chunk format."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from zephon_prep.errors import DataError, create_corruption_error
from zephon_prep.formats.base import read_range
from zephon_prep.formats.compression import ZSTD_MAGIC
from zephon_prep.formats.decoding import ByteSource
from zephon_prep.formats.litdata.arrow_blocks import ArrowChunkDecoder
from zephon_prep.formats.litdata.arrow_chunk import MAGIC, encode_arrow_chunk
from zephon_prep.formats.litdata.chunk_format import ChunkFormat, ReadRequest
from zephon_prep.formats.litdata.index import create_arrow_config
from zephon_prep.storage import ShardFile


class ArrowFormat(ChunkFormat):
    compresses_blocks = True

    def encode_chunk(self, table: pa.Table, zstd_level: int | None) -> list[bytes | memoryview]:
        return encode_arrow_chunk(table, zstd_level)

    def create_config(
        self, schema: pa.Schema, task_schemas: Iterable[tuple[str, pa.Schema]], chunk_bytes: int, is_compressed: bool
    ) -> dict[str, Any]:
        return create_arrow_config(schema.names, chunk_bytes, is_compressed)

    @staticmethod
    def open_chunk(source: ByteSource, head: bytes, request: ReadRequest) -> ArrowChunkDecoder:
        return ArrowChunkDecoder(source, request.row_count, request.columns, request.is_verified)


class ChunkMetadata(NamedTuple):
    row_count: int
    field_names: list[str]
    is_compressed: bool


def read_chunk_metadata(file: ShardFile, location: str) -> ChunkMetadata:
    """Describe a chunk without its index, which only the Arrow format allows."""
    trailer = read_range(file, max(0, file.size - 12), 12)
    if trailer[4:] != MAGIC:
        raise DataError(
            f"{location} is truncated, or is not in the Arrow layout. Other layouts do not record the types and "
            "structure of their items (data_format, data_spec, block_size): only the lost index did."
        )
    try:
        [row_count], [ipc_size] = struct.unpack("<I", read_range(file, 0, 4)), struct.unpack("<I", trailer[:4])
        start = file.size - 12 - ipc_size
        file.seek(start + 8 * (read_range(file, start, 6) == b"ARROW1"))
        messages = pa.ipc.MessageReader.open_stream(file)
        names = pa.ipc.read_schema(messages.read_next_message()).names
        # A compressed buffer is its decompressed length, then a frame.
        return ChunkMetadata(row_count, names, bytes(memoryview(messages.read_next_message().body)[8:12]) == ZSTD_MAGIC)
    except pa.ArrowException, OSError, StopIteration, struct.error:
        raise create_corruption_error(location, "its Arrow data cannot be read") from None
