"""JSONL as a source format."""

import codecs
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import IO, Any

import msgspec
import pyarrow as pa

from zephon_prep.errors import DataError, RejectRow, create_corruption_error
from zephon_prep.formats.base import HEAD_BYTES, SAMPLE_BYTES, RowCounts, Sample, SourceFormat, read_range
from zephon_prep.formats.jsonl.decoder import JsonlDecoder
from zephon_prep.formats.jsonl.documents import reject_table_document
from zephon_prep.formats.jsonl.lines import BLOCK_BYTES, Block, is_blank, read_blocks
from zephon_prep.formats.jsonl.rows import BadSyntaxError, parse_line
from zephon_prep.formats.jsonl.sample_fields import infer_fields
from zephon_prep.formats.jsonl.text import (
    TextLayout,
    decompress_head,
    detect_layout,
    get_layout,
    is_single_document,
    open_text,
)
from zephon_prep.formats.zephon_index import IndexedShard
from zephon_prep.schema.casts import BadValueError, Selection
from zephon_prep.schema.observations import Schema
from zephon_prep.storage import urls
from zephon_prep.storage.download import MIN_REQUEST_BYTES

_JSON_NAME = re.compile(r".*\.json(\.(?!jsonl$|ndjson$)\w+)?", re.I | re.S)


class JsonlFormat(SourceFormat):
    def recognize(self, head: bytes) -> bool:
        text_head = decompress_head(self.file, self.location, head)
        text = text_head.text
        if text.startswith("[") and (self.has_json_suffix or is_single_document(text)):
            return False
        self.layout = get_layout(text_head, self.location, self.name)
        return True

    @staticmethod
    def get_initial_ranges(size: int, start: int, end: int | None) -> list[tuple[int, int]]:
        return [(max(0, start - 1), (end or size) + 2 * MIN_REQUEST_BYTES)]

    @staticmethod
    def create_decoder(schema: Schema, selection: Selection, reject_row: RejectRow) -> BlockBuffer:
        return BlockBuffer(JsonlDecoder(schema, selection, reject_row), selection.exact_values)

    @cached_property
    def layout(self) -> TextLayout:
        return detect_layout(self.file, self.location, self.name, read_range(self.file, 0, HEAD_BYTES))

    @property
    def codec(self) -> str | None:
        return self.layout.codec

    @property
    def is_seekable(self) -> bool:
        """Whether a task can start reading in the middle."""
        return self.layout.is_seekable

    @property
    def has_json_suffix(self) -> bool:
        return _JSON_NAME.fullmatch(urls.get_path(self.location)) is not None

    def read_row_blocks(self, start: int, end: int | None, exact_values: bool) -> Iterator[Block]:
        """As `read_blocks`. With `exact_values`, raise DataError for a .json file that is a table on one line."""
        blocks = self.read_blocks(start, end)
        if start or not exact_values or not self.has_json_suffix:
            return blocks
        leading: list[Block] = []
        row_count = 0
        while row_count < 2 and (block := next(blocks, None)):
            leading.append(block)
            row_count += block.row_count
        if row_count == 1 and not (end and any(block.row_count for block in self.read_blocks(end, self.file.size))):
            reject_table_document(next(line for block in leading for _, line in block.iter_lines()), self.location)
        return chain(leading, blocks)

    def read_blocks(self, start: int = 0, end: int | None = None) -> Iterator[Block]:
        """Yield the lines of bytes [start, end). All lines of a file that is not seekable belong to its first range."""
        if self.is_seekable or start == 0:
            end = end if self.is_seekable else None
            self.file.prefetch([(start, end or self.file.size)])
            with open_text(self.file, self.layout, self.location) as stream:
                yield from self._split_stream(stream, start, end)

    def _split_stream(self, stream: IO[bytes], start: int = 0, end: int | None = None) -> Iterator[Block]:
        return read_blocks(stream, self.location, start, end)

    def read_rows(self, start: int, end: int | None) -> Iterator[Any]:
        for block in self.read_blocks(start, end):
            for _, line in block.iter_lines():
                with suppress(ValueError, RecursionError):
                    try:
                        yield msgspec.json.decode(line)
                    except msgspec.DecodeError:  # NaN, or a byte order mark
                        yield parse_line(line)

    def read_index_entry(self, basename: str) -> IndexedShard:
        """Count lines without parsing them, except for a last one that may be truncated."""
        self.file.prefetch([(0, self.file.size)])
        row_count = decoded_bytes = 0
        for block in self.read_blocks():
            _check_last_line(block)
            _check_utf8(block)
            row_count += block.row_count
            decoded_bytes += len(block.data)
        extra = {"raw_bytes": decoded_bytes} if self.layout.codec else {}
        return IndexedShard(basename, self.file.size, row_count, extra=extra)

    def read_sample(self, row_count: int) -> Sample:
        file, layout, lines = self.file, self.layout, []
        sample = Sample(self.info.name, file.size, codecs={layout.codec or "uncompressed"})
        file.prefetch([(0, SAMPLE_BYTES // (2 if layout.codec else 1) + (1 << 18))])
        with open_text(file, layout, self.location) as stream:
            for block in self._split_stream(stream):
                sample.row_count += block.row_count
                sample.decoded_bytes += len(block.data)
                for origin, line in islice(block.iter_lines(), row_count - len(sample.rows)):
                    lines.append((origin, line))
                    with suppress(BadValueError):
                        sample.rows.append(parse_line(line))
                if sample.decoded_bytes >= SAMPLE_BYTES and len(sample.rows) >= row_count and stream.read(1):
                    scale = file.size / (sample.decoded_bytes + 1 if self.is_seekable else file.tell())
                    sample.row_count *= scale
                    sample.decoded_bytes *= scale
                    sample.is_exact = False
                    break
        sample.fields, sample.problems = infer_fields(lines)
        return sample

    def check_complete(self) -> None:
        with open_text(self.file, self.layout, self.location) as stream:
            if stream.read(HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()[:1] not in b"{":
                raise DataError(f"{self.location} is neither Parquet nor JSONL: it does not start with a JSON object.")
        size = self.file.size
        # No line starts in the tail if the last one is longer than a block.
        tail = list(self.read_blocks(max(0, size - BLOCK_BYTES), size)) if self.is_seekable else []
        for block in tail or self.read_blocks():
            _check_last_line(block)


class BlockBuffer:
    """Collects the blocks of small shards, so that they share one call to the parser."""

    def __init__(self, decoder: JsonlDecoder, exact_values: bool) -> None:
        self._decoder, self._exact_values = decoder, exact_values
        self._blocks: list[Block] = []
        self._buffered_bytes = 0
        self.progress = 0.0

    def decode(self, shard: JsonlFormat, start: int, end: int | None, counts: RowCounts) -> Iterator[pa.RecordBatch]:
        for block in shard.read_row_blocks(start, end, self._exact_values):
            counts.counted_in = block.origin.counted_in
            counts.lines += block.line_count
            counts.rows += block.row_count
            self._blocks.append(block)
            self._buffered_bytes += len(block.data)
            if self._buffered_bytes >= BLOCK_BYTES:
                self.progress = min(1.0, (shard.file.tell() - start) / max(1, (end or shard.file.size) - start))
                yield from self.flush()

    def flush(self) -> Iterator[pa.RecordBatch]:
        blocks, self._blocks, self._buffered_bytes = self._blocks, [], 0
        return self._decoder.decode(blocks)


def _check_last_line(block: Block) -> None:
    if block.is_unterminated and not is_blank(line := bytes(block.data).rpartition(b"\n")[2]):
        try:
            parse_line(line)
        except BadSyntaxError as error:
            raise create_corruption_error(block.origin.shard, f"it ends in an incomplete line ({error})") from None
        except BadValueError:
            pass  # the line is complete, and its reader reports its values


def _check_utf8(block: Block) -> None:
    offsets = pa.py_buffer(struct.pack("=ii", 0, len(block.data)))
    try:  # Arrow validates several times as fast as `bytes.decode`
        pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(block.data)]).validate(full=True)
    except pa.ArrowInvalid:
        origin = next(origin for origin, line in block.iter_lines() if line.decode(errors="ignore").encode() != line)
        raise DataError(origin, ": the text is not UTF-8. Save the file as UTF-8.") from None
