"""Split a CSV stream into blocks of complete rows, and parse them as text with Arrow.

Arrow's parser accepts a quote that is never closed, and so merges rows. Quotes are therefore checked here first.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from zephon_prep.errors import DataError, RowLocation, format_count
from zephon_prep.formats.csv.header import CsvHeader
from zephon_prep.formats.jsonl.lines import BLOCK_BYTES, MAX_LINE_BYTES, find_true_indices

type _Bytes = npt.NDArray[np.uint8]
type _Indices = npt.NDArray[np.int64]

_QUOTE, _NEWLINE, _RETURN, _SPACE = b'"\n\r '


class QuotingError(DataError):
    """A quote that RFC 4180 forbids. It is likely to be ordinary text if the file is TSV."""


class TextRows(NamedTuple):
    """Consecutive rows. Rows are numbered from the first below the header, and empty rows have no number."""

    batch: pa.RecordBatch  # a string column for each selected index; an empty cell is null
    origin: RowLocation
    ragged_rows: list[tuple[int, str]]  # the number of each row that `batch` omits, and the reason


class _Quotes(NamedTuple):
    """The runs of adjacent quotes in a block."""

    starts: _Indices
    is_open: npt.NDArray[np.bool_]  # whether a field is open before the first run, and after each
    misplaced: _Indices  # the runs that close a field in its middle
    has_quoted_field: bool


def read_text_rows(
    stream: IO[bytes], header: CsvHeader, column_indices: Sequence[int], has_quoting: bool, shard: str
) -> Iterator[TextRows]:
    """Yield the rows of `stream`, which is positioned after the header."""
    origin, delimiter = RowLocation(shard, 1, "row"), ord(header.delimiter)
    pending, is_last, has_quoted_field = b"", False, False
    while not is_last:
        more = stream.read(max(BLOCK_BYTES, len(pending)))  # doubling keeps the rescans linear
        is_last = not more
        # The first line feed gives each byte a predecessor, and keeps Arrow from removing a byte order mark.
        data = b"".join([b"\n", pending, more or b"\n"])
        text = np.frombuffer(data, np.uint8)
        ends, quotes = _find_line_ends(text), None
        if has_quoting and b'"' in data:
            quotes = _find_quotes(text, delimiter)
            ends = ends[~quotes.is_open[np.searchsorted(quotes.starts, ends)]]
            has_quoted_field |= quotes.has_quoted_field
        rows = pa.Array.from_buffers(pa.large_binary(), len(ends) - 1, [None, pa.py_buffer(ends), pa.py_buffer(data)])
        is_empty = _find_empty_rows(rows, text, ends, delimiter, has_quoting)
        locate_byte = partial(_locate_byte, origin, ends, is_empty)
        if quotes and len(quotes.misplaced):
            raise QuotingError(
                locate_byte(quotes.misplaced[0]),
                ": text follows the closing quote of a field, so the rows cannot be told apart. "
                'Write a quote inside a quoted field as "", without a backslash.',
            )
        pending = data[ends[-1] :]
        if (is_last and pending) or len(pending) > MAX_LINE_BYTES:
            symptom = "" if is_last else f" within the limit of {MAX_LINE_BYTES // 10**6} MB for a row"
            raise (DataError if has_quoted_field or not quotes else QuotingError)(
                locate_byte(ends[-1]), f": a field is not closed{symptom}. The file is truncated, or has a stray quote."
            )
        if (offset := _find_invalid_utf8(data, int(ends[-1]))) is not None:
            raise DataError(locate_byte(offset), ": the text is not UTF-8. Save the file as UTF-8.")
        if row_count := len(rows) - int(is_empty.sum()):
            content = pa.py_buffer(data)[: int(ends[-1])]
            if is_empty.any():
                content = pa.py_buffer(
                    text[: ends[-1]][np.repeat(np.append(True, ~is_empty), np.diff(ends, prepend=0))]
                )
            parsed = _parse_block(content, header, column_indices, has_quoting, origin)
            if (parsed_count := parsed.batch.num_rows + len(parsed.ragged_rows)) != row_count:
                raise DataError(origin, f": {row_count:,} rows were counted but {parsed_count:,} were parsed.")
            yield parsed
            origin = origin._replace(number=origin.number + row_count)


def _locate_byte(origin: RowLocation, ends: _Indices, is_empty: npt.NDArray[np.bool_], offset: int) -> RowLocation:
    index = int(np.searchsorted(ends, offset, "right")) - 1
    return origin._replace(number=origin.number + index - int(is_empty[:index].sum()))


def _find_line_ends(text: _Bytes) -> _Indices:
    """Return the offset after each LF, CRLF or CR. A CR in the last byte may be half of a CRLF, so it ends no line."""
    ends = find_true_indices(text <= _RETURN) + 1
    last, following = text[ends - 1], text.take(ends, mode="clip")
    is_lone_return = (last == _RETURN) & (following != _NEWLINE) & (ends < len(text))
    line_ends: _Indices = ends[(last == _NEWLINE) | is_lone_return]
    return line_ends


def _find_quotes(text: _Bytes, delimiter: int) -> _Quotes:
    """Follow the parser's state through the quotes of `text`, which starts with a line feed.

    A run of even length never changes the state. An odd one closes an open field; otherwise it opens one if it is
    at the start of a field, and is text if it is not.
    """
    is_separator = np.zeros(256, bool)
    is_separator[[delimiter, _NEWLINE, _RETURN]] = True
    offsets = find_true_indices(text == _QUOTE)
    is_first = np.diff(offsets, prepend=-1) != 1
    starts, stops = offsets[is_first], offsets[np.append(is_first[1:], True)] + 1
    is_odd, starts_field = ((stops - starts) & 1).astype(bool), is_separator[text[starts - 1]]
    toggle_counts = np.cumsum(is_odd & starts_field)
    counts_at_reset = np.maximum.accumulate(toggle_counts * (is_odd & ~starts_field))
    is_open = np.append(False, ((toggle_counts - counts_at_reset) & 1).astype(bool))
    closes_field = (is_open[:-1] | starts_field) & ~is_open[1:]
    ends_field = is_separator[text.take(stops, mode="clip")] | (stops == len(text))
    return _Quotes(starts, is_open, starts[closes_field & ~ends_field], bool(closes_field.any()))


def _find_empty_rows(
    rows: pa.Array, text: _Bytes, ends: _Indices, delimiter: int, has_quoting: bool
) -> npt.NDArray[np.bool_]:
    """Return for each row whether it holds nothing but delimiters, spaces and empty quoted fields."""
    first, second = text[ends[:-1]], text.take(ends[:-1] + 1, mode="clip")
    is_empty: npt.NDArray[np.bool_] = (
        (first <= _SPACE) | (first == delimiter) | ((first == _QUOTE) & (second == _QUOTE))
    )
    if is_empty.any():
        cell = r'(""|[ \t]*)' if has_quoting else r"[ \t]*"
        matches = pc.match_substring_regex(rows, rf"^{cell}(\x{delimiter:02x}{cell})*[\r\n]*$")
        is_empty = np.from_dlpack(matches.cast(pa.uint8())).view(bool)
    return is_empty


def _find_invalid_utf8(data: bytes, size: int) -> int | None:
    buffers = [None, pa.py_buffer(np.array([0, size])), pa.py_buffer(data)]
    try:  # Arrow validates several times as fast as `bytes.decode`
        pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        try:
            data.decode()
        except UnicodeDecodeError as error:
            return error.start
    return None


def _parse_block(
    content: pa.Buffer, header: CsvHeader, column_indices: Sequence[int], has_quoting: bool, origin: RowLocation
) -> TextRows:
    ragged_rows = []

    def record_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        reason = f"the row has {format_count(row.actual_columns, 'field')}, but the header has {row.expected_columns}"
        ragged_rows.append((origin.number + row.number - 1, reason))
        return "skip"

    names, selected = list(map(str, range(len(header.names)))), list(map(str, column_indices))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char='"' if has_quoting else False,
            newlines_in_values=has_quoting,
            invalid_row_handler=record_ragged_row,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            default_column_type=pa.string(),
            null_values=[""],
            strings_can_be_null=True,
            include_columns=selected or names[:1],
        ),
    )
    batches = table.combine_chunks().to_batches()
    batch = batches[0] if batches else pa.RecordBatch.from_struct_array(pa.nulls(0, pa.struct(table.schema)))
    return TextRows(batch.select(selected), origin, ragged_rows)
