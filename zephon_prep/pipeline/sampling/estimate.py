"""--dry-run: estimate the share of the rows that each filter removes."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from zephon_prep.catalog.records import PartRecord
from zephon_prep.errors import ShardError
from zephon_prep.pipeline.operators.base import Batch, OperatorChain, TaskContext
from zephon_prep.pipeline.operators.drop import DropListedRows
from zephon_prep.pipeline.operators.partitions import AddPartitionColumns
from zephon_prep.pipeline.operators.sql import EvaluateSql
from zephon_prep.pipeline.plan import Part
from zephon_prep.pipeline.removals import RemovalRecorder
from zephon_prep.pipeline.sampling.parts import SAMPLE_BYTES, list_parts, open_part, read_first_batches, select_parts
from zephon_prep.pipeline.state import SplitBuild

TIMEOUT_SECONDS = 10  # after which no further part is read


class RemovalEstimate(NamedTuple):
    row_count: int  # in the sample
    shares: dict[str, float]  # of all source rows, by reason


def estimate_removals(splits: Sequence[SplitBuild]) -> RemovalEstimate:
    """Apply --drop, --set and --where to the first rows of some parts, and weight each part by its row count."""
    if not (filters := splits[0].recipe.filters):
        return RemovalEstimate(0, {})
    parts = select_parts(list_parts(unit for split in splits for unit in split.units))
    deadline, row_count, total_rows = math.inf, 0, 0.0
    removed_rows: dict[str, float] = defaultdict(float)
    for part in (part for part in parts if time.monotonic() < deadline):
        with suppress(ShardError):  # the build reports it
            record, weight = _filter_sample(splits[0], part, SAMPLE_BYTES / len(parts))
            row_count, total_rows = row_count + record.rows, total_rows + weight * record.rows
            for reason, count in record.removed.items():
                removed_rows[reason] += weight * count
        deadline = min(deadline, time.monotonic() + TIMEOUT_SECONDS)  # the first part also hashes the drop lists
    reasons = filters.list_reasons() if row_count else []
    return RemovalEstimate(row_count, {reason: round(removed_rows[reason] / total_rows, 6) for reason in reasons})


def _filter_sample(split: SplitBuild, part: Part, min_bytes: float) -> tuple[PartRecord, float]:
    """Return the counts of a sample of `part`, and how many rows of the part each of its rows represents."""
    with open_part(split.context, part) as shard:
        sample = read_first_batches(shard, part, split.recipe, min_bytes)
    record = PartRecord(shard.location, "", rows=sum(map(len, sample.batches)))
    context = TaskContext(split.recipe, split.context.resources, split.directory, sample.schema)
    context.shards, context.removals = {shard.location: part.shard}, RemovalRecorder({shard.location: record})
    chain = OperatorChain([AddPartitionColumns, DropListedRows, EvaluateSql], context)
    list(chain.apply(Batch(rows, record.locate_row(1)) for rows in sample.batches if len(rows)))
    list(chain.flush())
    return record, 1 / (sample.fraction or 1)
