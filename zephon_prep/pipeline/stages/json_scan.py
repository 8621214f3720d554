"""Read JSON rows only to find their irregular fields: a sample, the unit of a failed task, or all units."""

from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from msgspec.structs import replace

from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.errors import PrepError, RowLocation, ShardError, ShardErrorGroup
from zephon_prep.formats.jsonl.decoder import ScanSelection
from zephon_prep.formats.registry import SOURCE_FORMATS, parse_source_name
from zephon_prep.pipeline.plan import Part
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.state import BuildContext, SplitBuild
from zephon_prep.pipeline.task import BASE_MEMORY_BYTES, ConversionTask, TaskResult
from zephon_prep.pipeline.transforms.transform import Transform
from zephon_prep.pipeline.unit_reader import UnitReader
from zephon_prep.schema import kinds
from zephon_prep.schema.json_shapes import JsonShapes, is_within
from zephon_prep.schema.observations import IrregularFieldError, Path
from zephon_prep.storage import Storage, urls

SAMPLE_BYTES = 128_000


@dataclass(frozen=True)
class ScanResult:
    """What a conversion returns in place of receipts, if its recipe lacks some JSON field."""

    shapes: list[tuple[Path, str, RowLocation]]
    is_irregular: bool
    transform_error: str | None = None  # which may not occur once a nested object is JSON text


class ScanningConversionTask(ConversionTask):
    def __call__(self, report_progress: ProgressCallback) -> Any:
        """Return a TaskResult or a ScanResult."""
        try:
            result: TaskResult = super().__call__(report_progress)
        except ShardErrorGroup as group:
            if not any(isinstance(error, IrregularFieldError) for error in group.args):
                raise
            if not (scan := self._scan_unit()).is_irregular:
                raise
            return scan
        except PrepError as error:
            transform = self.resources.transform
            if isinstance(error, ShardError) or not transform or not self.outputs[0].recipe.exact_values:
                raise
            transform.load()  # raises if the error is not about rows
            scan = self._scan_unit(max_batches=1)
            if not scan.is_irregular and all(kind != kinds.STRUCT for _, kind, _ in scan.shapes):
                raise
            return ScanResult(scan.shapes, scan.is_irregular, str(error))
        return result

    def _scan_unit(self, max_batches: int | None = None) -> ScanResult:
        selection = _create_selection(self.outputs[0].recipe)
        reader = UnitReader(self.unit.parts, self.source_storage, selection, self.max_bad_rows, self.resources.reader)
        return _scan_rows(reader, max_batches)


@dataclass(frozen=True)
class _ScanTask:
    parts: Sequence[Part]
    recipe: Recipe
    max_bad_rows: int
    reader: Transform | None
    storage: Storage

    def __call__(self, report_progress: ProgressCallback) -> ScanResult:
        selection = _create_selection(self.recipe)
        return _scan_rows(UnitReader(self.parts, self.storage, selection, self.max_bad_rows, self.reader))


def scan_splits(
    context: BuildContext, splits: Sequence[SplitBuild], expected: Collection[Path] = ()
) -> dict[Path, RowLocation]:
    """Return the irregular fields that the recipe lacks.

    The recipe's `expected` fields are examined too, and the scan ends once they have all been found irregular.
    """
    options, recipe, shapes = context.options, splits[0].recipe, JsonShapes()
    recipe = replace(recipe, json_fields=tuple(path for path in recipe.json_fields if path not in expected))
    units = {str(unit): unit for split in splits for unit in split.units if not unit.unreadable_reason}.values()
    parts, storage = [part for unit in units for part in unit.parts], options.create_source_storage()

    def add_result(result: ScanResult) -> bool:
        shapes.add_all(result.shapes)
        return bool(expected) and all(is_within(path, shapes.irregular) for path in expected)

    if expected:
        context.scheduler.start_workers(1)  # before any thread starts, so that workers can be forks
        if add_result(scan_sample(parts, recipe, storage, options.max_bad_rows)):
            return shapes.irregular
    tasks = [
        SourceTask(
            partial(_ScanTask, unit.parts, recipe, options.max_bad_rows, context.resources.reader),
            unit,
            unit.size,
            BASE_MEMORY_BYTES,
        )
        for unit in units
        if recipe.reader or not all(map(_declares_types, unit.parts))
    ]
    entries, directory = [part.shard.entry for part in parts], splits[0].directory.url
    with closing(context.scheduler.run_source_tasks(tasks, "scanning", storage, entries, directory)) as outcomes:
        for _, outcome in outcomes:
            if isinstance(outcome, ScanResult) and add_result(outcome):  # the conversion reports any failure
                break
    return shapes.irregular


def _declares_types(part: Part) -> bool:
    name = parse_source_name(part.shard.name)
    info = SOURCE_FORMATS.get(part.shard.format) if part.shard.format else name and name.format
    return bool(info and info.has_footer)


def scan_sample(parts: Sequence[Part], recipe: Recipe, storage: Storage, max_bad_rows: int) -> ScanResult:
    """Scan the start of the first local JSON shard among `parts`, which usually spares a pass over the data."""
    for shard, start, _ in () if recipe.reader else parts:
        name, is_local = parse_source_name(shard.name), not urls.get_scheme(shard.entry.url)
        if is_local and not start and not shard.format and name and name.format.name in ("jsonl", "json"):
            part = Part(shard, 0, min(SAMPLE_BYTES, shard.entry.size or 0))
            return _scan_rows(UnitReader([part], storage, _create_selection(recipe), max_bad_rows), max_batches=1)
    return ScanResult([], False)


def _create_selection(recipe: Recipe) -> ScanSelection:
    selection = recipe.create_selection()
    return ScanSelection(selection.columns, selection.casts, True, recipe.json_fields, selection.required_field)


def _scan_rows(reader: UnitReader, max_batches: int | None = None) -> ScanResult:
    with suppress(ShardError):  # the conversion reports it
        for _ in islice(reader, max_batches):
            pass
    shapes = reader.schema.source.shapes
    return ScanResult(list(shapes.iter_observations()), bool(shapes.irregular))
