"""Decode JSONL to Arrow exactly, at the speed of Arrow's parser.

When it infers types, that parser rounds large integers and turns date-like strings into timestamps. So it is given
the schema observed so far, and may not extend it. A block that it rejects is divided until the failing piece is
small; Python parses that piece, and extends the schema or reports the bad line. So Python also sees every row
that makes a field irregular.
"""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from zephon_prep.errors import DataError, RejectRow, RowLocation, quote_name
from zephon_prep.formats.jsonl import json_fields
from zephon_prep.formats.jsonl.absent_keys import has_all_keys
from zephon_prep.formats.jsonl.lines import Block
from zephon_prep.formats.jsonl.rows import BadSyntaxError, RowObserver, parse_line
from zephon_prep.schema import arrays, kinds, source_fields
from zephon_prep.schema.casts import BadValueError, Selection
from zephon_prep.schema.json_shapes import JSON_KIND, UNTYPED, is_within, select_outermost
from zephon_prep.schema.observations import MAX_FIELDS, IrregularFieldError, Path, Schema, SchemaError, format_path

PYTHON_PIECE_BYTES = 48_000
SPLIT_FACTOR = 8
MAX_UNCHECKED_NEW_FIELDS = 200  # new fields within one block
MAX_CELLS = 4_000_000  # every object has a cell for every known field, so sparse rows get smaller batches
MAX_CELLS_PER_BYTE = 64
_LONG_INTEGER = re.compile(rb"[\s:,\[]-?\d{16,}(?![\d.eE])")


class ScanSelection(Selection):
    """Makes a decoder go on past irregular fields, to find them all. Its batches then have no columns."""


class JsonlDecoder:
    def __init__(self, schema: Schema, selection: Selection, reject_row: RejectRow) -> None:
        self._shared_schema, self._selection, self._reject_row = schema, selection, reject_row
        # Only what JSON rows contributed: with a type from a Parquet shard, Arrow would parse text into a timestamp.
        self._schema = Schema()
        # Arrow can skip unknown keys only at all depths at once. So beside a selected object, where a new key must be
        # noticed, the fields that were not selected have to be parsed too.
        self._unselected = Schema()
        self._options_key: tuple[object, ...] = ()
        self._options: pyarrow.json.ParseOptions | None = None
        self._json_fields = select_outermost(selection.json_fields)
        self._required_field: str | None = None  # set once a row has it
        self._folded_columns = {name.casefold() for name in selection.columns or () if selection.exact_values}
        self._last_shard = ""

    def decode(self, blocks: list[Block]) -> Iterator[pa.RecordBatch]:
        """Decode `blocks` together, so that small files share one call to the parser."""
        self._observe_first_rows(blocks)
        if isinstance(self._selection, ScanSelection):
            yield from self._scan_blocks(blocks)
            return
        field_threshold, checked_fields = None, MAX_CELLS_PER_BYTE
        for batch in self._decode_blocks(blocks):
            field_threshold = field_threshold or len(self._schema) + MAX_UNCHECKED_NEW_FIELDS
            if len(self._schema) > field_threshold:
                self._check_field_count(blocks)
                field_threshold = MAX_FIELDS
            if len(self._schema) > checked_fields:
                checked_fields = len(self._schema)
                self._check_density(blocks)
            yield from arrays.conform_in_slices(batch, self._shared_schema.to_arrow())

    def _scan_blocks(self, blocks: list[Block]) -> Iterator[pa.RecordBatch]:
        """Decode `blocks` again with more JSON fields, until they have no other irregular ones."""
        reject_row = self._reject_row
        rejects: dict[RowLocation, str] = {}
        self._reject_row = rejects.__setitem__  # so that each is reported once
        while True:
            try:
                batches = [batch.select([]) for batch in self._decode_blocks(blocks)]
                break
            except IrregularFieldError:
                self._json_fields = select_outermost([*self._json_fields, *self._shared_schema.source.shapes.irregular])
                self._selection, self._schema = copy.copy(self._selection), Schema()
                self._selection.json_fields = frozenset(self._json_fields)
        self._reject_row = reject_row
        for origin, reason in rejects.items():
            reject_row(origin, reason)
        return iter(batches)

    def _observe_first_rows(self, blocks: list[Block]) -> None:
        """Look for the required field, and for other spellings of the selected ones, which Arrow would skip."""
        if (name := self._selection.required_field) and not self._required_field:
            # If no row has it, the name is wrong and not the rows. The operator that needs it reports that.
            rows = (row for block in blocks for _, row in _iter_valid_rows(block))
            if self._shared_schema.get_kind((name,)) or any(name in row for row in rows):
                self._required_field = name
        for block in blocks if self._folded_columns else ():
            if block.origin.shard != self._last_shard and (first := next(_iter_valid_rows(block), None)):
                self._last_shard = block.origin.shard
                self._observe_spellings(*first)

    def _observe_spellings(self, origin: RowLocation, row: dict[str, Any]) -> None:
        for name in (name for name in row if name.casefold() in self._folded_columns):
            if name in (self._selection.columns or ()):
                self._shared_schema.source.add_name(name, origin)
            else:
                self._shared_schema.add((name,), source_fields.UNSELECTED, origin)

    def _check_density(self, blocks: list[Block]) -> None:
        """Raise SchemaError if the nulls of absent keys would take far more time and space than the input."""
        cell_count = sum(self._count_cells(block.data) for block in blocks)
        size = sum(len(block.data) for block in blocks)
        if cell_count > max(MAX_CELLS, MAX_CELLS_PER_BYTE * size):
            raise self._schema.create_width_error(
                blocks[0].origin,
                f": {size:,} bytes would need {cell_count:,} values, nearly all null, as every object gets each of "
                f"{len(self._schema):,} keys. The limit is {MAX_CELLS_PER_BYTE} values for each byte.",
            )

    def _check_field_count(self, blocks: list[Block]) -> None:
        """Raise SchemaError now if `blocks` exceed MAX_FIELDS, before ever wider batches are built."""
        schema = Schema()
        for block in blocks:
            for origin, line in block.iter_lines():
                with suppress(BadValueError):
                    observer = self._observe_line(line, origin)[1]
                    self._raise_irregular_field()
                    schema.add_all(observer.observations, origin)

    def _decode_blocks(self, blocks: list[Block]) -> Iterator[pa.RecordBatch]:
        blocks = [block for block in blocks if block.row_count]
        if not blocks:
            return
        data = blocks[0].data if len(blocks) == 1 else memoryview(b"\n".join(block.data for block in blocks))
        row_count = sum(block.row_count for block in blocks)
        is_sparse = len(self._schema) * len(data) > 2 * MAX_CELLS and self._count_cells(data) > MAX_CELLS
        # Where a name has several spellings, it matters which shards have each.
        names = self._shared_schema.source.ambiguous_names if self._selection.exact_values else set()
        is_divided = is_sparse or (names and len(blocks) > 1)
        if not is_divided and (batch := self._parse_with_arrow(data, row_count)) is not None:
            for name in sorted(names.intersection(batch.schema.names)) if names else ():
                if batch.column(name).null_count < row_count:
                    self._shared_schema.source.add_name(name, blocks[0].origin)
            yield batch
        elif len(blocks) > 1:
            step = -(-len(blocks) // SPLIT_FACTOR)
            for first in range(0, len(blocks), step):
                yield from self._decode_blocks(blocks[first : first + step])
        elif row_count > 1 and (is_sparse or len(data) > PYTHON_PIECE_BYTES):
            for piece in blocks[0].split(SPLIT_FACTOR):
                yield from self._decode_blocks([piece])
        elif valid_rows := self._parse_with_python(blocks[0]):
            # Arrow is tried again, now that it knows the schema, because `pa.array` would import pandas.
            batch = self._parse_with_arrow(data, row_count) if len(valid_rows) == row_count else None
            yield self._create_batch(valid_rows) if batch is None else batch

    def _count_cells(self, data: memoryview) -> int:
        field_count = len(self._schema)
        return field_count * int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("{"))) if field_count > 64 else 0

    def _parse_with_arrow(self, data: memoryview, row_count: int) -> pa.RecordBatch | None:
        options = self._get_parse_options()
        if options is None:
            return None
        texts = None
        if self._json_fields:
            if not (parts := json_fields.split_lines(data, self._json_fields, self._selection.columns)):
                return None
            data, texts = parts
        read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        try:
            table = pyarrow.json.read_json(pa.BufferReader(data), read_options, options)
        except pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError:
            return None
        if table.num_rows != row_count:  # Arrow accepts two objects on a line, or one across lines
            return None
        [parsed] = table.combine_chunks().to_batches()
        batch = parsed.select(range(len(self._schema.to_arrow())))
        for path, array in arrays.iter_leaves(batch):
            if isinstance(array, pa.FloatingPointArray):
                magnitude = max(map(abs, arrays.compute_bounds(array)))
                if magnitude == np.inf or (magnitude >= arrays.EXACT_IN_FLOAT and _LONG_INTEGER.search(data)):
                    return None
            elif not all(self._schema.has_kind(path, trait) for trait in arrays.find_traits(array)):
                return None
        if (name := self._required_field) and (name not in batch.schema.names or batch.column(name).null_count):
            return None
        if self._selection.exact_values and not has_all_keys(parsed, data, self._is_padded):
            return None
        return batch if texts is None else json_fields.insert_texts(batch, self._schema.to_arrow(), texts)

    def _is_padded(self, path: Path) -> bool:
        columns = self._selection.columns
        return bool(columns and path[0] not in columns) or self._selection.is_padded(path)

    def _get_parse_options(self) -> pyarrow.json.ParseOptions | None:
        known, unselected = self._schema.to_arrow(), self._unselected.to_arrow()
        if not (self._options_key and self._options_key[0] is known and self._options_key[1] is unselected):
            self._options_key = (known, unselected)
            self._options = self._create_parse_options(known, unselected)
        return self._options

    def _create_parse_options(self, known: pa.Schema, unselected: pa.Schema) -> pyarrow.json.ParseOptions | None:
        field_kinds = [(path, self._schema.get_kind(path)) for path, _, _ in self._schema.iter_observations()]
        if any(self._selection.get_target(path) in ("json", "float16") for path, _ in field_kinds):
            return None
        if self._json_fields:
            if self._has_cast_in_json():
                return None
            schema = pa.schema(json_fields.get_index_type(pa.struct(known)))
            return pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
        selected = self._selection.columns
        if selected and len(known) == len(selected) and not any(kind == kinds.STRUCT for _, kind in field_kinds):
            return pyarrow.json.ParseOptions(explicit_schema=known, unexpected_field_behavior="ignore")
        schema = pa.schema([*known, *unselected])
        return pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")

    def _has_cast_in_json(self) -> bool:
        names = [format_path(path).removesuffix("[]") for path in self._json_fields]
        return any(
            cast == name or cast.startswith((f"{name}.", f"{name}["))
            for cast, target in self._selection.casts.items()
            for name in names
            if target != "struct"
        ) or any(self._selection.get_target(path) not in (None, "struct") for path in self._json_fields)

    def _parse_with_python(self, block: Block) -> list[dict[str, Any]]:
        valid_rows, irregular_count = [], len(self._shared_schema.source.shapes.irregular)
        schemas = [self._schema] if isinstance(self._selection, ScanSelection) else [self._shared_schema, self._schema]
        for origin, line in block.iter_lines():
            try:
                row, observer = self._observe_line(line, origin)
            except BadValueError as error:
                lacks_newline = block.is_unterminated and origin == block.locate_line(block.line_count - 1)
                if lacks_newline and isinstance(error, BadSyntaxError):
                    raise DataError(
                        origin, f": the file ends in an incomplete line ({error}) and seems truncated. Fetch it again."
                    ) from None
                self._reject_row(origin, str(error))
            else:
                is_regular = len(self._shared_schema.source.shapes.irregular) == irregular_count
                for schema in schemas if is_regular else ():
                    schema.add_all(observer.observations, origin)
                valid_rows.append(row)
        self._raise_irregular_field()
        return valid_rows

    def _observe_line(self, line: bytes, origin: RowLocation) -> tuple[dict[str, Any], RowObserver]:
        """Parse and cast one row, and record its shapes. Raises BadValueError."""
        row = self._parse_selected(line, origin)
        if (name := self._required_field) and ((value := row.get(name)) is None or _is_nan(value)):
            state = "missing" if name not in row else "null" if value is None else "NaN"
            raise BadValueError(f"field {quote_name(name)} is {state}")
        observer = RowObserver(row, line, self._selection, origin)
        shapes = observer.shapes if self._selection.exact_values else []
        if name and any(_keeps_type(path, name) and kind == UNTYPED for path, kind in shapes):
            raise BadValueError(f"field {quote_name(name)} is not text")
        for path, kind in shapes:
            if not _keeps_type(path, name):
                self._shared_schema.source.shapes.add(path, kind, origin)
        return row, observer

    def _raise_irregular_field(self) -> None:
        for path, origin in self._shared_schema.source.shapes.irregular.items():
            if not is_within(path, self._selection.json_fields):
                raise IrregularFieldError(f"field {quote_name(format_path(path))} is irregular in ", origin, ".")

    def _parse_selected(self, line: bytes, origin: RowLocation) -> dict[str, Any]:
        row = parse_line(line, keep_literals=bool(self._selection.casts))
        if not self._selection.columns:
            return row
        self._observe_spellings(origin, row)
        selected = {name: row.pop(name) for name in self._selection.columns if name in row}
        if len(self._unselected) < 1000 and not self._json_fields:
            with suppress(BadValueError, SchemaError):  # such rows stay on the slow path
                self._unselected.add_all(RowObserver(row, line, Selection(), origin).observations, origin)
        return selected

    def _create_batch(self, rows: list[dict[str, Any]]) -> pa.RecordBatch:
        if isinstance(self._selection, ScanSelection):
            return pa.RecordBatch.from_struct_array(pa.nulls(len(rows), pa.struct([])))
        schema = self._schema.to_arrow()
        paths = [path for path in self._json_fields if self._schema.has_kind(path, JSON_KIND)]
        texts, data_type = json_fields.extract_texts(rows, paths), json_fields.get_index_type(pa.struct(schema))
        try:
            array = pa.array(rows, data_type)
        except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:  # integers past 2**53 that do equal a float
            array = pa.array([_convert_to_floats(row, data_type) for row in rows], data_type)
        return json_fields.insert_texts(pa.RecordBatch.from_struct_array(array), schema, texts)


def _iter_valid_rows(block: Block) -> Iterator[tuple[RowLocation, dict[str, Any]]]:
    for origin, line in block.iter_lines():
        with suppress(BadValueError):
            yield origin, parse_line(line)


def _is_nan(value: Any) -> bool:
    return type(value) is float and math.isnan(value)


def _convert_to_floats(value: Any, data_type: pa.DataType) -> Any:
    if isinstance(value, dict):
        return {key: _convert_to_floats(member, data_type.field(key).type) for key, member in value.items()}
    if isinstance(value, list):
        return [_convert_to_floats(item, data_type.value_type) for item in value]
    return float(value) if type(value) is int and pa.types.is_floating(data_type) else value


def _keeps_type(path: tuple[str | int, ...], required_field: str | None) -> bool:
    """The required field stays text or a list of messages, and of it only a message's members may become JSON."""
    return path[0] == required_field and len(path) <= 2
