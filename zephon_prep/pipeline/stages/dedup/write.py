"""Write each unit without its duplicates. A task's key has its own drop lists, and no other unit's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from zephon_prep.catalog.records import Receipt, compute_digest
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.errors import PrepError, StalePlanError
from zephon_prep.pipeline.chunk_writer import ChunkWriter
from zephon_prep.pipeline.operators.base import Batch, TaskContext
from zephon_prep.pipeline.resources import WorkerResources
from zephon_prep.pipeline.stages.base import PendingOutput
from zephon_prep.pipeline.stages.dedup.match import DropListSlice, iter_drop_lists
from zephon_prep.pipeline.stages.dedup.rereading import RereadingStage, list_signed_units
from zephon_prep.pipeline.stages.dedup.signatures import SIGNATURES
from zephon_prep.pipeline.stages.dedup.stored_rows import SignedUnit
from zephon_prep.pipeline.stages.spill_writer import SpillWriter
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput, TaskResult, estimate_memory, get_salt
from zephon_prep.schema.values import from_numpy
from zephon_prep.storage import Storage


class MatchedUnit(NamedTuple):
    signed: SignedUnit
    drop_lists: list[DropListSlice]


class DeduplicateStage(RereadingStage[MatchedUnit]):
    name, description = "deduplicate", "writing"

    def plan(self, split: SplitBuild) -> dict[str, MatchedUnit]:
        if self.context.options.dry_run:  # the drop lists are unknown
            return {}
        inputs, all_drop_lists = {}, iter_drop_lists(split)
        for signed in list_signed_units(split):
            drop_lists = list(islice(all_drop_lists, len(signed.receipt.get_files(SIGNATURES))))
            key = compute_digest(self.name, signed.compute_digest(), [drop_list.digest for drop_list in drop_lists])
            inputs[key] = MatchedUnit(signed, drop_lists)
        return inputs

    def list_units(self, task_input: MatchedUnit) -> list[SignedUnit]:
        return [task_input.signed]

    def create_tasks(self, pending: Sequence[PendingOutput[MatchedUnit]]) -> list[SourceTask[object]]:
        tasks, resources = [], WorkerResources(tokenizer=self.context.resources.tokenizer)
        for split, output, (signed, drop_lists) in pending:
            create_work = partial(_WriteTask, output, signed, drop_lists, resources, len(split.units))
            memory = estimate_memory(output.recipe.chunk_size)
            tasks.append(SourceTask[object](create_work, signed.unit, signed.unit.size, memory))
        return tasks

    def validate(self, splits: Sequence[SplitBuild]) -> None:
        for split in splits:
            row_count = sum(part.output_rows for receipt in split.get_receipts() for part in receipt.parts)
            dedup = split.recipe.dedup
            assert dedup
            if row_count == sum(receipt.removed.get(dedup.reason, 0) for receipt in split.get_receipts(self.name)):
                raise PrepError(f"all {row_count:,} rows for {split.directory} are duplicates of held-out rows.")


@dataclass(frozen=True)
class _WriteTask:
    output: TaskOutput
    signed: SignedUnit
    drop_lists: Sequence[DropListSlice]
    resources: WorkerResources
    unit_count: int
    source_storage: Storage

    def __call__(self, report_progress: ProgressCallback) -> TaskResult:
        output, recipe, salt = self.output, self.output.recipe, get_salt(self.signed.unit)
        context = TaskContext(recipe, self.resources, output.directory)
        is_shuffled = recipe.shuffle is not None
        sink = SpillWriter(context, salt, output.key, self.unit_count) if is_shuffled else ChunkWriter(context, salt)
        receipt = Receipt(output.key, input_key=self.signed.unit.key)
        return output.write_batches(sink, self._read_kept_rows(receipt), receipt)

    def _read_kept_rows(self, receipt: Receipt) -> Iterator[Batch]:
        dedup, masks = self.output.recipe.dedup, (item.read_mask(self.output.directory) for item in self.drop_lists)
        assert dedup
        is_dropped = np.zeros(0, np.bool_)  # for the rows that are yet to be read
        for batch in self.signed.read_batches(self.source_storage):
            while len(is_dropped) < len(batch.rows):
                if (mask := next(masks, None)) is None:
                    raise StalePlanError(
                        f"{self.signed.unit} has more rows than were hashed. Run again with --refresh."
                    )
                is_dropped = np.concatenate([is_dropped, mask])
            kept, is_dropped = np.flatnonzero(~is_dropped[: len(batch.rows)]), is_dropped[len(batch.rows) :]
            if dropped_count := len(batch.rows) - len(kept):
                receipt.removed[dedup.reason] = receipt.removed.get(dedup.reason, 0) + dropped_count
            if len(kept):
                yield batch._replace(rows=batch.rows.take(from_numpy(kept))) if dropped_count else batch
