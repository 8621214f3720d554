"""CSV and TSV files, read in two passes: the first infers the columns' types, and the second converts the rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain

import pyarrow as pa

from zephon_prep.errors import DataError, RejectRow, RowLocation, create_corruption_error, quote_name
from zephon_prep.formats.base import HEAD_BYTES, RowCounts, SourceFormat, read_range
from zephon_prep.formats.csv.column_types import ColumnType
from zephon_prep.formats.csv.header import SAMPLE_BYTES, CsvHeader, find_header
from zephon_prep.formats.csv.records import QuotingError, TextRows, read_text_rows
from zephon_prep.formats.jsonl.decoder import ScanSelection
from zephon_prep.formats.jsonl.text import TextHead, TextLayout, decompress_head, open_text, reject_placeholder
from zephon_prep.schema.casts import TEXT_TARGETS, Selection
from zephon_prep.schema.observations import IrregularFieldError, Schema
from zephon_prep.schema.typed_batches import TypedBatches

MAX_RETAINED_BYTES = 128 << 20  # a file up to this size is parsed only once


class CsvFormat(SourceFormat):
    def recognize(self, head: bytes) -> bool:
        text = self._head.text
        if text.startswith(("<!", "<?", "<html", "<HTML", "version ")):
            reject_placeholder(text, self.location)
        if not head and self.name and self.name.is_compressed:
            raise create_corruption_error(self.location, "it is empty")
        return not text.startswith(('{"', '[{"', "PAR1"))

    @staticmethod
    def create_decoder(schema: Schema, selection: Selection, reject_row: RejectRow) -> _CsvDecoder:
        return _CsvDecoder(schema, selection, reject_row)

    @cached_property
    def _head(self) -> TextHead:
        return decompress_head(self.file, self.location, read_range(self.file, 0, HEAD_BYTES))

    @property
    def _layout(self) -> TextLayout:
        return TextLayout(self.codec, self._head.foreign_encoding, keeps_line_endings=True)

    @property
    def codec(self) -> str | None:
        return self._head.codec

    def read_header(self) -> CsvHeader | None:
        with open_text(self.file, self._layout, self.location) as stream:
            return find_header(stream.read(SAMPLE_BYTES), "\t" if self.info.name == "tsv" else ",", self.location)

    def read_field_names(self) -> list[str]:
        return header.names if (header := self.read_header()) else []

    def read_text_rows(
        self, header: CsvHeader, column_indices: Sequence[int], has_quoting: bool
    ) -> Iterator[tuple[TextRows, float]]:
        """Yield blocks of rows, each with the fraction of the file that has been read."""
        self.file.prefetch([(0, self.file.size)])
        with open_text(self.file, self._layout, self.location) as stream:
            stream.read(header.data_offset)
            for rows in read_text_rows(stream, header, column_indices, has_quoting, self.location):
                yield rows, min(1.0, self.file.tell() / self.file.size)


class _CsvDecoder:
    def __init__(self, schema: Schema, selection: Selection, reject_row: RejectRow) -> None:
        self._shapes, self._selection, self._reject_row = schema.source.shapes, selection, reject_row
        self._batches = TypedBatches(schema, selection, reject_row)
        self.progress = 0.0

    def decode(self, shard: CsvFormat, start: int, end: int | None, counts: RowCounts) -> Iterator[pa.RecordBatch]:
        counts.counted_in = "row"
        if start or not (header := shard.read_header()):
            return
        self._selection.check_letter_case(header.names, shard.location)
        columns = _select_columns(header, self._selection.columns, shard.location)
        types, blocks = self._infer_types(shard, header, columns)
        for name, index in columns.items():
            if header.names[index]:
                continue
            if types[name].data_type == pa.null():  # from a trailing delimiter
                del types[name]
            elif index and not self._selection.columns:  # pandas leaves the first column, its index, without a name
                raise DataError(
                    f"{shard.location} has values in column {index + 1}, but no name for it in the header. "
                    "Name it, remove any title above the header, or choose the other columns with --columns."
                )
        self._compare_with_other_shards(types, RowLocation(shard.location, 1, "row"))
        for rows, progress in () if isinstance(self._selection, ScanSelection) else blocks:
            self.progress = progress
            counts.rows += rows.batch.num_rows + len(rows.ragged_rows)
            batch = rows.batch.select([])
            if types:
                arrays = [kind.convert_values(rows.batch[str(columns[name])]) for name, kind in types.items()]
                batch = pa.RecordBatch.from_arrays(arrays, list(types))
            yield from self._add_rows(rows._replace(batch=batch))

    def flush(self) -> Iterator[pa.RecordBatch]:
        return self._batches.flush()

    def _infer_types(
        self, shard: CsvFormat, header: CsvHeader, columns: dict[str, int]
    ) -> tuple[dict[str, ColumnType], Iterable[tuple[TextRows, float]]]:
        """Run the first pass, and return the type of each column and the blocks for the second."""
        is_tsv = header.delimiter == "\t"

        def run_pass(has_quoting: bool) -> tuple[dict[str, ColumnType], Iterable[tuple[TextRows, float]]]:
            types = {name: ColumnType(self._is_text(name)) for name in columns}
            blocks = shard.read_text_rows(header, list(columns.values()), has_quoting)
            retained, size = [], 0
            for rows, progress in blocks:
                for column_type, values in zip(types.values(), rows.batch.columns, strict=True):
                    column_type.observe_values(values)
                size += rows.batch.get_total_buffer_size() + 200 * len(rows.ragged_rows)
                retained.append((rows, progress))
                if size > MAX_RETAINED_BYTES:
                    retained.clear()
                if not (is_tsv and has_quoting) and all(column_type.is_final for column_type in types.values()):
                    break
            if size > MAX_RETAINED_BYTES:
                return types, shard.read_text_rows(header, list(columns.values()), has_quoting)
            return types, chain((retained.pop(0) for _ in range(len(retained))), blocks)

        if is_tsv:  # many TSV files have no quoting, and their quotes are text
            with suppress(QuotingError):
                return run_pass(has_quoting=True)
        return run_pass(has_quoting=not is_tsv)

    def _compare_with_other_shards(self, types: dict[str, ColumnType], origin: RowLocation) -> None:
        """Record the types as shapes. If shards disagree, the build restarts with the column in `json_fields`."""
        for name, column_type in types.items() if self._selection.exact_values else ():
            if (path := (name,)) in self._selection.json_fields or self._selection.get_target(path):
                continue
            self._shapes.add_all((path, kind, origin) for kind in column_type.list_kinds())
            if path in self._shapes.irregular and not isinstance(self._selection, ScanSelection):
                raise IrregularFieldError(f"column {quote_name(name)} has another type in ", origin, ".")

    def _is_text(self, name: str) -> bool:
        return self._selection.get_target((name,)) in TEXT_TARGETS or (name,) in self._selection.json_fields

    def _add_rows(self, rows: TextRows) -> Iterator[pa.RecordBatch]:
        """Add the rows between the ragged ones separately, so that each keeps its number."""
        batch, origin = rows.batch, rows.origin
        for number, reason in rows.ragged_rows:
            if row_count := number - origin.number:
                yield from self._batches.add(batch.slice(0, row_count), origin)
            self._reject_row(origin._replace(number=number), reason)
            batch, origin = batch.slice(row_count), origin._replace(number=number + 1)
        if batch.num_rows:
            yield from self._batches.add(batch, origin)


def _select_columns(header: CsvHeader, selected: Sequence[str] | None, location: str) -> dict[str, int]:
    """Return the index of each selected column by name. A column without a name gets the one that pandas gives it."""
    indices: dict[str, int] = {}
    for index, stored_name in enumerate(header.names):
        name = stored_name or f"Unnamed: {index}"
        if name in indices and (not selected or name in selected):
            raise DataError(
                f"{location} has two columns named {quote_name(name)}, {indices[name] + 1} and {index + 1}. "
                "Rename one of them, or choose the others with --columns. The first row must be the header."
            )
        indices[name] = index
    return {name: indices[name] for name in selected if name in indices} if selected else indices
