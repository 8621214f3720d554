"""--transform: pass each batch through the chain of the user's transforms."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa

from zephon_prep.catalog.accounting import TRANSFORM
from zephon_prep.errors import PrepError
from zephon_prep.pipeline.operators.base import Batch, Operator, TaskContext
from zephon_prep.pipeline.operators.conform import ConformSchema
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.transforms.context import TransformContext, takes_context
from zephon_prep.pipeline.transforms.missing_rows import find_removed_rows, has_merged_rows
from zephon_prep.pipeline.transforms.transform import Transform
from zephon_prep.schema.arrays import conform_batch
from zephon_prep.schema.observations import Schema

MAX_SAMPLING_ATTEMPTS = 5  # for each step and task; an attempt may hash every column of a batch


class ApplyTransform(Operator):
    changes_schema = True

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        assert context.resources.transform
        self._stages = [
            (_Rebatcher(context), _TransformStep(context, step)) for step in context.resources.transform.steps
        ]

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.transform)

    def apply(self, batch: Batch) -> Iterable[Batch]:
        return self._run_chain([batch], is_last=False)

    def flush(self) -> Iterable[Batch]:
        return self._run_chain([], is_last=True)

    def _run_chain(self, batches: Iterable[Batch], is_last: bool) -> Iterable[Batch]:
        for rebatcher, step in self._stages:
            batches = step.apply(rebatcher.regroup_rows(batches, is_last))
        return batches


class _TransformStep:
    """Calls one transform, and accounts for the rows that it is given and returns."""

    def __init__(self, context: TaskContext, transform: Transform) -> None:
        self._context, self._transform, self._function = context, transform, transform.load()
        self._takes_context = takes_context(self._function)
        self._reasons: set[str] = set()
        self._reserved_reasons = context.recipe.list_reasons()
        self._sampling_attempts = 0

    def apply(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        context, as_pandas = self._context, self._context.recipe.transform_format == "pandas"
        for batch in batches:
            shard = batch.origin.shard
            report = TransformContext(context.shards[shard], context.removals, self._reasons, self._reserved_reasons)
            function = partial(self._function, context=report) if self._takes_context else self._function  # type: ignore[call-arg]
            results = self._transform.apply(function, batch.rows, as_pandas, shard)
            self._count_rows(batch.rows, results, report)
            yield from (batch._replace(rows=rows) for rows in results)

    def _count_rows(self, rows: pa.RecordBatch, results: list[pa.RecordBatch], report: TransformContext) -> None:
        shard, removals = report.shard_location, self._context.removals
        record, reported_count = self._context.records[shard], report.removed_row_count + report.merged_row_count
        missing_count = len(rows) - reported_count - sum(map(len, results))
        if missing_count < 0 and reported_count:
            raise PrepError(
                f"the transform {self._transform.label} was given {len(rows):,} rows of {shard} and counted "
                f"{reported_count:,} as removed or merged, but returned {sum(map(len, results)):,}. Return the result "
                "of context.filter_rows, and add rows in another transform of the chain."
            )
        record.merged += report.merged_row_count
        if missing_count <= 0:
            record.added -= missing_count
        elif has_merged_rows(rows, results):
            record.merged += missing_count
        else:
            record.filtered += missing_count
            if (
                not reported_count
                and removals.needs_samples(TRANSFORM)
                and self._sampling_attempts < MAX_SAMPLING_ATTEMPTS
            ):
                self._sampling_attempts += 1
                removals.sample_rows(TRANSFORM, rows, find_removed_rows(rows, results), shard)


class _Rebatcher:
    """Makes batches of --batch-rows, each from one shard and one side of --val-fraction."""

    def __init__(self, context: TaskContext) -> None:
        self._context, self._batch_rows = context, context.recipe.batch_rows
        self._shard = ""
        self._buffers: dict[bool, list[Batch]] = {False: [], True: []}  # by `is_val`

    def regroup_rows(self, batches: Iterable[Batch], is_last: bool) -> Iterator[Batch]:
        """Yield the batches that are complete after `batches`. With `is_last`, no rows stay buffered."""
        for batch in (batch for batch in batches if len(batch.rows)):
            if self._batch_rows:
                yield from self._add_batch(batch, self._batch_rows)
            else:
                yield batch
        if is_last:
            yield from self._flush()

    def _add_batch(self, batch: Batch, batch_rows: int) -> Iterator[Batch]:
        if batch.origin.shard != self._shard:
            yield from self._flush()
            self._shard = batch.origin.shard
        buffer, offset = self._buffers[batch.is_val], 0
        while offset < len(batch.rows):
            free_count = batch_rows - sum(len(piece.rows) for piece in buffer)
            buffer.append(batch._replace(rows=batch.rows.slice(offset, free_count)))
            offset += free_count
            if offset <= len(batch.rows):
                yield self._drain_buffer(buffer)

    def _flush(self) -> Iterator[Batch]:
        return (self._drain_buffer(buffer) for buffer in self._buffers.values() if buffer)

    def _drain_buffer(self, buffer: list[Batch]) -> Batch:
        first, pieces = buffer[0], [piece.rows for piece in buffer]
        if any(rows.schema != first.rows.schema for rows in pieces):  # a field or a wider type appeared in between
            conformer = ConformSchema(replace(self._context, output_schema=Schema()))
            pieces = [result.rows for piece in buffer for result in conformer.apply(piece)]
            pieces = [conform_batch(rows, conformer.context.output_schema.to_arrow()) for rows in pieces]
        buffer.clear()
        try:
            return first._replace(rows=pa.concat_batches(pieces) if len(pieces) > 1 else pieces[0])
        except pa.ArrowInvalid, pa.ArrowCapacityError:
            raise PrepError(
                f"a batch of {first.origin.shard} has over 2 GiB in one column. Lower --batch-rows (currently "
                f"{self._batch_rows:,})."
            ) from None
