"""Cheap checks before the conversion: the first bytes of shards, and the declared schemas of a sample."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa

from zephon_prep.catalog.records import PartRecord
from zephon_prep.errors import DataError, PrepError, RowLocation, ShardError, quote_name, suggest_name
from zephon_prep.formats.registry import open_shard
from zephon_prep.schema import arrays
from zephon_prep.schema.casts import Selection, cast_batch
from zephon_prep.schema.normalization import check_types, needs_normalization, normalize_batch
from zephon_prep.schema.observations import Schema, SchemaError
from zephon_prep.schema.source_fields import SourceFields
from zephon_prep.sources.shards import sample_evenly
from zephon_prep.storage import Entry, Storage, urls

SMALL_SHARD_BYTES, MAX_SMALL_SHARDS = 1_000_000, 500
MAX_LOCAL_SCHEMAS, MAX_REMOTE_SCHEMAS = 32, 8
MIN_REMOTE_BYTES = 16_000_000  # a smaller remote shard fails about as soon in its task

type DeclaredFields = tuple[list[pa.Field], list[str]]


def validate_shards(
    entries: Sequence[Entry], storage: Storage, selection: Selection, is_whole_dataset: bool
) -> list[ShardError]:
    """Return the errors of single shards. Raises PrepError for shards whose schemas conflict."""
    candidates = [entry for entry in entries if not entry.requires_full_download]
    local = [entry for entry in candidates if not urls.get_scheme(entry.url)]
    # Opening thousands of files would delay the start. Error pages and empty downloads are among the smallest.
    small = sorted(
        (entry for entry in local if (entry.size or 0) < SMALL_SHARD_BYTES), key=lambda entry: entry.size or 0
    )
    omitted = set(small[MAX_SMALL_SHARDS:])
    local = [entry for entry in local if entry not in omitted]
    large = [entry for entry in candidates if urls.get_scheme(entry.url) and (entry.size or 0) > MIN_REMOTE_BYTES]
    remote = sample_evenly(large, MAX_REMOTE_SCHEMAS)
    sampled = {*sample_evenly(local, MAX_LOCAL_SCHEMAS), *remote}
    with ThreadPoolExecutor(storage.connections) as pool:

        def check_shard(entry: Entry) -> DeclaredFields | ShardError | None:
            try:
                with storage.open(entry, pool) as file:
                    shard = open_shard(file, entry.location)
                    return shard.read_fields(selection.columns) if entry in sampled else None
            except ShardError as error:
                return error if isinstance(error, DataError) else None  # its task will retry, and report it

        results = [*map(check_shard, local), *storage.map(check_shard, remote, remote=True)]
    pairs = zip(local + remote, results, strict=True)
    declared = {entry.location: result for entry, result in pairs if isinstance(result, tuple)}
    schemas = {location: _observe_declared(fields, location, selection) for location, (fields, _) in declared.items()}
    if conflict := _find_conflict(schemas.values()):
        if selection.exact_values:  # a type conflicts only where its shard has values
            locations = {part.shard for part in conflict.args if isinstance(part, RowLocation)}
            involved = [entry for entry in local + remote if entry.location in locations]
            conflict = _find_conflict(_observe_first_batch(entry, storage, selection) for entry in involved)
        if conflict:
            raise PrepError(str(conflict))
    all_names = {name for _, names in declared.values() for name in names}
    if is_whole_dataset and len(declared) == len(entries) and all_names:
        present_names = {name for schema in schemas.values() for name in schema.get_names()}
        check_selected_fields(selection, present_names, all_names)
    if selection.exact_values:
        _check_letter_case(declared, selection)
    return [result for result in results if isinstance(result, ShardError)]


def check_selected_fields(selection: Selection, present_names: set[str], other_names: set[str]) -> None:
    """Raise PrepError if `selection` names a field that is absent from `present_names`."""
    for flag, names in (("--columns", selection.columns or []), ("--cast", selection.casts)):
        for name in (name for name in names if name not in present_names):
            if flag == "--columns" and "." in name:
                raise PrepError(f"no row has a top-level field {quote_name(name)}, and --columns selects only those.")
            hint = suggest_name(name, present_names | other_names) or " `zephon-prep inspect SOURCE` lists the fields."
            raise PrepError(f"{flag} names {quote_name(name)}, but no row has that field.{hint}")


def _observe_declared(fields: list[pa.Field], location: str, selection: Selection) -> Schema:
    """Return the types that a shard with `fields` has after its casts."""
    origin, stored, cast = RowLocation(location, 1, "row"), Schema(), Schema()
    if selection.exact_values:
        check_types(fields, location, allow_unions=True)
        if any(map(needs_normalization, fields)):
            fields = list(normalize_batch(_create_empty_batch(pa.schema(fields))).schema)
    stored.add_all(arrays.observe_types(fields, origin), origin)
    empty_batch = cast_batch(_create_empty_batch(stored.to_arrow()), selection)
    cast.add_all(arrays.observe_types(list(empty_batch.schema), origin), origin)
    return cast


def _create_empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def _observe_first_batch(entry: Entry, storage: Storage, selection: Selection) -> Schema:
    """Return the types that the first rows of a shard show. Any error is left for its task to report."""
    schema = Schema()
    with suppress(ShardError), ThreadPoolExecutor(storage.connections) as pool, storage.open(entry, pool) as file:
        shard = open_shard(file, entry.location)
        decoder = shard.create_decoder(schema, selection, lambda origin, reason: None)
        batches = decoder.decode(shard, 0, None, PartRecord(entry.location, entry.identity))
        if next(batches, None) is None:
            deque(decoder.flush(), 0)
    return schema


def _find_conflict(schemas: Iterable[Schema]) -> SchemaError | None:
    union = Schema()
    try:
        for observation in (observation for schema in schemas for observation in schema.iter_observations()):
            union.add(*observation)
    except SchemaError as error:
        return error
    return None


def _check_letter_case(declared: dict[str, DeclaredFields], selection: Selection) -> None:
    """Raise PrepError if two shards spell a selected column in different letter case."""
    spellings = SourceFields()
    for location, (fields, names) in declared.items():
        try:
            selection.check_letter_case(names, location)
        except DataError as error:
            raise PrepError(str(error)) from None
        for field in fields:
            spellings.add_name(field.name, RowLocation(location, 1, "row"))
    spellings.check_letter_case()
