"""The task that writes the files of one unit."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.formats.checksums import list_checkable_algorithms
from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.index import Chunk
from zephon_prep.formats.litdata.source_format import ChunkParameters, LitdataFormat
from zephon_prep.formats.registry import SOURCE_FORMATS
from zephon_prep.operations.export.base import ExportFormat
from zephon_prep.operations.export.directory import ExportDirectory
from zephon_prep.operations.export.plan import ExportUnit
from zephon_prep.storage import Entry, Storage


class ExportResult(NamedTuple):
    rows: int


@dataclass(frozen=True)
class ExportTask:
    unit: ExportUnit
    entries: Mapping[str, Entry]  # by the chunk's name
    layout: Layout
    encoded_schema: str  # of the dataset
    format: ExportFormat
    output_directory: ExportDirectory
    export_id: str
    source_storage: Storage

    def __call__(self, report_progress: ProgressCallback) -> ExportResult:
        row_count = byte_count = 0

        def read_chunk(chunk: Chunk) -> Iterator[pa.RecordBatch]:
            nonlocal row_count, byte_count
            yield from self._read_batches(chunk, pool)
            row_count, byte_count = row_count + chunk.chunk_size, byte_count + chunk.stored_bytes
            report_progress(row_count, byte_count)

        with ThreadPoolExecutor(self.source_storage.connections) as pool, ExitStack() as stack:
            # The stack stores the last file first, so they are opened in reverse: an index never precedes its data.
            outputs = (self.output_directory.create_file(name, self.export_id) for name in reversed(self.unit.names))
            files = list(map(stack.enter_context, outputs))[::-1]
            self.format.write((chain.from_iterable(map(read_chunk, chunks)) for chunks in self.unit.segments), files)
        return ExportResult(row_count)

    def _read_batches(self, chunk: Chunk, pool: Executor) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `chunk`, once it has matched its checksum."""
        entry = self.entries[chunk.filename]
        hashes = {name: chunk.hashes[name] for name in list_checkable_algorithms(chunk.hashes)[:1]}
        parameters = ChunkParameters(chunk.chunk_size, chunk.inflated_bytes, hashes, self.layout, self.encoded_schema)
        with self.source_storage.open(entry, pool) as file:
            shard = LitdataFormat(SOURCE_FORMATS["litdata"], file, entry.location, None)
            yield from shard.read_batches(parameters, self.format.schema.names)
