"""Arrow IPC files (Feather 2) and streams as a source format. One record batch is in memory at a time."""

import io
from collections.abc import Iterator
from functools import cached_property
from typing import IO

import pyarrow as pa

from zephon_prep.errors import DataError, RejectRow, RowLocation, create_corruption_error
from zephon_prep.formats.base import HEAD_BYTES, RowCounts, SourceFormat, read_range
from zephon_prep.formats.jsonl.text import TextHead, TextLayout, decompress_head, open_text
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.observations import Schema
from zephon_prep.schema.typed_batches import TypedBatches

FILE_MAGIC = b"ARROW1"
SLICE_BYTES = 4 << 20
MAX_SLICE_ROWS = 1 << 16
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


class ArrowIpcFormat(SourceFormat):
    def recognize(self, head: bytes) -> bool:
        if not self._head.data:
            raise create_corruption_error(self.location, "it is empty")
        if self._head.data.startswith(b"FEA1"):
            raise DataError(f"{self.location} is a Feather 1 file, which is not supported. Write it as Feather 2.")
        return self._head.data.startswith((FILE_MAGIC, b"\xff" * 4))

    @staticmethod
    def create_decoder(schema: Schema, selection: Selection, reject_row: RejectRow) -> _IpcDecoder:
        return _IpcDecoder(TypedBatches(schema, selection, reject_row), selection)

    @cached_property
    def _head(self) -> TextHead:
        return decompress_head(self.file, self.location, read_range(self.file, 0, HEAD_BYTES))

    @property
    def codec(self) -> str | None:
        return self._head.codec

    def read_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the stored batches, validated and with the schema's metadata."""
        is_file = self._head.data.startswith(FILE_MAGIC)
        try:
            for batch in self._read_file() if is_file and not self.codec else self._read_stream(is_file):
                batch.validate(full=True)
                yield batch
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise create_corruption_error(self.location, str(error).partition("\n")[0]) from None

    def _read_file(self) -> Iterator[pa.RecordBatch]:
        reader = pa.ipc.open_file(self.file, options=_READ_OPTIONS)
        self.file.prefetch([(0, self.file.size)])
        return map(reader.get_batch, range(reader.num_record_batches))

    def _read_stream(self, is_file: bool) -> Iterator[pa.RecordBatch]:
        """Read sequentially. An IPC file is a stream between its magic number and its footer."""
        self.file.prefetch([(0, self.file.size)])
        with open_text(self.file, TextLayout(self.codec), self.location) as stream:
            if is_file:
                stream.read(max(8, self._head.data.find(b"\xff" * 4, 0, 68)))  # writers pad to 8 or 64 bytes
            yield from pa.ipc.open_stream(_ExactReader(stream), options=_READ_OPTIONS)
            if is_file and not stream.read().endswith(FILE_MAGIC):
                raise EOFError("its Arrow footer is missing")
            if stream.read(1):
                raise DataError(f"{self.location} has data after its Arrow stream. Keep one stream in each file.")


class _ExactReader(io.RawIOBase):
    """Raises EOFError for a short read. Arrow would accept a stream that is truncated between two messages."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        pieces = []
        while size > 0:  # in pieces, since a corrupt length must not be allocated
            if not (piece := self._stream.read(min(size, 64 << 20))):
                raise EOFError("its Arrow stream has no end-of-stream marker")
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


class _IpcDecoder:
    def __init__(self, batches: TypedBatches, selection: Selection) -> None:
        self._batches, self._selection = batches, selection
        self.progress = 0.0

    def decode(self, shard: ArrowIpcFormat, start: int, end: int | None, counts: RowCounts) -> Iterator[pa.RecordBatch]:
        counts.counted_in, self.progress = "row", 0.0
        for batch in () if start else shard.read_batches():
            previous_progress, progress = self.progress, min(1.0, shard.file.tell() / shard.file.size)
            if columns := self._selection.columns:
                self._selection.check_letter_case(batch.schema.names, shard.location)
                batch = batch.select([index for name in columns for index in batch.schema.get_all_field_indices(name)])
            step = min(MAX_SLICE_ROWS, max(1, SLICE_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size())))
            step -= step % 256 if step > 256 else 0  # saves the writer a copy
            for offset in range(0, batch.num_rows, step):
                piece, origin = batch.slice(offset, step), RowLocation(shard.location, counts.rows + 1, "row")
                counts.rows += piece.num_rows
                self.progress += (progress - previous_progress) * piece.num_rows / batch.num_rows
                yield from self._batches.add(piece, origin)

    def flush(self) -> Iterator[pa.RecordBatch]:
        return self._batches.flush()
