"""--decontaminate: index the evaluation sets once, on the driver."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import xxhash

from zephon_prep.catalog.records import compute_digest
from zephon_prep.errors import PrepError, ShardErrorGroup, format_count, format_list, raise_failures
from zephon_prep.formats.jsonl.decoder import ScanSelection
from zephon_prep.options.build import BuildOptions
from zephon_prep.options.values import map_location
from zephon_prep.pipeline.broadcast import Broadcast
from zephon_prep.pipeline.plan import Part
from zephon_prep.pipeline.text.extraction import can_hold_strings, create_string_array, iter_strings
from zephon_prep.pipeline.text.overlap import MIN_WORDS, encode_index, hash_sequences
from zephon_prep.pipeline.text.words import HASH_VERSION, Hashes
from zephon_prep.pipeline.unit_reader import UnitReader
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.json_shapes import select_outermost
from zephon_prep.schema.observations import IrregularFieldError
from zephon_prep.schema.values import to_python_rows
from zephon_prep.sources.listing import list_shards
from zephon_prep.sources.shards import DEFAULT_RULES, Shard
from zephon_prep.storage import Storage, urls


@dataclass(frozen=True)
class EvaluationIndex:
    digest: str  # of the sequences alone, so no other change to the files converts anything again
    broadcasts: list[Broadcast]  # one, of the data for a SequenceIndex
    warnings: list[str]


class _SequenceCollector:
    """The sequences of one evaluation set."""

    def __init__(self) -> None:
        self.hashes: list[Hashes] = []
        self.prefix_hashes: list[Hashes] = []
        self.row_count = self.matchable_row_count = 0

    def add_batch(self, batch: pa.RecordBatch) -> None:
        indices = [index for index, field in enumerate(batch.schema) if can_hold_strings(field.type)]
        rows = [list(iter_strings(row)) for row in to_python_rows(batch.select(indices))]
        self.row_count += len(rows)
        self.matchable_row_count += self._add_rows(rows)
        self._add_rows([batch.schema.names])  # in a CSV file without a header, they are the first item

    def _add_rows(self, rows: list[list[str]]) -> int:
        """Add the strings of `rows`, and return how many rows have a sequence."""
        sequences = hash_sequences(create_string_array([text for row in rows for text in row]))
        self.hashes.append(sequences.hashes)
        self.prefix_hashes.append(sequences.prefix_hashes)
        row_indices = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        return len(set(row_indices[sequences.text_indices].tolist()))


def index_evaluation_sets(options: BuildOptions) -> EvaluationIndex:
    """Read all sets in `options.decontaminate`. Raises PrepError if one is missing, corrupt or can match nothing."""
    storage, hashes, prefix_hashes, warnings = options.create_source_storage(), [], [], []
    for source in dict.fromkeys(options.decontaminate):
        label = f"--decontaminate {map_location(source, urls.redact_url)}"
        try:
            collectors = [_read_shard(shard, storage) for shard in _list_source(source, storage, options.out)]
        except PrepError as error:
            message = f"--decontaminate {_format_error(error)}"
            raise PrepError(
                message if message.startswith(f"{label} ") else f"{label}: {_format_error(error)}"
            ) from None
        row_count = sum(collector.row_count for collector in collectors)
        short_row_count = row_count - sum(collector.matchable_row_count for collector in collectors)
        if not row_count:
            raise PrepError(f"{label} has no rows.")
        if short_row_count == row_count:
            raise PrepError(
                f"{label} can match nothing: no string in its {format_count(row_count, 'row')} has {MIN_WORDS} words."
            )
        if short_row_count:
            warnings.append(
                f"{label}: {short_row_count:,} of {row_count:,} rows have no string of at least {MIN_WORDS} words, "
                "and can match nothing."
            )
        hashes += [array for collector in collectors for array in collector.hashes]
        prefix_hashes += [array for collector in collectors for array in collector.prefix_hashes]
    sorted_hashes = _sort_unique(hashes)
    digest = compute_digest(HASH_VERSION, xxhash.xxh3_128_hexdigest(sorted_hashes.data))
    broadcast = Broadcast(partial(encode_index, sorted_hashes, np.concatenate(prefix_hashes)))
    return EvaluationIndex(digest, [broadcast], warnings)


def _list_source(source: str, storage: Storage, output: str) -> list[Shard]:
    listing = list_shards([source], storage, output, rules=DEFAULT_RULES._replace(selects_all=True))
    raise_failures(listing.failures)
    if listing.gaps.missing:
        raise PrepError(f"these files are missing:{format_list(listing.gaps.missing)}")
    if not listing.shards:
        skipped = format_list([f"{location} ({reason})" for location, reason in listing.skipped.items()])
        raise PrepError(f"no file in a known format was found.{skipped and f' Skipped:{skipped}'}")
    return listing.shards


def _read_shard(shard: Shard, storage: Storage) -> _SequenceCollector:
    """Read `shard` alone, since it need not share a schema with others. Its irregular fields are read as JSON."""
    open_reader = partial(UnitReader, [Part(shard)], storage, max_bad_rows=0)
    try:
        return _collect_sequences(open_reader(Selection(exact_values=True)))
    except ShardErrorGroup as group:
        if not any(isinstance(error, IrregularFieldError) for error in group.args):
            raise
    scanner = open_reader(ScanSelection(exact_values=True))
    for _ in scanner:
        pass
    json_fields = select_outermost(scanner.schema.source.shapes.irregular)
    return _collect_sequences(open_reader(Selection(exact_values=True, json_fields=json_fields)))


def _collect_sequences(batches: Iterable[pa.RecordBatch]) -> _SequenceCollector:
    collector = _SequenceCollector()
    for batch in batches:
        collector.add_batch(batch)
    return collector


def _format_error(error: PrepError) -> str:
    message = "\n".join(map(str, error.args)) if isinstance(error, ShardErrorGroup) else str(error)
    if " --" in message:  # a remedy that was written for the sources
        return (
            f"{message}\nThose options apply only to the sources, not to evaluation sets. "
            "Save the set as valid JSONL, Parquet or CSV."
        )
    return message


def _sort_unique(arrays: list[Hashes]) -> Hashes:
    """Return the sorted distinct values. `np.unique` uses a hash table, which is many times slower."""
    values = np.concatenate(arrays)
    values.sort()
    return values[np.append(True, values[1:] != values[:-1])]
