"""The exchange: repartition keyed rows from spills into buckets, with a bounded fan-out.

If every bucket read every spill, requests would grow as the square of the tasks. So beyond about 120 units, merge
passes come first. Each divides every partition's buckets into smaller partitions, and rewrites their rows once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, pairwise
from typing import NamedTuple

import pyarrow as pa

from zephon_prep.catalog.directory import SCRATCH
from zephon_prep.catalog.records import Receipt, Spill, compute_digest
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.grouping import group_by_bytes
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.pipeline.stages.base import PendingOutput, Stage, create_task
from zephon_prep.pipeline.stages.runner import run_stage
from zephon_prep.pipeline.stages.spill_format import KeyedRows, get_key_range
from zephon_prep.pipeline.stages.spills import (
    MAX_PADDING_BYTES,
    SpillReader,
    concatenate_rows,
    count_padding,
    store_spill,
)
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput, TaskResult
from zephon_prep.schema.kinds import encode_schema

MAX_READS_PER_UNIT = 250  # range requests; the tasks' writes add a few more
MIN_READ_BUDGET = 30_000  # fewer requests cost less than another pass over the data
MIN_FAN_OUT = 16
ROW_OVERHEAD_BYTES = 32  # a key, its copy and two orderings; for short rows these are most of the memory


@dataclass(eq=False, frozen=True)
class Partition:
    """Spills that each cover the keys of `buckets`."""

    buckets: range
    spills: list[Spill]


class Merge(NamedTuple):
    """A task that writes the rows of `buckets` from `source` to a new spill."""

    source: Partition
    buckets: range


def estimate_bytes(spill: Spill) -> int:
    """Return the memory that sorting the rows of `spill` takes."""
    return spill.decoded_bytes + ROW_OVERHEAD_BYTES * spill.rows


def create_bucket_readers(
    split: SplitBuild, spills: list[Spill], bucket_count: int, schema: pa.Schema
) -> dict[int, SpillReader]:
    """Run any merge passes on `spills`, and return a reader for each bucket that may have rows."""
    partitions = partition_spills(split, spills, bucket_count, schema)
    get_reader = create_reader_factory(split, bucket_count)
    return {bucket: get_reader(partition) for partition in partitions for bucket in partition.buckets}


def partition_spills(split: SplitBuild, spills: list[Spill], bucket_count: int, schema: pa.Schema) -> list[Partition]:
    """Run any merge passes on `spills`, and return partitions from which each bucket can be read directly."""
    partitions = [Partition(range(bucket_count), spills)]
    for pass_count in range(count_merge_passes(len(spills), bucket_count, len(split.units)), 0, -1):
        merges = [merge for partition in partitions for merge in plan_merges(partition, pass_count)]
        run_stage(MergeStage(split, merges, bucket_count, schema), [split], needs_scratch=True)
        merged: dict[range, list[Spill]] = defaultdict(list)
        for merge, receipt in zip(merges, split.get_receipts(MergeStage.name), strict=True):
            merged[merge.buckets] += receipt.spills
        del split.stage_keys[MergeStage.name]  # a version does not depend on the passes, so it omits their receipts
        partitions = [Partition(*item) for item in merged.items()]
    return partitions


def count_merge_passes(spill_count: int, bucket_count: int, unit_count: int) -> int:
    """Return the fewest passes that keep the range requests within their budget."""
    budget = max(MAX_READS_PER_UNIT * unit_count, MIN_READ_BUDGET)

    def is_sufficient(pass_count: int) -> bool:
        fan_out = _compute_fan_out(bucket_count, pass_count)
        return fan_out <= MIN_FAN_OUT or 2 * fan_out * (spill_count + pass_count * bucket_count) <= budget

    return next(filter(is_sufficient, count()))


def plan_merges(partition: Partition, pass_count: int) -> Iterator[Merge]:
    """Plan the first of `pass_count` passes over `partition`. Each task reads about as many bytes as a bucket has."""
    buckets, fan_out = partition.buckets, _compute_fan_out(len(partition.buckets), pass_count)
    ranges = [
        buckets[start:stop] for start, stop in pairwise(len(buckets) * index // fan_out for index in range(fan_out + 1))
    ]
    max_bytes = sum(map(estimate_bytes, partition.spills)) / max(map(len, ranges))
    for group in group_by_bytes(partition.spills, estimate_bytes, max_bytes):
        source = Partition(buckets, group)
        yield from (Merge(source, output_buckets) for output_buckets in ranges)


def create_reader_factory(split: SplitBuild, bucket_count: int) -> Callable[[Partition], SpillReader]:
    """List the scratch files of `split`, and return a function that gives one shared reader for each partition."""
    create_reader = partial(SpillReader, split.directory, split.directory.list_files(*SCRATCH))
    return cache(lambda partition: create_reader(partition.spills, get_key_range(partition.buckets, bucket_count)))


class MergeStage(Stage[Merge]):
    name, description = "merge", "merging"

    def __init__(self, split: SplitBuild, merges: Sequence[Merge], bucket_count: int, schema: pa.Schema) -> None:
        super().__init__(split.context)
        self._split, self._merges, self._bucket_count, self._schema = split, merges, bucket_count, schema

    def plan(self, split: SplitBuild) -> dict[str, Merge]:
        settings = compute_digest(
            self.name, split.recipe.compute_digest(), self._bucket_count, encode_schema(self._schema)
        )
        hash_source = cache(lambda source: compute_digest(settings, [spill.filename for spill in source.spills]))
        return {
            compute_digest(hash_source(merge.source), merge.buckets.start, merge.buckets.stop): merge
            for merge in self._merges
        }

    def create_tasks(self, pending: Sequence[PendingOutput[Merge]]) -> list[SourceTask[object]]:
        tasks, get_reader = [], create_reader_factory(self._split, self._bucket_count)
        count_bytes = cache(lambda source: sum(spill.decoded_bytes for spill in source.spills))
        for _, output, (source, buckets) in pending:
            key_range = get_key_range(buckets, self._bucket_count)
            work = partial(_merge_spills, output, get_reader(source), key_range, len(buckets), self._schema)
            label = f"the merge of buckets {buckets.start + 1:,} to {buckets.stop:,} of the exchange"
            tasks.append(
                create_task(work, label, count_bytes(source) * len(buckets) // len(source.buckets), output.recipe)
            )
        return tasks


def _compute_fan_out(bucket_count: int, pass_count: int) -> int:
    return math.ceil(bucket_count ** (1 / (pass_count + 1)))  # type: ignore[no-any-return]


def _merge_spills(
    output: TaskOutput, reader: SpillReader, key_range: range, bucket_count: int, schema: pa.Schema, _: ProgressCallback
) -> TaskResult:
    pieces = reader.read_range(key_range)
    is_padded = count_padding(pieces, schema) <= MAX_PADDING_BYTES  # or each schema gets its own spill
    groups: dict[pa.Schema, list[KeyedRows]] = defaultdict(list)
    for piece in pieces:
        groups[schema if is_padded else piece.rows.schema].append(piece)
    pieces.clear()
    receipt = Receipt(output.key)
    for index, (group_schema, group) in enumerate(groups.items()):
        records = concatenate_rows(group, group_schema)
        receipt.spills.append(store_spill(output.directory, (output.key, index), records, key_range, bucket_count))
    return output.store_receipt(receipt)
