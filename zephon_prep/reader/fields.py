"""Find the fields of datasets: from their indexes, their Parquet footers, or a sample of their rows."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from zephon_prep.errors import PrepError, UsageError, import_extra, quote_name, suggest_name
from zephon_prep.formats.decoding import Rows
from zephon_prep.formats.litdata.declared_types import get_declared_schema
from zephon_prep.reader import formatting
from zephon_prep.reader.gather import make_empty_batch, widen_batches, widen_rows
from zephon_prep.reader.io.cache import Cache
from zephon_prep.reader.io.random_access import select_fields
from zephon_prep.reader.io.registry import get_format, open_shard
from zephon_prep.reader.io.shard_content import ReadOptions
from zephon_prep.reader.io.snapshot import DatasetSnapshot
from zephon_prep.sources.shards import sample_evenly

type Columns = tuple[str, ...] | None

SAMPLE_SHARDS = 8
SAMPLE_ROWS = 256  # of each shard
# Fewer large rows are taken, so that the sample fits in memory.
MIN_SAMPLE_ROWS = 16
SAMPLE_BYTES = 16 << 20


def select_sample_shards(dataset: DatasetSnapshot) -> list[int]:
    """Return the indices of all shards if they state their schemas, and otherwise of a few."""
    shard_indices: list[int] = np.flatnonzero(dataset.counts()).tolist()
    return shard_indices if get_format(dataset).has_shard_schemas else list(sample_evenly(shard_indices, SAMPLE_SHARDS))


def read_samples(dataset: DatasetSnapshot, shard_indices: list[int], columns: Columns, cache: Cache) -> list[Rows]:
    """Return the first rows of each shard, decoded, or an empty batch if the shard states its schema."""

    def read_sample(shard_index: int) -> Any:
        shard, listed = open_shard(dataset, shard_index, options), dataset.listing.shards[shard_index]
        if shard.schema is not None:
            return make_empty_batch(shard.schema)
        row_count = min(listed.row_count, SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, SAMPLE_BYTES // listed.row_size))
        rows = shard.read(0, row_count)[0]
        return formatting.decode_rows(rows) if isinstance(rows, list) else widen_rows(rows, None)

    with ThreadPoolExecutor(dataset.storage.connections, "zephon-prep-download") as connections:
        options = ReadOptions(cache, connections, columns, verify=False, by_range=True)
        return dataset.storage.map(read_sample, shard_indices, remote=dataset.is_remote)


def infer_schema(sample: Rows) -> pa.Schema | None:
    """Return None if the rows fit no Arrow schema."""
    try:
        return formatting.to_arrow(sample).schema
    except PrepError:
        return None


def check_columns(columns: Sequence[str] | None, datasets: Sequence[DatasetSnapshot], cache: Cache) -> Columns:
    """Return `columns` as a tuple. Raises UsageError unless each is in some dataset; in the others it reads as None."""
    if columns is None:
        return None
    if isinstance(columns, str) or not columns or len(set(columns)) < len(columns):
        raise UsageError(f"columns is {columns!r}, but must be a list of different names, or None for all.")
    if any(dataset.block_size for dataset in datasets):
        raise UsageError("a token dataset has no columns. Omit `columns`.")
    known = [name for dataset in datasets for name in _find_column_names(dataset, columns, cache)]
    for name in columns:
        if known and name not in known:
            hint = suggest_name(name, known) or f" There are: {', '.join(dict.fromkeys(known))}."
            hint += "".join({get_format(dataset).missing_column_hint for dataset in datasets})
            raise UsageError(f"there is no column {quote_name(name)}.{hint}")
    return tuple(columns)


def _find_column_names(dataset: DatasetSnapshot, expected: Sequence[str], cache: Cache) -> list[str]:
    """Shards after the first are read only if that one lacks some of `expected`."""
    if (indexed_names := get_format(dataset).get_column_names(dataset)) is not None:
        return indexed_names
    names: dict[str, None] = {}
    shard_indices = select_sample_shards(dataset)
    for group in (shard_indices[:1], shard_indices[1:]):
        if not names.keys() >= set(expected):
            for sample in read_samples(dataset, group, None, cache):
                rows = [dict.fromkeys(sample.schema.names)] if isinstance(sample, pa.RecordBatch) else sample
                names |= {name: None for row in formatting.decode_rows(rows) if isinstance(row, dict) for name in row}
    return list(names)


class BatchFields:
    """The fields of a Loader's batches. They are fixed when it is created, so no batch can change them."""

    def __init__(self, datasets: Sequence[DatasetSnapshot], columns: Columns, cache: Cache) -> None:
        self._datasets = [dataset for dataset in datasets if not dataset.block_size]
        self._columns, self._cache = columns, cache
        self._samples: dict[DatasetSnapshot, list[Rows]] = {}

    def make_formatter(self, batch_format: str) -> Callable[[Rows], Any]:
        if batch_format == "arrow":
            return partial(formatting.to_conforming_arrow, self.empty_batch)
        if batch_format == "numpy":
            return partial(formatting.to_numpy, self._find_types())
        if batch_format == "pandas":
            import_extra("pandas", "pandas")
            has_schema = all(map(_stores_schema, self._datasets))
            return partial(formatting.to_pandas, self.empty_batch if has_schema else None, list(self._find_types()))
        return formatting.decode_rows

    @cached_property
    def empty_batch(self) -> pa.RecordBatch | None:
        """A batch with no rows and the union of the schemas; None if there is no schema."""
        schemas = dict.fromkeys(schema for dataset in self._datasets for schema in self._find_schemas(dataset))
        parts = [make_empty_batch(select_fields(schema, self._columns)) for schema in schemas if schema is not None]
        return widen_batches(parts)[0] if parts else None

    def get_common_batch(self) -> pa.RecordBatch | None:
        """Return `empty_batch` if Arrow rows must be widened to it: in a mixture, or if the schema is stored."""
        return self.empty_batch if len(self._datasets) > 1 or any(map(_stores_schema, self._datasets)) else None

    def _find_schemas(self, dataset: DatasetSnapshot) -> list[pa.Schema | None]:
        if schema := dataset.recorded_schema or get_declared_schema(dataset.listing.layout):
            return [schema]
        return list(map(infer_schema, self._get_samples(dataset)))

    def _find_types(self) -> formatting.FieldTypes:
        common = self.get_common_batch()
        types: formatting.FieldTypes = {} if common is None else {field.name: field.type for field in common.schema}
        for dataset in self._datasets:
            if not _stores_schema(dataset):
                schema = get_declared_schema(dataset.listing.layout)
                declared = {field.name: field.type for field in select_fields(schema, self._columns)} if schema else {}
                rows = [row for sample in self._get_samples(dataset) for row in formatting.decode_rows(sample)]
                inferred = {key: _infer_type(values) for key, values in formatting.split_into_columns(rows).items()}
                types = inferred | declared | types
        return types

    def _get_samples(self, dataset: DatasetSnapshot) -> list[Rows]:
        if dataset not in self._samples:
            self._samples[dataset] = read_samples(dataset, select_sample_shards(dataset), self._columns, self._cache)
        return self._samples[dataset]


def _stores_schema(dataset: DatasetSnapshot) -> bool:
    return get_format(dataset).has_shard_schemas or dataset.recorded_schema is not None


def _infer_type(values: list[Any]) -> pa.DataType:
    """Return the null type, which represents Python objects, if no Arrow type holds `values`."""
    try:
        if formatting.is_stackable(values):
            return pa.fixed_shape_tensor(pa.from_numpy_dtype(values[0].dtype), values[0].shape)
        return pa.array(values).type
    except pa.ArrowException, OverflowError, TypeError:
        return pa.null()
