"""Reject a field of a filter, --dedup or --decontaminate that no row has. It would read as null, and hide the typo."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from zephon_prep.catalog.records import Receipt
from zephon_prep.errors import PrepError, ShardError, escape_control_characters, quote_name, suggest_name
from zephon_prep.pipeline.filters.fields import FieldPath, find_present_fields
from zephon_prep.pipeline.plan import Part
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.sampling.parts import SAMPLE_BYTES, list_parts, open_part, read_first_batches, select_parts
from zephon_prep.pipeline.state import SplitBuild

log = logging.getLogger("zephon_prep")

SUGGESTION_ROWS = 32


def check_sampled_fields(splits: Sequence[SplitBuild], stage: str) -> None:
    """Before the conversion, raise PrepError if the sample covers every shard and lacks a field. Otherwise warn."""
    recipe, context = splits[0].recipe, splits[0].context
    receipts = {receipt.key: receipt for split in splits for receipt in split.get_receipts(stage)}
    paths = _list_filter_fields(recipe)
    if not receipts:  # which do not record these fields in `selected`; the stage's own validation checks them
        paths += [(name,) for name in _find_compared_fields(recipe)]
    if not paths or recipe.reader:
        return
    present = {name for receipt in receipts.values() for name in receipt.selected}
    parts = list_parts(unit for split in splits for unit in split.units if unit.key not in receipts)
    selected = select_parts(parts)
    is_complete = len(selected) == len(parts)
    for part in selected:
        if not _find_missing_field(paths, present):
            return
        try:
            with open_part(context, part) as shard:
                if shard.info.has_footer and (declared := shard.read_fields(recipe.columns_read)):
                    schema = pa.schema(declared[0])
                else:
                    sample = read_first_batches(shard, part, recipe, SAMPLE_BYTES / len(selected))
                    schema, is_complete = sample.schema.to_arrow(), is_complete and sample.is_complete
        except ShardError:  # its task reports it
            return
        present |= find_present_fields(paths, schema, recipe.partition_columns)
    if (path := _find_missing_field(paths, present)) and (names := _list_sampled_names(splits[0], selected)):
        if is_complete:
            raise PrepError(_describe_missing_field(splits[0], path, "no row", names))
        warning = _describe_missing_field(splits[0], path, "no sampled row", names)
        log.warning("%s The build fails unless a later row has it.", escape_control_characters(warning))


def check_converted_fields(splits: Sequence[SplitBuild], receipts: Sequence[Receipt]) -> None:
    """Raise PrepError if no unit of any split had one of the filters' fields."""
    present = {name for receipt in receipts for name in receipt.selected}
    path = _find_missing_field(_list_filter_fields(splits[0].recipe), present)
    if path and any(part.rows > len(part.rejects) for receipt in receipts for part in receipt.parts):
        parts = [] if splits[0].recipe.reader else select_parts(list_parts(splits[0].units))
        raise PrepError(_describe_missing_field(splits[0], path, "no row", _list_sampled_names(splits[0], parts)))


def _list_filter_fields(recipe: Recipe) -> list[FieldPath]:
    return list(recipe.filters.source_fields) if recipe.filters else []


def _find_compared_fields(recipe: Recipe) -> dict[str, tuple[str, str]]:
    """Return the source fields that --dedup and --decontaminate read, each with that flag and the one that names it."""
    flags = {recipe.dedup.key: ("--dedup", "--dedup-key")} if recipe.dedup else {}
    if recipe.decontamination:
        flags[recipe.text_field] = ("--decontaminate", "--text-field")
    return {name: pair for name, pair in flags.items() if not recipe.describe_producer(name)}


def _find_missing_field(paths: Iterable[FieldPath], present: set[str]) -> FieldPath | None:
    return next((path for path in paths if ".".join(path) not in present), None)


def _describe_missing_field(split: SplitBuild, path: FieldPath, subject: str, names: set[str]) -> str:
    recipe, filters, name = split.recipe, split.context.resources.filters, ".".join(path)
    computed = filters.settings.computed_fields if filters else set()
    names = (names | computed | recipe.partition_columns.keys()) - {name}
    variants = sorted(other for other in names if other.casefold() == name.casefold())
    hint = f" Did you mean {quote_name(variants[0])}?" if variants else suggest_name(name, sorted(names))
    fault = f"{quote_name(name)}, but {subject} has that field.{hint}"
    if not filters or path not in filters.settings.source_fields:
        flag, name_flag = _find_compared_fields(recipe)[name]
        return f"{flag} compares {fault} Name a top-level field with {name_flag}."
    expressions = [*filters.assignments, *filters.conditions]
    for expression in expressions:
        if any(operand.path == path for operand in expression.operands.values()):
            if len(path) == 1 and not hint:  # it may be a string in double quotes, or one that the shell unquoted
                fault += " In SQL, a string takes single quotes."
            return f"{expression.label} names {fault}"
    return f"--drop names {fault}"


def _list_sampled_names(split: SplitBuild, parts: Iterable[Part]) -> set[str]:
    """Return the dotted names in the first rows of the first part that has any, also those that are not read."""
    for part in parts:
        with suppress(ShardError), open_part(split.context, part) as shard:
            if names := {name for row in shard.read_sample(SUGGESTION_ROWS).rows for name in _iter_names(row)}:
                return names
    return set()


def _iter_names(value: Any) -> Iterator[str]:
    for key, member in value.items() if isinstance(value, dict) else ():
        yield key
        yield from (f"{key}.{name}" for name in _iter_names(member))
