"""Change `Rules.json_fields` during a build. Every unit then has another key, and the stages start again."""

import logging
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from zephon_prep.errors import PrepError, RowLocation, escape_control_characters, quote_name
from zephon_prep.formats.registry import parse_source_name
from zephon_prep.pipeline.aggregator import SourceFieldUnion
from zephon_prep.pipeline.stages.json_scan import scan_splits
from zephon_prep.pipeline.state import BuildContext, SplitBuild
from zephon_prep.schema.json_shapes import JsonShapes, is_within, select_outermost
from zephon_prep.schema.observations import Path, format_cast_flag, format_path

log = logging.getLogger("zephon_prep")


class TransformFailedError(Exception):
    """A transform failed on rows with nested objects. The argument is its error message."""


def add_json_fields(context: BuildContext, splits: Sequence[SplitBuild], irregular: Mapping[Path, RowLocation]) -> None:
    """Raise PrepError if one of the `irregular` fields is published with another type."""
    recipe, paths = splits[0].recipe, select_outermost(irregular)
    is_text_only = recipe.tokens and not recipe.transform
    for head in () if context.options.rebuild or is_text_only else (split.head for split in splits if split.head):
        published = SourceFieldUnion(head.version.receipts).shapes
        for path in paths:
            csv_origins = _find_csv_origins(published, path)
            if "string" in csv_origins:  # CSV stores an irregular column as text, which this one already is
                continue
            if csv_origins and not _has_changed_cast(path, context, splits):
                raise PrepError(
                    f"column {quote_name(format_path(path))} has values in {irregular[path].shard} that would make it "
                    f"text, but version {head.version.note.number} has published it as numbers. Run `build` with "
                    f"--rebuild, or choose a type with {format_cast_flag(path, 'TYPE')}."
                )
            if published.has_values(path) and not _has_changed_cast(path, context, splits):
                raise PrepError(
                    f"field {quote_name(format_path(path))} has other keys or another type in "
                    f"{irregular[path].shard} than in other rows, so it would become JSON, but version "
                    f"{head.version.note.number} has published it with an Arrow type. Run `build` with --rebuild to "
                    f"store it as JSON, or choose a type with {format_cast_flag(path, 'TYPE')}: struct fills absent "
                    "keys with nulls, and string or json gives text."
                )
    _set_json_fields(context, splits, select_outermost([*context.rules.json_fields, *paths]))


def _find_csv_origins(shapes: JsonShapes, path: Path) -> dict[str, RowLocation]:
    """Return the origin of each kind that a CSV or TSV shard gave to `path`."""
    origins = {kind: origin for other, kind, origin in shapes.iter_observations() if other == path}
    return {kind: origin for kind, origin in origins.items() if _has_text_values(origin.shard)}


def _has_text_values(location: str) -> bool:
    return bool((name := parse_source_name(location)) and name.format.has_text_values)


def drop_regular_fields(context: BuildContext, splits: Sequence[SplitBuild]) -> None:
    """Drop the recorded JSON fields that other options or sources may have made regular, as in a new build."""
    columns = splits[0].recipe.columns_read
    selected = (path for path in context.rules.json_fields if not columns or path[0] in columns)
    _set_json_fields(context, splits, tuple(path for path in selected if not _has_changed_cast(path, context, splits)))
    if not (paths := _list_unproven_fields(context, splits)):
        return
    irregular = scan_splits(context, splits, paths)
    kept = tuple(path for path in context.rules.json_fields if path not in paths or is_within(path, irregular))
    _set_json_fields(context, splits, kept)
    if added := {path: origin for path, origin in irregular.items() if not is_within(path, kept)}:
        add_json_fields(context, splits, added)


def _list_unproven_fields(context: BuildContext, splits: Sequence[SplitBuild]) -> list[Path]:
    """Return the JSON fields whose irregular rows may be gone. Receipts do not describe the values of such a field."""
    options, recipe, paths = context.options, splits[0].recipe, context.rules.json_fields
    if not paths or options.dry_run or (recipe.tokens and not recipe.transform):
        return []
    units = [unit for split in splits for unit in split.units]
    if splits[0].is_updated_alone or any(unit.unreadable_reason for unit in units):  # some rows cannot be scanned
        return []
    current = {part.shard.entry.location: part.shard.entry.identity for unit in units for part in unit.parts}
    heads = [(split, split.head.version) for split in splits if split.head]
    published = {source for _, version in heads for source in version.sources.items()}
    has_new_recipe = any(version.recipe != split.recipe.compute_digest() for split, version in heads)
    if published <= current.items() and not (recipe.reader and has_new_recipe):
        return []
    if recipe.val_fraction and any(_has_text_values(location) for location, _ in published):
        return [path for path in paths if path != (options.split_field,)]  # "1.50" and 1.5 have different hashes
    return list(paths)


def add_remaining_fields(context: BuildContext, splits: Sequence[SplitBuild], message: str) -> None:
    """Add all JSON fields after a transform's error, or raise PrepError with its `message` if there are no more."""
    summary = escape_control_characters(message.splitlines()[-1])
    log.warning("a task failed (%s). Scanning for JSON fields, which the transform may expect as text.", summary)
    if not (irregular := scan_splits(context, splits)):
        raise PrepError(message) from None
    add_json_fields(context, splits, irregular)


def _has_changed_cast(path: Path, context: BuildContext, splits: Sequence[SplitBuild]) -> bool:
    names, casts = {format_path(path[:length]) for length in range(1, len(path) + 1)}, context.options.cast
    return any(
        name.replace("[].", ".") in names
        for split in splits
        if split.head and not split.head.version.removed
        for name, _ in split.head.version.job.get("cast", {}).items() ^ casts.items()
    )


def _set_json_fields(context: BuildContext, splits: Sequence[SplitBuild], paths: tuple[Path, ...]) -> None:
    if paths == context.rules.json_fields:
        return
    context.rules = replace(context.rules, json_fields=paths)
    for split in splits:
        split.apply_rules()
