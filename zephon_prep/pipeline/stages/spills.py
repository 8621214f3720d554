"""Write, read and delete the exchange's scratch files."""

import re
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import msgspec
import numpy as np
import pyarrow as pa

from zephon_prep.catalog.directory import SCRATCH, DatasetDirectory
from zephon_prep.catalog.lease import LEASES, Lease
from zephon_prep.catalog.records import Receipt, Spill, compute_digest
from zephon_prep.errors import NotFoundError, PrepError, SourceChangedError, StalePlanError
from zephon_prep.pipeline.stages.spill_format import CorruptSpillError, KeyedRows, encode_spill, read_spill
from zephon_prep.schema.arrays import conform_batch, count_padding_bytes
from zephon_prep.schema.kinds import decode_schema, encode_schema
from zephon_prep.storage import Entry, local, urls

MIN_SLOT_BYTES = 4096  # below this, Arrow's headers would outweigh the rows
MAX_PADDING_BYTES = 128_000_000  # of nulls for absent fields, in memory at once
MAX_SLOTS = 1024
SLOTS_PER_READER = 8  # each reader of a spill reads about one slot more than it needs
_SCRATCH_NAME = re.compile(r"[0-9a-f]{32}\.[a-z]+")


def store_spill(
    directory: DatasetDirectory, name_parts: tuple[str, int], records: KeyedRows, key_range: range, reader_count: int
) -> Spill:
    """Store `records` under a digest of their content and of `name_parts`: the task's key and the spill's index."""
    rows = records.rows
    slot_count = max(1, min(SLOTS_PER_READER * reader_count, MAX_SLOTS, len(rows), rows.nbytes // MIN_SLOT_BYTES))
    parts, checksum = encode_spill(records, key_range, slot_count)
    name = f"{compute_digest(*name_parts, slot_count, checksum)}.spill"
    directory.storage.put(directory.get_path(*SCRATCH, name), *parts)
    return Spill(name, sum(map(len, parts)), len(rows), rows.nbytes, slot_count, encode_schema(rows.schema))


class _SpillReference(msgspec.Struct, array_like=True, gc=False):
    entry: Entry
    slot_count: int
    schema_index: int


class SpillReader:
    """Reads spills that all cover `file_range`. Their list is encoded once, since many tasks receive it."""

    def __init__(
        self, directory: DatasetDirectory, files: Mapping[str, Entry], spills: Sequence[Spill], file_range: range
    ) -> None:
        if any(spill.filename not in files for spill in spills):
            raise StalePlanError(f"the scratch files in {directory} were removed.")
        schemas = {text: index for index, text in enumerate(dict.fromkeys(spill.schema for spill in spills))}
        references = [_SpillReference(files[spill.filename], spill.slots, schemas[spill.schema]) for spill in spills]
        self._directory, self._file_range = directory, file_range
        self._encoded = msgspec.msgpack.encode((list(schemas), references))

    def read_range(self, key_range: range) -> list[KeyedRows]:
        """Return the rows in `key_range`, in the order of the spills."""
        schemas, spills = msgspec.msgpack.decode(self._encoded, type=tuple[list[str], list[_SpillReference]])
        storage, parse_schema = self._directory.storage, cache(decode_schema)
        with ThreadPoolExecutor(storage.connections) as pool:
            results = storage.map(
                lambda spill: self._read_spill(spill, parse_schema(schemas[spill.schema_index]), key_range, pool),
                spills,
                remote=self._directory.is_remote,
            )
        return [records for result in results for records in result]

    def _read_spill(
        self, spill: _SpillReference, schema: pa.Schema, key_range: range, pool: Executor
    ) -> list[KeyedRows]:
        try:
            with self._directory.storage.open(spill.entry, pool) as file:

                def read_bytes(start: int, end: int) -> bytes:
                    if not 0 <= start <= end <= file.size:
                        raise CorruptSpillError
                    file.prefetch([(start, end)])
                    file.seek(start)
                    return file.read(end - start) or b""

                return list(read_spill(read_bytes, schema, self._file_range, spill.slot_count, key_range))
        except CorruptSpillError:
            with suppress(PrepError):
                self._directory.storage.delete(spill.entry.url)
            raise StalePlanError(f"the scratch file {spill.entry.location} is corrupt.") from None
        except NotFoundError, SourceChangedError:
            raise StalePlanError(f"the scratch file {spill.entry.location} is gone or replaced.") from None


def count_padding(pieces: Sequence[KeyedRows], schema: pa.Schema) -> int:
    """Return the bytes that `concatenate_rows` would add as nulls."""
    count_row_padding = cache(lambda own_schema: count_padding_bytes(own_schema, schema))
    return sum(len(rows) * count_row_padding(rows.schema) for rows, _ in pieces)


def concatenate_rows(pieces: list[KeyedRows], schema: pa.Schema) -> KeyedRows:
    """Conform `pieces` to `schema` and join them. Empties the list, to release their memory."""
    rows = pa.concat_batches([conform_batch(piece.rows, schema) for piece in pieces])
    keys = np.concatenate([piece.keys for piece in pieces])
    pieces.clear()
    return KeyedRows(rows, keys)


def delete_scratch(
    directory: DatasetDirectory, own_receipts: Collection[Receipt] = (), start_time: float = 0.0
) -> None:
    """Delete all spills after a writer has ended, unless another writer is active, which then does so itself.

    A killed writer appears active for a while. So if no lease was renewed since `start_time`, the spills of
    `own_receipts` are deleted anyway: a run that does need them plans again, and finds the work done.
    """
    storage, scratch = directory.storage, directory.get_path(*SCRATCH)
    with suppress(PrepError):
        if not (names := [name for name in directory.list_files(*SCRATCH) if _SCRATCH_NAME.fullmatch(name)]):
            return
        with Lease(directory, "gc") as lease:
            try:
                lease.acquire()
            except PrepError:
                writers = [entry for name, entry in directory.list_files(*LEASES).items() if name.startswith("writer-")]
                if any((writer.modified or start_time) >= start_time for writer in writers):
                    return
                names = [name for receipt in own_receipts for name in receipt.get_scratch_sizes()]
            storage.map(storage.delete, [urls.join(scratch, name) for name in names], directory.is_remote)
        if not directory.is_remote:
            local.delete_partial_files(scratch)
