"""The tasks that write a stage's outputs. Both engines run them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.records import Receipt
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.errors import RowLocation
from zephon_prep.pipeline.chunk_writer import Sink
from zephon_prep.pipeline.filters.fields import find_present_fields
from zephon_prep.pipeline.operators.base import Batch, OperatorChain, TaskContext
from zephon_prep.pipeline.operators.registry import SOURCE_OPERATORS
from zephon_prep.pipeline.plan import Unit
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.removals import RemovalRecorder
from zephon_prep.pipeline.resources import WorkerResources
from zephon_prep.pipeline.unit_reader import UnitReader
from zephon_prep.storage import Storage

BASE_MEMORY_BYTES = 350_000_000
CHUNKS_IN_MEMORY = 4


class TaskOutput(NamedTuple):
    """One named output of a task."""

    split: str
    stage: str
    key: str
    recipe: Recipe
    directory: DatasetDirectory

    def write_batches(self, sink: Sink, batches: Iterable[Batch], receipt: Receipt | None = None) -> TaskResult:
        """Write `batches`, then the receipt."""
        receipt = receipt or Receipt(self.key)
        with closing(sink):
            for batch in batches:
                sink.add(batch)
            sink.finish(receipt)
        return self.store_receipt(receipt)

    def store_receipt(self, receipt: Receipt) -> TaskResult:
        receipt.stage = self.stage
        self.directory.store_receipt(receipt)
        return TaskResult({self.split: receipt}, receipt.rows + sum(spill.rows for spill in receipt.spills))


class TaskResult(NamedTuple):
    receipts: dict[str, Receipt]  # by split
    rows: int  # for the progress meter


def estimate_memory(chunk_bytes: int) -> int:
    return BASE_MEMORY_BYTES + CHUNKS_IN_MEMORY * chunk_bytes


@dataclass(frozen=True)
class ConversionTask:
    """Reads a unit once, applies the source operators, and writes each row to the output of its split."""

    unit: Unit
    outputs: Sequence[TaskOutput]
    resources: WorkerResources
    max_bad_rows: int
    create_sink: Callable[[TaskContext, object, str], Sink]  # from a context, the unit's salt and its key
    source_storage: Storage

    def __call__(self, report_progress: ProgressCallback) -> TaskResult:
        reader, context = open_unit(self.unit, self.outputs[0], self.resources, self.source_storage, self.max_bad_rows)
        salt, row_count, receipts = get_salt(self.unit), 0, {}
        excluded_counts: list[Counter[str]] = [Counter() for _ in self.outputs]  # by shard
        with ExitStack() as stack:
            sinks = []
            for output in self.outputs:
                output_context = replace(context, recipe=output.recipe, directory=output.directory)
                output_context.removals = RemovalRecorder()
                sinks.append(stack.enter_context(closing(self.create_sink(output_context, salt, output.key))))
            for batch in apply_operators(reader, context):
                for output, sink, excluded in zip(self.outputs, sinks, excluded_counts, strict=True):
                    if batch.is_val == output.recipe.is_val:
                        sink.add(batch)
                    else:
                        excluded[batch.origin.shard] += len(batch.rows)
                row_count += len(batch.rows)
                report_progress(row_count, reader.bytes_read)
            for output, sink, excluded in zip(self.outputs, sinks, excluded_counts, strict=True):
                receipt = receipts[output.split] = _create_receipt(output, context, excluded)
                context.removals.update_receipt(receipt, output.directory, _get_sampled_fields(context))
                sink.finish(receipt)
                output.directory.store_receipt(receipt)
        return TaskResult(receipts, row_count)


def get_salt(unit: Unit) -> object:
    first = unit.parts[0]
    return first.shard.name, first.shard.namesake, first.start


def open_unit(
    unit: Unit, output: TaskOutput, resources: WorkerResources, storage: Storage, max_bad_rows: int
) -> tuple[UnitReader, TaskContext]:
    reader = UnitReader(unit.parts, storage, output.recipe.create_selection(), max_bad_rows, resources.reader)
    context = TaskContext(output.recipe, resources, output.directory, reader.schema, records=reader.records)
    context.shards = {part.shard.entry.location: part.shard for part in unit.parts}
    context.removals = RemovalRecorder(reader.records)
    return reader, context


def apply_operators(reader: UnitReader, context: TaskContext) -> Iterator[Batch]:
    chain = OperatorChain(SOURCE_OPERATORS, context)
    if not any(operator.changes_schema for operator in chain.operators):
        context.output_schema = reader.schema
    if len(chain.operators) == 1 and not context.recipe.create_chunk_format().restricts_rows:
        # With only the operator that is always enabled, no error has to name a shard. So small ones share a batch.
        yield from (Batch(rows, RowLocation("", 0)) for rows in reader)
    else:
        yield from chain.apply(Batch(*pair) for pair in reader.read_by_shard())
        yield from chain.flush()


def _get_sampled_fields(context: TaskContext) -> Collection[str] | None:
    """Return the fields that the dataset stores, or None for all. A sample must not reveal any other."""
    recipe = context.recipe
    fields = recipe.token_fields or (context.output_schema.get_names() if recipe.transform else None)
    if fields is None or recipe.columns is None:
        return recipe.columns if fields is None else fields
    return set(fields) - (set(context.source_schema.get_names()) - set(recipe.columns))


def _create_receipt(output: TaskOutput, context: TaskContext, excluded_counts: Counter[str]) -> Receipt:
    part_indices = {location: index for index, location in enumerate(context.records)}
    observations, recipe = list(context.output_schema.iter_observations()), output.recipe
    has_own_schema = context.output_schema is not context.source_schema
    source_names = {*context.source_schema.get_names(), *recipe.partition_columns}
    selected = source_names & {*(recipe.columns or ()), *recipe.casts} if has_own_schema else set()
    if recipe.filters:
        selected |= find_present_fields(
            recipe.filters.source_fields, context.source_schema.to_arrow(), recipe.partition_columns
        )
    code = context.resources.transform or context.resources.reader
    return Receipt(
        output.key,
        [
            msgspec.structs.replace(part, in_other_split=excluded_counts[part.location])
            for part in context.records.values()
        ],
        type_observations=msgspec.Raw(msgspec.json.encode([(path, kind) for path, kind, _ in observations])),
        first_seen=[number for _, _, origin in observations for number in (part_indices[origin.shard], origin.number)],
        selected=sorted(selected),
        stage=output.stage,
        hub_commits=code.get_hub_commits() if code else {},
    )
