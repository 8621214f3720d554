"""Get a unit's rows a second time: from scratch files if they were costly to produce, or else from its shards."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import pyarrow as pa

from zephon_prep.catalog.directory import SCRATCH, DatasetDirectory
from zephon_prep.catalog.files import read_task_input, store_file
from zephon_prep.catalog.records import Receipt, StoredFile, compute_digest
from zephon_prep.errors import RowLocation, StalePlanError
from zephon_prep.pipeline.operators.base import Batch, TaskContext
from zephon_prep.pipeline.plan import Unit
from zephon_prep.pipeline.resources import WorkerResources
from zephon_prep.pipeline.stages.dedup.signatures import KeyDigest, get_keys
from zephon_prep.pipeline.task import TaskOutput, apply_operators, open_unit
from zephon_prep.storage import Storage, urls

MAX_FILE_BYTES = 32 << 20


def must_store_rows(context: TaskContext) -> bool:
    """Return whether reading the unit again would repeat an operator, or a download from a web server."""
    recipe = context.recipe
    has_operators = recipe.transform or recipe.reader or recipe.filters or recipe.decontamination or recipe.val_fraction
    schemes = {urls.get_scheme(shard.entry.url) for shard in context.shards.values()}
    return bool(has_operators or schemes - {"", "s3", "gs"})


class RowStore:
    """Writes each batch as an IPC stream of its own, since a unit's schema can grow."""

    def __init__(self, directory: DatasetDirectory) -> None:
        self._directory = directory
        self._options = pa.ipc.IpcWriteOptions(compression="lz4" if directory.is_remote else None, use_threads=False)
        self._streams: list[pa.Buffer] = []
        self._byte_count = 0
        self._files: list[StoredFile] = []

    def add_batch(self, batch: Batch) -> None:
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.rows.schema, options=self._options) as writer:
            writer.write_batch(batch.rows, {"origin": msgspec.msgpack.encode(batch.origin)})
        self._streams.append(stream.getvalue())
        self._byte_count += self._streams[-1].size
        if self._byte_count >= MAX_FILE_BYTES:
            self._flush()

    def finish(self) -> list[StoredFile]:
        self._flush()
        return self._files

    def _flush(self) -> None:
        if self._streams:
            self._files.append(store_file(self._directory, "rows", *self._streams, subdirectory=SCRATCH))
        self._streams, self._byte_count = [], 0


@dataclass(frozen=True)
class SignedUnit:
    """A unit, and the receipt of the task that wrote its signatures."""

    unit: Unit
    receipt: Receipt
    output: TaskOutput  # of that task

    def compute_digest(self) -> str:
        """Return a digest that changes with the rows. `parts` has the ctime, which shows an edit that no key does."""
        receipt = self.receipt
        # msgspec omits a default string by identity, so a pickled record would be encoded unlike a stored one.
        parts = [msgspec.to_builtins(part) | {"counted_in": part.counted_in} for part in receipt.parts]
        return compute_digest(receipt.input_key, parts, receipt.files, receipt.scratch, receipt.key_digest)

    def read_batches(self, source_storage: Storage) -> Iterator[Batch]:
        """Yield the rows that have the signatures. Raises StalePlanError, at the latest after the last batch."""
        if self.receipt.key_digest:
            yield from self._read_shards(source_storage)
        for file in self.receipt.scratch:
            source = pa.BufferReader(read_task_input(self.output.directory, file, SCRATCH))
            while source.tell() < file.size:
                stream = pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(use_threads=False))
                for rows, metadata in stream.iter_batches_with_custom_metadata():
                    yield Batch(rows, msgspec.msgpack.decode(metadata["origin"], type=RowLocation))

    def _read_shards(self, storage: Storage) -> Iterator[Batch]:
        dedup, digest = self.output.recipe.dedup, KeyDigest()
        assert dedup
        max_bad_rows = sum(len(part.rejects) for part in self.receipt.parts)
        for batch in apply_operators(*open_unit(self.unit, self.output, WorkerResources(), storage, max_bad_rows)):
            if len(batch.rows):
                digest.add_keys(get_keys(batch.rows, dedup))
                yield batch
        if str(digest) != self.receipt.key_digest:
            raise StalePlanError(f"{self.unit} has changed since its rows were hashed. Run again with --refresh.")
