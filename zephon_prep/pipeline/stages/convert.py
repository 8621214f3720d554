"""The first stage: read each unit, apply the source operators, and write chunks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from zephon_prep.catalog.accounting import TRANSFORM, list_distinct_parts
from zephon_prep.catalog.records import Receipt
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.errors import PrepError, format_list, quote_name, raise_failures
from zephon_prep.pipeline.aggregator import SourceFieldUnion, count_rows_by_source
from zephon_prep.pipeline.chunk_writer import ChunkWriter, Sink
from zephon_prep.pipeline.operators.base import TaskContext
from zephon_prep.pipeline.operators.conform import check_output_structs
from zephon_prep.pipeline.operators.decontaminate import check_shard_texts
from zephon_prep.pipeline.plan import Unit
from zephon_prep.pipeline.preflight import check_selected_fields, validate_shards
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.sampling.filter_fields import check_converted_fields, check_sampled_fields
from zephon_prep.pipeline.source_changes import check_removed, has_lost_most_rows, must_read_again
from zephon_prep.pipeline.stages.base import PendingOutput, Stage, StageInputChangedError
from zephon_prep.pipeline.stages.json_rules import TransformFailedError, add_json_fields
from zephon_prep.pipeline.stages.json_scan import ScanningConversionTask, ScanResult, scan_sample
from zephon_prep.pipeline.state import BuildContext, SplitBuild
from zephon_prep.pipeline.task import TaskResult, estimate_memory
from zephon_prep.pipeline.transforms.hub_models import check_hub_commits
from zephon_prep.pipeline.unit_reader import create_bad_row_error
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.observations import check_source_fields
from zephon_prep.storage import Entry

MAX_INTERRUPTED_PASSES = 2  # later ones read every unit, and so find all remaining JSON fields at once


class ConvertStage(Stage[Unit]):
    name, description = "convert", "converting"

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self._sources = SourceFieldUnion()  # of all splits
        self._task_count = self._finished_count = 0

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return recipe.shuffle is None and not recipe.dedup

    def plan(self, split: SplitBuild) -> dict[str, Unit]:
        return {unit.key: unit for unit in split.units}

    def is_reusable(self, split: SplitBuild, task_input: Unit, receipt: Receipt) -> bool:
        if task_input.unreadable_reason:
            return True
        entries = [part.shard.entry for part in task_input.parts]
        if any(must_read_again(entry, self.context.options) for entry in entries):
            return False
        stored_time = split.finder.get_stored_time(receipt)  # the bound for format 1, which records no ctime
        return all(
            entry.ctime_ns == part.ctime_ns if part.ctime_ns else entry.ctime_ns / 1e9 <= stored_time
            for entry, part in zip(entries, receipt.parts, strict=True)
            if entry.ctime_ns and not entry.sha256
        )

    def check_plan(self, splits: Sequence[SplitBuild], pending: Sequence[PendingOutput[Unit]]) -> None:
        if pending and (filters := self.context.resources.filters):
            published = (
                item.head.version
                for item in splits
                if item.head and item.head.version.recipe != item.recipe.compute_digest()
            )
            filters.check_empty_lists(published, self.context.options)
        if pending and self.context.runs_preflight:
            check_sampled_fields(splits, self.name)
        if not self.context.rules.exact_values:
            return
        for receipt in (receipt for split in splits for receipt in split.get_receipts(self.name)):
            self._sources.add_receipt(receipt)
        if pending and self.context.runs_preflight:
            options = self.context.options
            parts = [part for item in pending if not item.input.unreadable_reason for part in item.input.parts]
            sample = scan_sample(parts, splits[0].recipe, options.create_source_storage(), options.max_bad_rows)
            self._sources.shapes.add_all(sample.shapes)
        self._update_rules(splits)

    def check_inputs(self, pending: Sequence[PendingOutput[Unit]]) -> list[Entry]:
        units: dict[SplitBuild, list[Unit]] = defaultdict(list)
        for split, _, unit in pending:
            if unit.unreadable_reason:
                raise PrepError(unit.unreadable_reason)
            units[split].append(unit)
        listing_failures, checked = self.context.listing_failures, []
        for split, recipe in ((split, split.recipe) for split in units):
            entries = [
                part.shard.entry
                for unit in units[split]
                for part in unit.parts
                if part.start == 0 and not part.shard.format
            ]
            if entries in checked or not self.context.runs_preflight:  # both splits of --val-fraction have the same
                continue
            checked.append(entries)
            is_whole = len(units[split]) == len(split.units) and recipe.columns_read == recipe.columns
            is_whole &= not recipe.partition_columns and all(
                not part.shard.format for unit in split.units for part in unit.parts
            )
            selection, storage = (
                recipe.create_selection(),
                self.context.options.create_source_storage(),
            )
            if failures := validate_shards(entries, storage, selection, is_whole and not listing_failures):
                raise_failures([*listing_failures, *failures])
        return [part.shard.entry for item in pending for part in item.input.parts]

    def create_tasks(self, pending: Sequence[PendingOutput[Unit]]) -> list[SourceTask[object]]:
        groups: dict[object, list[PendingOutput[Unit]]] = defaultdict(list)  # the outputs that read the same parts
        for item in pending:
            groups[tuple((shard.entry.url, start, end) for shard, start, end in item.input.parts)].append(item)
        tasks, resources, max_bad_rows = [], self.context.resources, self.context.options.max_bad_rows
        for group in groups.values():
            (split, _, unit), outputs = group[0], [item.output for item in group]
            create_sink = partial(_create_sink, self.get_sink_factory(split))
            create_work = partial(ScanningConversionTask, unit, outputs, resources, max_bad_rows, create_sink)
            memory = estimate_memory(split.recipe.chunk_size)
            tasks.append(SourceTask[object](create_work, unit, unit.size, memory, self.context.options.task_resources))
        self._task_count = len(tasks)
        for split in dict.fromkeys(group[0].split for group in groups.values()):
            for broadcast in resources.list_broadcasts():
                broadcast.store(split.directory)
        return tasks

    def get_sink_factory(self, split: SplitBuild) -> Callable[[TaskContext, object, str], Sink]:
        return _create_chunk_writer

    def record_result(self, splits: Sequence[SplitBuild], result: object) -> bool:
        if isinstance(result, ScanResult):
            self._sources.shapes.add_all(result.shapes)
            if result.transform_error:
                raise TransformFailedError(result.transform_error)
        elif isinstance(result, TaskResult):
            for receipt in result.receipts.values():
                self._sources.add_receipt(receipt)
        self._finished_count += 1
        # Past its middle, finishing this pass costs less than starting again and finding another field as late.
        if self.context.discarded_pass_count < MAX_INTERRUPTED_PASSES and 2 * self._finished_count <= self._task_count:
            self.finish_tasks(splits)
        return not self._sources.shapes.irregular

    def finish_tasks(self, splits: Sequence[SplitBuild]) -> None:
        self.context.discarded_pass_count += bool(self._sources.shapes.irregular)
        self._update_rules(splits)

    def _update_rules(self, splits: Sequence[SplitBuild]) -> None:
        if irregular := self._sources.shapes.irregular:
            add_json_fields(self.context, splits, irregular)
            raise StageInputChangedError

    def validate(self, splits: Sequence[SplitBuild]) -> None:
        check_hub_commits(receipt for split in splits for receipt in split.get_receipts(self.name))
        max_bad_rows = self.context.options.max_bad_rows
        for split, aggregator in ((split, split.aggregator) for split in splits):
            if self.context.rules.exact_values:
                fields = SourceFieldUnion(split.get_receipts(self.name))
                if self.context.options.is_chat:  # the nulls that pad its structs are removed before rendering
                    fields.check_letter_case()
                else:
                    check_source_fields(fields)
            if aggregator.has_conflict:
                aggregator.compute_schema(split.get_receipts(self.name))
            if aggregator.reject_count > max_bad_rows:
                origin, reason = list(aggregator.list_rejects(split.get_receipts(self.name)))[max_bad_rows]
                raise PrepError(str(create_bad_row_error(origin, reason, max_bad_rows)))
        parts = list_distinct_parts(receipt for split in splits for receipt in split.get_receipts(self.name))
        if (reject_count := sum(len(part.rejects) for part in parts)) > max_bad_rows:
            raise PrepError(
                f"the splits have {reject_count:,} bad rows in all, but --max-bad-rows allows {max_bad_rows:,}."
            )
        check_converted_fields(splits, [receipt for split in splits for receipt in split.get_receipts(self.name)])
        for split in splits:
            self._check_rows(split, split.get_receipts(self.name), split.recipe)

    def _check_rows(self, split: SplitBuild, receipts: Sequence[Receipt], recipe: Recipe) -> None:
        """Raise PrepError if `split` has no rows, lacks a selected field or key, or has lost most of a source."""
        assert len(receipts) == len(split.units)
        counts = count_rows_by_source(receipts)
        previous_counts = count_rows_by_source(split.head.version.receipts if split.head else ())
        emptied = [
            location
            for location, count in previous_counts.items()
            if location in counts and has_lost_most_rows(count, counts[location])
        ]
        check_removed(emptied, self.context.options, "now empty, or missing more than half of the earlier rows")
        of_split = f" of the split {quote_name(split.name)}" if split.name else ""
        if not counts.total():
            rejects = split.aggregator.list_rejects(receipts)
            details = (f" that can be kept; the first bad one is {origin}: {reason}" for origin, reason in rejects)
            raise PrepError(f"the sources{of_split} hold no rows{next(details, '')}.")
        selected = {name for receipt in receipts for name in receipt.selected}
        schema = split.aggregator.compute_schema(receipts)
        if not (self.context.options.is_chat or "struct" in recipe.casts.values()):  # both accept the added nulls
            check_output_structs(schema, recipe)
        written = schema.get_names()
        present = selected if recipe.transform else selected | written
        present |= recipe.filters.computed_fields if recipe.filters else set()
        check_selected_fields(Selection(recipe.columns, recipe.casts), present, written)
        parts = list_distinct_parts(receipts)
        check_shard_texts(parts, recipe.text_field, written)
        removed = Counter({TRANSFORM: sum(part.filtered for part in parts)})
        for part in parts:
            removed.update(part.removed)
        if not (row_count := counts.total() + sum(part.added - part.merged for part in parts) - removed.total()):
            if (+removed).keys() == {TRANSFORM}:
                raise PrepError(f"the transform dropped all {counts.total():,} rows{of_split}.")
            reasons = [f"{quote_name(reason)}: {count:,}" for reason, count in (+removed).items()]
            raise PrepError(f"all {counts.total():,} rows{of_split} were removed:{format_list(reasons)}")
        if row_count == sum(part.in_other_split for part in parts):
            raise PrepError(f"--val-fraction leaves none of the {row_count:,} rows for {split.name}. Choose another.")


def _create_sink(
    create_sink: Callable[[TaskContext, object, str], Sink], context: TaskContext, salt: object, key: str
) -> Sink:
    if context.recipe.exact_values:  # so that the receipt also describes the rows before the operators
        context.output_schema.upstream = context.source_schema
    return create_sink(context, salt, key)


def _create_chunk_writer(context: TaskContext, salt: object, key: str) -> Sink:
    return ChunkWriter(context, salt)
