"""The interface of a litData chunk format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from zephon_prep.formats.decoding import ByteSource, ShardDecoder
from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.item_chunk import encode_item_chunk


class ReadRequest(NamedTuple):
    layout: Layout
    row_count: int  # as the index records it
    location: str
    columns: Sequence[str] | None = None
    is_verified: bool = False
    allow_pickle: bool = False


class ChunkFormat(ABC):
    """Encodes, decodes and validates chunks. An instance encodes the rows of one task."""

    compresses_blocks = False  # otherwise the writer compresses the whole file
    restricts_rows = False  # whether some rows cannot be stored, so that an error has to name their shard
    tokens_per_row: int | None = None

    def check_schema(self, schema: pa.Schema, source: str) -> None:
        """Raise PrepError if the rows of `source`, which have `schema`, cannot be stored."""
        return

    def encode_rows(self, batch: pa.RecordBatch, source: str) -> pa.RecordBatch:
        """Return `batch` in the form that `encode_chunk` takes. Its size decides where chunks end."""
        return batch

    def encode_chunk(self, table: pa.Table, zstd_level: int | None) -> list[bytes | memoryview]:
        return encode_item_chunk(table)

    @abstractmethod
    def create_config(
        self, schema: pa.Schema, task_schemas: Iterable[tuple[str, pa.Schema]], chunk_bytes: int, is_compressed: bool
    ) -> dict[str, Any]:
        """Return the index's `config`. `task_schemas` has each schema that chunks were written in, with a source."""

    @staticmethod
    @abstractmethod
    def open_chunk(source: ByteSource, head: bytes, request: ReadRequest) -> ShardDecoder | None:
        """Validate a chunk that starts with `head` and return its decoder, or None if it has another format."""
