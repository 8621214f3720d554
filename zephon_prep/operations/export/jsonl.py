"""Export to JSONL. Every line is standard JSON that equals its row, so other values are refused."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.errors import PrepError
from zephon_prep.operations.export.base import ExportFormat, Segment, create_field_error
from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.observations import Path, format_path
from zephon_prep.schema.values import to_python_rows

MAX_SLICE_ROWS = 1024  # bounds the Python objects that exist at once
_TYPE_TESTS = (
    *(pa.types.is_null, pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating, pa.types.is_string),
    *(pa.types.is_struct, kinds.is_list, lambda data_type: isinstance(data_type, pa.JsonType | pa.Bool8Type)),
)


class JsonlExport(ExportFormat):
    suffixes = (".jsonl",)

    def __init__(self, schema: pa.Schema, config: Mapping[str, Any]) -> None:
        super().__init__(schema, config)
        for field in schema:
            for path, array in arrays.iter_nodes(pa.nulls(0, field.type), (field.name,)):
                if not any(has_type(array.type) for has_type in _TYPE_TESTS):
                    raise _create_error(path, f"its type is {array.type}")

    def write(self, segments: Iterable[Segment], files: Sequence[IO[bytes]]) -> None:
        encoder = msgspec.json.Encoder()
        for batch in chain.from_iterable(segments):
            _check_values(batch)
            for start in range(0, len(batch), MAX_SLICE_ROWS):
                files[0].write(encoder.encode_lines(to_python_rows(batch.slice(start, MAX_SLICE_ROWS))))


def _check_values(batch: pa.RecordBatch) -> None:
    """Raise PrepError for the values that the encoder would change: it writes NaN and infinity as null."""
    for path, array in arrays.iter_leaves(batch):
        if pa.types.is_floating(array.type) and pc.all(pc.is_finite(array.cast(pa.float64()))).as_py() is False:
            raise _create_error(path, "it holds NaN or infinity")
        if isinstance(array.type, pa.JsonType):
            try:
                for text in array.storage.drop_null().view(pa.binary()).to_pylist():
                    msgspec.json.decode(text)
            except ValueError, RecursionError:
                raise _create_error(path, "it holds NaN, infinity or other text that is not standard JSON") from None


def _create_error(path: Path, reason: str) -> PrepError:
    return create_field_error("JSONL", format_path(path), reason, "use --to parquet")
