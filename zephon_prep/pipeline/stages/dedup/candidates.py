"""Bring to each group of rows its candidates in earlier groups, through three exchanges.

1. Each group sends, for each of its buckets, the first and the last row to the owner of the bucket's key.
2. That task pairs each first row with the preceding last row, and sends the pair to the earlier row's group.
3. That group adds the earlier row's signature, and sends the pair to the later row's group.

So a signature travels only with a candidate, and no task receives more than one record for a bucket from a group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.catalog.records import Receipt, compute_digest
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.pipeline.stages.base import PendingOutput, Stage, create_task
from zephon_prep.pipeline.stages.dedup.matching import Indices, Matcher
from zephon_prep.pipeline.stages.dedup.signatures import SignatureSegment, read_signatures
from zephon_prep.pipeline.stages.exchange import create_bucket_readers
from zephon_prep.pipeline.stages.runner import run_stage
from zephon_prep.pipeline.stages.spill_format import ALL_KEYS, KeyedRows, get_bucket_keys, get_key_range
from zephon_prep.pipeline.stages.spills import SpillReader, concatenate_rows, store_spill
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput, TaskResult
from zephon_prep.schema.values import from_numpy, view_values

_BUCKET_SCHEMA = pa.schema({"first": pa.int64(), "last": pa.int64()})
_PAIR_SCHEMA = pa.schema({"earlier": pa.int64(), "later": pa.int64()})
_CANDIDATE_SCHEMA = _PAIR_SCHEMA.append(pa.field("signature", pa.large_binary()))


@dataclass(frozen=True)
class SignatureGroup:
    """Consecutive signature files of one split. A position counts the rows of all groups."""

    start: int
    segments: list[SignatureSegment]
    digest: str  # of these signatures and all earlier ones

    @property
    def row_count(self) -> int:
        return sum(segment.file.rows for segment in self.segments)


class Inbox(NamedTuple):
    """The records that an exchange has for one task."""

    reader: SpillReader | None
    key_range: range
    schema: pa.Schema

    def read_records(self) -> KeyedRows:
        if not (pieces := self.reader.read_range(self.key_range) if self.reader else []):
            columns = [pa.nulls(0, field.type) for field in self.schema]
            return KeyedRows(pa.RecordBatch.from_arrays(columns, schema=self.schema), np.zeros(0, np.uint64))
        return concatenate_rows(pieces, self.schema)


NO_CANDIDATES = Inbox(None, range(0), _CANDIDATE_SCHEMA)


def exchange_candidates(
    split: SplitBuild, groups: Sequence[SignatureGroup], matcher: Matcher, start: int
) -> list[Inbox]:
    """Return an inbox for each group. Rows before position `start` get no candidates. `split` holds the spills."""
    if len(groups) == 1:
        return [NO_CANDIDATES]
    starts = np.array([group.start for group in groups])
    run_exchange = partial(_run_exchange, split, compute_digest(groups[-1].digest, start))
    inboxes = run_exchange([partial(_list_buckets, group, matcher) for group in groups], _BUCKET_SCHEMA)
    inboxes = run_exchange([partial(_pair_rows, inbox, starts, start) for inbox in inboxes], _PAIR_SCHEMA)
    pairs = zip(groups, inboxes, strict=True)
    return run_exchange([partial(_add_signatures, *pair, starts) for pair in pairs], _CANDIDATE_SCHEMA)


def read_candidates(inbox: Inbox, width: int) -> tuple[Indices, Indices, npt.NDArray[np.uint8]]:
    """Return the positions of the earlier and the later rows, and the signatures of the earlier ones."""
    rows = inbox.read_records().rows
    signatures = np.frombuffer(rows["signature"].buffers()[2] or b"", np.uint8, len(rows) * width)
    return view_values(rows["earlier"]), view_values(rows["later"]), signatures.reshape(len(rows), width)


def _list_buckets(group: SignatureGroup, matcher: Matcher) -> KeyedRows:
    bands = []
    for keys, row_indices in matcher.iter_buckets(read_signatures(group.segments)):
        is_edge = np.ones(len(keys) + 1, np.bool_)
        np.not_equal(keys[1:], keys[:-1], out=is_edge[1:-1])
        positions = row_indices + group.start
        bands.append((keys[is_edge[:-1]], positions[is_edge[:-1]], positions[is_edge[1:]]))
    keys, firsts, lasts = map(np.concatenate, zip(*bands, strict=True))
    return KeyedRows(_create_records(_BUCKET_SCHEMA, firsts, lasts), keys)


def _pair_rows(inbox: Inbox, starts: Indices, start: int) -> KeyedRows:
    rows, keys = inbox.read_records()
    order = np.argsort(keys, kind="stable")  # merges sorted runs, which are in the order of their groups
    keys = keys[order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    earlier, later = view_values(rows["last"])[order[repeats]], view_values(rows["first"])[order[repeats + 1]]
    assert (earlier < later).all()
    earlier, later = earlier[later >= start], later[later >= start]
    return KeyedRows(_create_records(_PAIR_SCHEMA, earlier, later), _route_to_groups(earlier, starts))


def _add_signatures(group: SignatureGroup, inbox: Inbox, starts: Indices) -> KeyedRows:
    rows, row_count = inbox.read_records().rows, group.row_count
    pair_ids = np.unique(view_values(rows["later"]) * row_count + (view_values(rows["earlier"]) - group.start))
    later, row_indices = np.divmod(pair_ids, row_count)  # each pair once, although it may share many buckets
    values = read_signatures(group.segments).values[row_indices] if len(rows) else np.zeros((0, 1), np.uint8)
    offsets = np.arange(len(values) + 1, dtype=np.int64) * values.shape[1]
    signatures = pa.Array.from_buffers(pa.large_binary(), len(values), [None, *map(pa.py_buffer, (offsets, values))])
    records = _create_records(_PAIR_SCHEMA, row_indices + group.start, later).append_column("signature", signatures)
    return KeyedRows(records, _route_to_groups(later, starts))


def _create_records(schema: pa.Schema, *columns: npt.NDArray[Any]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(map(from_numpy, columns)), schema=schema)


def _route_to_groups(positions: Indices, starts: Indices) -> npt.NDArray[np.uint64]:
    return get_bucket_keys(np.searchsorted(starts, positions, "right") - 1, len(starts))


def _run_exchange(
    split: SplitBuild, digest: str, producers: Sequence[Callable[[], KeyedRows]], schema: pa.Schema
) -> list[Inbox]:
    """Run each of `producers` as a task, and divide their records by key into as many inboxes."""
    count, keys = len(producers), (compute_digest(digest, schema.names, index) for index in range(len(producers)))
    run_stage(_RecordStage(split, dict(zip(keys, producers, strict=True))), [split], needs_scratch=True)
    spills = [spill for receipt in split.get_receipts(_RecordStage.name) for spill in receipt.spills]
    del split.stage_keys[_RecordStage.name]  # a version omits the receipts of scratch files
    readers = create_bucket_readers(split, spills, count, schema)
    return [Inbox(readers.get(index), get_key_range(range(index, index + 1), count), schema) for index in range(count)]


class _RecordStage(Stage[Callable[[], KeyedRows]]):
    name, description = "candidates", "finding candidates"

    def __init__(self, split: SplitBuild, producers: dict[str, Callable[[], KeyedRows]]) -> None:
        super().__init__(split.context)
        self._producers = producers

    def plan(self, split: SplitBuild) -> dict[str, Callable[[], KeyedRows]]:
        return self._producers

    def create_tasks(self, pending: Sequence[PendingOutput[Callable[[], KeyedRows]]]) -> list[SourceTask[object]]:
        count = len(self._producers)
        return [
            create_task(partial(_spill_records, output, produce, count), "candidates for --dedup", 0, output.recipe)
            for _, output, produce in pending
        ]


def _spill_records(
    output: TaskOutput, produce: Callable[[], KeyedRows], reader_count: int, _: ProgressCallback
) -> TaskResult:
    spill = store_spill(output.directory, (output.key, 0), produce(), ALL_KEYS, reader_count)
    return output.store_receipt(Receipt(output.key, spills=[spill]))
