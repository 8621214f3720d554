"""Keep the first few duplicates for review, each with the row that it matched."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, batched, islice
from typing import NamedTuple

from zephon_prep.catalog.records import Receipt, compute_digest
from zephon_prep.catalog.samples import SAMPLES_PER_REASON, RemovalSample, SampledRow, store_samples
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.errors import StalePlanError
from zephon_prep.pipeline.removals import create_sampled_row
from zephon_prep.pipeline.stages.base import PendingOutput
from zephon_prep.pipeline.stages.dedup.held_out import order_splits
from zephon_prep.pipeline.stages.dedup.match import MatchStage
from zephon_prep.pipeline.stages.dedup.rereading import RereadingStage, list_signed_units
from zephon_prep.pipeline.stages.dedup.signatures import SIGNATURES
from zephon_prep.pipeline.stages.dedup.stored_rows import SignedUnit
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput, TaskResult, estimate_memory
from zephon_prep.storage import Storage


class RowId(NamedTuple):
    unit: SignedUnit
    ordinal: int


class DuplicateSampleStage(RereadingStage[list[RowId]]):
    """One task, whose input is each duplicate followed by its match."""

    name, description = "samples", "sampling duplicates"

    def plan(self, split: SplitBuild) -> dict[str, list[RowId]]:
        if split is not self.context.splits[0] or split.recorded_keys or self.context.options.dry_run:
            return {}
        splits = order_splits(self.context.splits)
        receipts = (receipt for split in splits for receipt in split.get_receipts(MatchStage.name))
        pairs = islice((pair for receipt in receipts for pair in receipt.duplicate_pairs), SAMPLES_PER_REASON)
        if not (positions := [position for pair in pairs for position in pair]):
            return {}
        units = [signed for split in splits for signed in list_signed_units(split)]
        row_counts = (sum(file.rows for file in signed.receipt.get_files(SIGNATURES)) for signed in units)
        starts = list(accumulate(row_counts, initial=0))
        indices = {position: bisect_right(starts, position) - 1 for position in positions}
        rows = [RowId(units[indices[position]], position - starts[indices[position]]) for position in positions]
        key = compute_digest(self.name, [(row.unit.compute_digest(), row.ordinal) for row in rows])
        is_deferred = any(row.unit.unit.unreadable_reason for row in rows)  # by --min-age; a later build takes it
        return {} if is_deferred and not split.finder.find_reusable([key], lambda receipt: True) else {key: rows}

    def list_units(self, task_input: list[RowId]) -> list[SignedUnit]:
        return [row.unit for row in task_input]

    def create_tasks(self, pending: Sequence[PendingOutput[list[RowId]]]) -> list[SourceTask[object]]:
        ((_, output, rows),) = pending
        size, memory = sum(row.unit.unit.size for row in rows), estimate_memory(output.recipe.chunk_size)
        return [SourceTask(partial(_DuplicateSampleTask, output, rows), "the sample of duplicates", size, memory)]


@dataclass(frozen=True)
class _DuplicateSampleTask:
    output: TaskOutput
    rows: Sequence[RowId]
    source_storage: Storage

    def __call__(self, report_progress: ProgressCallback) -> TaskResult:
        units = {row.unit.unit.key: row.unit for row in self.rows}
        sampled = {(key, ordinal): row for key, signed in units.items() for ordinal, row in self._read_rows(signed)}
        dedup, rows = self.output.recipe.dedup, [sampled[row.unit.unit.key, row.ordinal] for row in self.rows]
        assert dedup
        samples = [RemovalSample(dedup.reason, *pair) for pair in batched(rows, 2, strict=True)]
        return self.output.store_receipt(
            Receipt(self.output.key, files=[store_samples(self.output.directory, samples)])
        )

    def _read_rows(self, signed: SignedUnit) -> Iterator[tuple[int, SampledRow]]:
        ordinals = sorted({row.ordinal for row in self.rows if row.unit.unit.key == signed.unit.key})
        start, parts, fields = 0, signed.receipt.parts, signed.output.recipe.token_fields
        part_ends = list(accumulate(part.output_rows for part in parts))
        for batch in signed.read_batches(self.source_storage):
            rows = batch.rows.select([name for name in batch.rows.schema.names if not fields or name in fields])
            for ordinal in (ordinal for ordinal in ordinals if 0 <= ordinal - start < len(rows)):
                yield (
                    ordinal,
                    create_sampled_row(rows, ordinal - start, parts[bisect_right(part_ends, ordinal)].location),
                )
            if (start := start + len(rows)) > ordinals[-1]:
                return
        raise StalePlanError(f"{signed.unit} has fewer rows than were hashed.")
