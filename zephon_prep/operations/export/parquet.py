"""Export to Parquet. A type that Parquet lacks is written as one that has equal values."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from zephon_prep.engines.grouping import group_by_bytes
from zephon_prep.errors import PrepError
from zephon_prep.operations.export.base import ExportFormat, Segment, create_field_error
from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.normalization import OPAQUE_INTERVAL

ROW_GROUP_BYTES = 32_000_000
ZSTD_LEVEL = 1
_ALTERNATIVE = "build with a --cast for it"


class ParquetExport(ExportFormat):
    suffixes = (".parquet",)

    def __init__(self, schema: pa.Schema, config: Mapping[str, Any]) -> None:
        super().__init__(schema, config)
        if not schema.names:
            raise PrepError("Parquet cannot hold rows that have no fields. Use --to jsonl.")
        fields = [field.with_type(_convert_column(pa.nulls(0, field.type), field.name).type) for field in schema]
        self._file_schema = pa.schema(fields, schema.metadata)

    def write(self, segments: Iterable[Segment], files: Sequence[IO[bytes]]) -> None:
        batches = map(self._convert_batch, chain.from_iterable(segments))
        with pq.ParquetWriter(
            files[0], self._file_schema, compression="zstd", compression_level=ZSTD_LEVEL, write_page_checksum=True
        ) as writer:
            for group in group_by_bytes(batches, lambda batch: batch.nbytes, ROW_GROUP_BYTES):
                writer.write_table(pa.Table.from_batches(group))

    def _convert_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = [
            column if column.type == field.type else _convert_column(column, field.name)
            for column, field in zip(batch.columns, self._file_schema, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self._file_schema)


def _convert_column(column: pa.Array, name: str) -> pa.Array:
    try:
        return _convert_array(column)
    except ValueError:  # Arrow's message may quote a value
        reason = f"its type is {column.type}, and no Parquet type holds all of its values"
        raise create_field_error("Parquet", name, reason, _ALTERNATIVE) from None


def _convert_array(array: pa.Array) -> pa.Array:
    """Return an array of a type that Parquet has, with equal values. Raises ValueError if there is none."""
    data_type = array.type
    if isinstance(array, pa.ExtensionArray):
        if _convert_array(array.storage).type != data_type.storage_type:
            raise ValueError
        return array
    if isinstance(array, pa.StructArray):
        if not data_type.num_fields:
            texts = pa.array(["{}" if is_valid else None for is_valid in array.is_valid().to_pylist()], pa.string())
            return texts.cast(pa.json_())
        members = list(map(_convert_array, array.flatten()))
        return pa.StructArray.from_arrays(members, data_type.names, mask=arrays.get_null_mask(array))
    if isinstance(array, pa.MapArray):
        return arrays.map_entries(array, _convert_array, _convert_array)
    if kinds.is_list(data_type):
        is_always_empty = getattr(data_type, "list_size", None) == 0
        return arrays.map_items(array, _convert_array, pa.list_(pa.null()) if is_always_empty else None)
    if data_type == pa.month_day_nano_interval():
        return OPAQUE_INTERVAL.wrap_array(array.view(OPAQUE_INTERVAL.storage_type))
    return array.cast(_get_parquet_type(data_type))  # checked, unlike the writer's own conversion of dates


def _get_parquet_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(data_type) and data_type.unit == "s":
        return pa.timestamp("ms", data_type.tz)
    if pa.types.is_decimal(data_type) and not 0 <= data_type.scale <= data_type.precision:
        digit_count = max(data_type.scale, data_type.precision - data_type.scale)
        return (pa.decimal128 if digit_count <= 38 else pa.decimal256)(digit_count, max(0, data_type.scale))
    return {pa.date64(): pa.date32(), pa.binary(0): pa.binary()}.get(data_type, data_type)
