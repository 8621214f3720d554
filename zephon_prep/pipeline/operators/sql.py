"""--set and --where: evaluate SQL on each batch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.errors import PrepError
from zephon_prep.pipeline.filters.operands import BatchOperands
from zephon_prep.pipeline.operators.base import Batch, Operator, TaskContext
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.schema.values import from_numpy

type Indices = npt.NDArray[np.intp]

MIN_QUERY_BYTES = 256 << 10  # a query costs a millisecond or more, so the batches of small shards share one


class EvaluateSql(Operator):
    def __init__(self, context: TaskContext) -> None:
        from zephon_prep.pipeline.filters.evaluation import SqlEvaluator  # needs the "sql" extra

        super().__init__(context)
        assert context.resources.filters
        self._assignments = context.resources.filters.assignments
        self._evaluator = SqlEvaluator(context.resources.filters.conditions)
        self.changes_schema = bool(self._assignments)
        self._pending: list[Batch] = []
        self._pending_bytes = 0

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.filters and recipe.filters.has_sql)

    def apply(self, batch: Batch) -> Iterator[Batch]:
        # Fields are computed for each shard alone, so that their types do not depend on how shards are grouped.
        location = batch.origin.shard
        operands = BatchOperands(batch.rows, [self.context.shards[location].name])
        for assignment in self._assignments:
            operands.set_field(assignment.name, self._evaluator.compute_field(assignment, operands, location))
        batch = batch._replace(rows=operands.rows)
        if self._pending and not batch.rows.schema.equals(self._pending[0].rows.schema, check_metadata=True):
            yield from self.flush()
        self._pending.append(batch)
        self._pending_bytes += batch.rows.nbytes + len(batch.rows)
        if self._pending_bytes >= MIN_QUERY_BYTES:
            yield from self.flush()

    def flush(self) -> list[Batch]:
        batches, self._pending, self._pending_bytes = self._pending, [], 0
        try:
            return self._filter_batches(batches) if batches else []
        except PrepError:
            if len(batches) == 1:
                raise
        return [result for batch in batches for result in self._filter_batches([batch])]  # to name the shard

    def _filter_batches(self, batches: Sequence[Batch]) -> list[Batch]:
        """Evaluate the conditions on `batches` together, and return the rows that are kept of each."""
        locations, row_counts = [batch.origin.shard for batch in batches], [len(batch.rows) for batch in batches]
        rows = batches[0].rows if len(batches) == 1 else pa.concat_batches([batch.rows for batch in batches])
        operands = BatchOperands(rows, [self.context.shards[location].name for location in locations], row_counts)
        removed = list(self._evaluator.apply_conditions(operands, locations[0]))
        ends, removals = np.cumsum(row_counts), self.context.removals
        for reason, indices in removed:
            for batch_index, own_indices in _group_by_batch(indices, ends):
                removals.count_rows(reason, len(own_indices), locations[batch_index])
                removals.sample_rows(reason, rows, own_indices, locations[batch_index])
        return [
            batches[batch_index]._replace(rows=rows if len(indices) == len(rows) else rows.take(from_numpy(indices)))
            for batch_index, indices in _group_by_batch(operands.kept_indices, ends)
        ]


def _group_by_batch(indices: Indices, batch_ends: Indices) -> Iterator[tuple[int, Indices]]:
    """Yield the index of each batch that has some of the sorted row `indices`, with those."""
    for batch_index, (start, stop) in enumerate(pairwise([0, *indices.searchsorted(batch_ends).tolist()])):
        if start < stop:
            yield batch_index, indices[start:stop]
