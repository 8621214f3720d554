"""The interface of a source format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import pyarrow as pa

from zephon_prep.errors import RejectRow, RowLocation
from zephon_prep.formats.zephon_index import IndexedShard
from zephon_prep.storage import ShardFile

if TYPE_CHECKING:  # these import pyarrow.compute, which is slow
    from zephon_prep.schema.casts import Selection
    from zephon_prep.schema.observations import Schema

HEAD_BYTES = 4096
SAMPLE_BYTES = 4_000_000  # a smaller shard is counted exactly


class FormatInfo(NamedTuple):
    """What is known of a format without importing its implementation."""

    name: str
    title: str
    suffixes: tuple[str, ...]
    has_footer: bool  # gives the row count and schema; such a format also does its own compression
    implementation: str  # module:class
    signature: bytes | None = None  # a regular expression for the start of an uncompressed file
    is_divisible: bool = False  # whether tasks can read byte ranges of an uncompressed file
    has_text_values: bool = False  # its types are inferred from text, so an irregular column stays text and not JSON


class ShardName(NamedTuple):
    """What a file's name says about its content."""

    stem: str
    format: FormatInfo
    is_compressed: bool

    @property
    def is_plain(self) -> bool:
        """Whether the decoded size is about the stored size."""
        return not (self.is_compressed or self.format.has_footer)


class RowCounts(Protocol):
    """The counters of a shard, which a decoder advances before it yields the rows."""

    counted_in: str
    lines: int
    rows: int


@dataclass
class _Counters:
    counted_in: str = "row"
    lines: int = 0
    rows: int = 0


class BatchDecoder(Protocol):
    """Decodes consecutive shards of one format. It may buffer rows, so that small shards share a batch."""

    progress: float  # the fraction of the current byte range that has been read

    def decode(self, shard: Any, start: int, end: int | None, counts: RowCounts) -> Iterator[pa.RecordBatch]:
        """Decode the rows that belong to bytes [start, end). Ranges that tile a shard tile its rows."""

    def flush(self) -> Iterator[pa.RecordBatch]: ...


@dataclass
class Sample:
    """A shard's first rows, with its totals, which are extrapolated unless `is_exact`."""

    format: str
    stored_bytes: int
    row_count: float = 0
    decoded_bytes: float = 0
    is_exact: bool = True
    rows: list[Any] = field(default_factory=list)
    fields: list[pa.Field] = field(default_factory=list)
    codecs: set[str] = field(default_factory=set)
    group_rows: list[int] | None = None  # for a format that has row groups
    problems: list[str] = field(default_factory=list)


@dataclass
class SourceFormat(ABC):
    """An open shard of one format. Methods raise DataError for invalid content.

    A format needs only `create_decoder`. The other methods decode the file by default.
    """

    info: FormatInfo
    file: ShardFile
    location: str
    name: ShardName | None
    parameters: Any = None  # from the listing, for a format that is not recognized by content

    def recognize(self, head: bytes) -> bool:
        """Return whether the file, which starts with `head`, has the format that its name or signature suggests."""
        return True

    @staticmethod
    def get_initial_ranges(size: int, start: int, end: int | None) -> list[tuple[int, int]]:
        """Return the byte ranges to download, besides the head, before rows in [start, end) are decoded."""
        return [] if start else [(0, size)]

    @staticmethod
    @abstractmethod
    def create_decoder(schema: Schema, selection: Selection, reject_row: RejectRow) -> BatchDecoder:
        """Return a decoder that adds its type observations to `schema`, and yields batches that conform to it."""

    @property
    def codec(self) -> str | None:
        """The compression of the whole file."""
        return None

    def read_fields(self, columns: Sequence[str] | None) -> tuple[list[pa.Field], list[str]] | None:
        """Return the selected fields and the names of all fields, if the format declares them.

        A shard without rows selects no field.
        """
        return None

    def read_field_names(self) -> list[str] | None:
        """Return the names of the fields, if they are known without decoding rows."""
        return declared[1] if self.info.has_footer and (declared := self.read_fields(None)) else None

    def read_rows(self, start: int, end: int | None) -> Iterator[Any]:
        """Yield the valid rows of bytes [start, end) as Python objects, as they are stored."""
        from zephon_prep.schema.values import to_python_rows

        for batch, _ in self._decode_batches(start, end, lambda origin, reason: None):
            yield from to_python_rows(batch)

    def read_index_entry(self, basename: str) -> IndexedShard:
        """Count the rows, reading as little as the format allows."""
        bad_rows: list[RowLocation] = []
        batches = self._decode_batches(0, None, lambda origin, reason: bad_rows.append(origin))
        row_count = sum(batch.num_rows for batch, _ in batches)
        return IndexedShard(basename, self.file.size, row_count + len(bad_rows))

    def read_sample(self, row_count: int) -> Sample:
        """Return the first `row_count` rows, and the shard's totals."""
        from zephon_prep.schema.values import to_python_rows

        sample = Sample(self.info.name, self.file.size, codecs={self.codec or "uncompressed"})
        batches = self._decode_batches(0, None, lambda origin, reason: sample.problems.append(f"{origin}: {reason}"))
        for batch, progress in batches:
            is_full = sample.decoded_bytes >= SAMPLE_BYTES and len(sample.rows) >= row_count
            sample.row_count += batch.num_rows
            sample.decoded_bytes += batch.nbytes
            sample.fields = list(batch.schema)
            sample.rows += to_python_rows(batch.slice(0, row_count - len(sample.rows)))
            if is_full and 0 < progress < 1:
                sample.row_count /= progress
                sample.decoded_bytes /= progress
                sample.is_exact = False
                break
        return sample

    def check_complete(self) -> None:
        """Raise DataError if the file is not a complete shard, as far as can be told cheaply."""
        self.read_index_entry("")

    def _decode_batches(
        self, start: int, end: int | None, reject_row: RejectRow
    ) -> Iterator[tuple[pa.RecordBatch, float]]:
        """Yield each batch of bytes [start, end), with the fraction of that range that has been read."""
        from zephon_prep.schema.casts import Selection
        from zephon_prep.schema.observations import IrregularFieldError, Path, Schema

        json_fields: list[Path] = []
        yielded_count, rejected = 0, set[RowLocation]()

        def reject_once(origin: RowLocation, reason: str) -> None:
            if origin not in rejected:
                rejected.add(origin)
                reject_row(origin, reason)

        while True:  # each irregular field restarts the decoding, which then skips the rows that were yielded
            schema, row_count = Schema(), 0
            decoder = self.create_decoder(schema, Selection(exact_values=True, json_fields=json_fields), reject_once)
            try:
                for batch, progress in _run_decoder(decoder, self, start, end):
                    row_count += len(batch)
                    if row_count > yielded_count:
                        yield batch.slice(len(batch) - (row_count - yielded_count)), progress
                        yielded_count = row_count
            except IrregularFieldError:
                json_fields += schema.source.shapes.irregular
            else:
                return


def _run_decoder(
    decoder: BatchDecoder, shard: SourceFormat, start: int, end: int | None
) -> Iterator[tuple[pa.RecordBatch, float]]:
    for batch in decoder.decode(shard, start, end, _Counters()):
        yield batch, decoder.progress
    for batch in decoder.flush():
        yield batch, 1.0


def read_range(file: ShardFile, start: int, size: int) -> bytes:
    file.seek(start)
    return file.read(size) or b""
