"""Read the rows of a unit as Arrow batches, and record the counts of each of its parts."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice

import pyarrow as pa

from zephon_prep.catalog.records import PartRecord, Reject
from zephon_prep.errors import DataError, RowLocation, ShardError, ShardErrorGroup, format_count
from zephon_prep.formats.base import BatchDecoder, SourceFormat
from zephon_prep.formats.registry import SOURCE_FORMATS, load_format, open_shard, parse_source_name
from zephon_prep.pipeline.plan import Part
from zephon_prep.pipeline.transforms.reader_format import READER_INFO, ReaderFormat
from zephon_prep.pipeline.transforms.transform import Transform
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.observations import Schema, SchemaError
from zephon_prep.sources.shards import Shard
from zephon_prep.storage import ShardFile, Storage, urls
from zephon_prep.storage.download import MIN_REQUEST_BYTES

MAX_SINGLE_REQUEST_BYTES = 256 << 10  # up to this size, one request for the file beats several for its columns
_FORMATS_READ_WHOLE = (READER_INFO.name, "litdata", "files")  # whatever the suffix of the file


class UnitReader:
    """Each batch conforms to `schema` as it is at that moment, which includes the fields of all earlier batches."""

    def __init__(
        self,
        parts: Sequence[Part],
        storage: Storage,
        selection: Selection,
        max_bad_rows: int,
        reader: Transform | None = None,
    ) -> None:
        self.schema = Schema()
        self.records = {
            entry.location: PartRecord(entry.location, entry.identity, part.start, ctime_ns=entry.ctime_ns)
            for part in parts
            for entry in [part.shard.entry]
        }
        self.bytes_read = 0
        self._parts, self._storage, self._selection, self._max_bad_rows = parts, storage, selection, max_bad_rows
        self._reader = reader
        self._rejects: list[tuple[RowLocation, str]] = []
        self._decoders: dict[str, BatchDecoder] = {}  # by format
        self._current_decoder: BatchDecoder | None = None

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        failures: list[ShardError] = []
        row_count = 0
        with ThreadPoolExecutor(self._storage.connections) as pool:
            for batches in self._open_parts(pool):
                try:
                    for batch in batches:
                        row_count += batch.num_rows
                        if not failures:  # after a failure, parts are read only to report all that fail
                            yield batch
                except ShardError as error:
                    failures.append(error)
                    if isinstance(error, SchemaError) or len(self._rejects) > self._max_bad_rows:
                        break
        if failures:
            raise ShardErrorGroup(*failures)
        for origin, reason in self._rejects:
            self.records[origin.shard].rejects += (Reject(origin.number, reason),)
        if (expected := sum(record.rows for record in self.records.values()) - len(self._rejects)) != row_count:
            location = next(iter(self.records))
            raise ShardError(f"{location}: {expected:,} rows were counted but {row_count:,} were decoded.")

    def read_by_shard(self) -> Iterator[tuple[pa.RecordBatch, RowLocation]]:
        """Yield batches that each come from one shard. The location's number counts only the rows that were kept."""
        records, row_count = iter(self.records.values()), 0
        record = next(records)
        reject_counts: Counter[str] = Counter()
        for batch in self:
            reject_counts.update(origin.shard for origin, _ in self._rejects[reject_counts.total() :])
            while batch.num_rows:
                if prefix := batch.slice(0, record.rows - reject_counts[record.location] - row_count):
                    yield prefix, record.locate_row(row_count + 1)
                    batch, row_count = batch.slice(len(prefix)), row_count + len(prefix)
                else:
                    record, row_count = next(records), 0

    def _open_parts(self, pool: Executor) -> Iterator[Iterator[pa.RecordBatch]]:
        """Yield the batches of each part. Remote parts are opened in advance, so that their downloads overlap."""
        opened: deque[ShardFile] = deque()
        remote_parts = (part for part in self._parts if urls.get_scheme(part.shard.entry.url))
        try:
            for part in self._parts:
                if urls.get_scheme(part.shard.entry.url):
                    upcoming = islice(remote_parts, self._storage.connections + 1 - len(opened))
                    opened += [self._start_download(later_part, pool) for later_part in upcoming]
                    yield self._read_part(part, opened.popleft(), pool)
                else:
                    yield self._read_part(part, None, pool)
            yield self._switch_decoder(None)
        finally:
            for file in opened:
                file.close()

    def _start_download(self, part: Part, pool: Executor) -> ShardFile:
        entry = part.shard.entry
        file, size, name = self._storage.open(entry, pool), entry.size or 0, parse_source_name(urls.get_path(entry.url))
        if size <= MAX_SINGLE_REQUEST_BYTES or part.shard.format in _FORMATS_READ_WHOLE:
            file.prefetch([(0, size)])
        else:
            source_format = load_format(name.format if name else next(iter(SOURCE_FORMATS.values())))
            file.prefetch([(0, MIN_REQUEST_BYTES), *source_format.get_initial_ranges(size, part.start, part.end)])
        return file

    def _read_part(self, part: Part, file: ShardFile | None, pool: Executor) -> Iterator[pa.RecordBatch]:
        record, initial_bytes = self.records[part.shard.entry.location], self.bytes_read
        with file or self._storage.open(part.shard.entry, pool) as file:
            try:
                shard = open_listed_shard(file, part.shard, record.location, self._reader)
                if not (decoder := self._decoders.get(shard.info.name)):
                    decoder = shard.create_decoder(self.schema, self._selection, self._reject_row)
                    self._decoders[shard.info.name] = decoder
                yield from self._switch_decoder(decoder)
                for batch in decoder.decode(shard, part.start, part.end, record):
                    self.bytes_read = initial_bytes + int(decoder.progress * part.size)
                    yield batch
            except DataError:
                file.confirm_unchanged()  # a file that is being written appears corrupt
                raise
            file.confirm_unchanged()
        self.bytes_read = initial_bytes + part.size

    def _switch_decoder(self, decoder: BatchDecoder | None) -> Iterator[pa.RecordBatch]:
        """Flush the previous decoder, so that rows keep their order."""
        previous, self._current_decoder = self._current_decoder, decoder
        if previous and previous is not decoder:
            yield from previous.flush()

    def _reject_row(self, origin: RowLocation, reason: str) -> None:
        self._rejects.append((origin, reason))
        if len(self._rejects) > self._max_bad_rows:
            raise create_bad_row_error(origin, reason, self._max_bad_rows)


def open_listed_shard(file: ShardFile, shard: Shard, location: str, reader: Transform | None) -> SourceFormat:
    """Open `shard` in the format that the listing gave it. The registry lacks that of --reader, which needs code."""
    if shard.format != READER_INFO.name:
        return open_shard(file, location, shard.format, shard.parameters)
    assert reader
    return ReaderFormat(READER_INFO, file, location, None, reader)


def create_bad_row_error(origin: RowLocation, reason: str, max_bad_rows: int) -> DataError:
    remedy = "Correct the row, or skip such rows with --max-bad-rows N."
    if max_bad_rows:
        remedy = f"That is more than the {format_count(max_bad_rows, 'bad row')} that --max-bad-rows allows."
    return DataError(origin, f": {reason}. {remedy}")
