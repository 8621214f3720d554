"""Find a CSV file's delimiter and header in its first rows."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from zephon_prep.errors import DataError, quote_name

SAMPLE_BYTES = 128_000  # below the field size limit of the csv module
MAX_SAMPLE_ROWS = 200
DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([\t -!#-~])"?[,;\t]*(?:\r\n?|\n)', re.I)
_NUMBER = re.compile(r"\s*[-+]?[0-9]+([.,][0-9]+)?(e[-+]?[0-9]+)?\s*", re.I)
_VARIABLE_PARTS = re.compile(r"(?P<url>\bhttps?://\S+)|(?P<email>(?<!\S)[^\s@]+@\S+)|(?P<digits>[0-9]+)")


class CsvHeader(NamedTuple):
    delimiter: str
    names: list[str]
    data_offset: int  # in bytes of UTF-8


class _SampleRow(NamedTuple):
    cells: list[str]
    end_offset: int  # in characters
    follows_empty_row: bool

    @property
    def has_only_first_cell(self) -> bool:
        return not "".join(self.cells[1:]).strip()


class _Candidate:
    """The rows of a sample that are not empty, as one delimiter splits them."""

    def __init__(self, text: str, start: int, delimiter: str, is_whole_file: bool) -> None:
        self.delimiter = delimiter
        self.rows = _split_rows(text, start, delimiter, is_whole_file)
        widths = Counter(len(row.cells) for row in self.rows)
        self.width, self.regular_count = widths.most_common(1)[0] if widths else (0, 0)
        self.header_index = next((index for index, row in enumerate(self.rows) if not row.has_only_first_cell), 0)

    @property
    def starts_with_header(self) -> bool:
        return self.width > 1 and self.header_index == 0 and len(self.rows[0].cells) == self.width

    @property
    def starts_with_title(self) -> bool:
        """Whether rows of one cell precede a regular table, whose first row is evidently a header."""
        table = self.rows[self.header_index :]
        if not self.header_index or len(table) < 2 or any(len(row.cells) != len(table[0].cells) for row in table):
            return False
        names = table[0].cells
        if not all(map(str.strip, names[1:])) or any(map(_NUMBER.fullmatch, names)):
            return False
        return self.has_gap_above_header or bool(self.find_numeric_columns())

    @property
    def has_gap_above_header(self) -> bool:
        header, first_row = self.rows[self.header_index : self.header_index + 2]
        return header.follows_empty_row and not first_row.follows_empty_row

    def find_numeric_columns(self, header_index: int | None = None) -> list[int]:
        header, *rows = (row.cells for row in self.rows[header_index or self.header_index :])
        columns = zip(*(cells for cells in rows if len(cells) == len(header)), strict=True)
        return [i for i, cells in enumerate(columns) if any(cells) and all(map(_NUMBER.fullmatch, filter(None, cells)))]


def find_header(sample: bytes, default_delimiter: str, location: str) -> CsvHeader | None:
    """Return the header of a file that starts with `sample`, or None if it has no rows.

    Raises DataError if the delimiter or the header is ambiguous.
    """
    text, is_whole_file = sample.decode(errors="surrogateescape"), len(sample) < SAMPLE_BYTES
    start, delimiters = int(text.startswith("\ufeff")), default_delimiter + DELIMITERS.replace(default_delimiter, "")
    if declaration := _SEPARATOR_LINE.match(text, start):
        start, delimiters = declaration.end(), declaration[1]
    candidates = [
        _Candidate(text, start, delimiter, is_whole_file)
        for delimiter in delimiters
        if delimiter in text or delimiter == delimiters[0]
    ]
    if not candidates[0].rows:
        if is_whole_file:
            return None
        raise DataError(f"{location} has no complete header in its first {SAMPLE_BYTES:,} bytes.")
    chosen = _choose_candidate([candidate for candidate in candidates if candidate.rows], location)
    header = chosen.rows[chosen.header_index]
    if re.search("[\0\udc80-\udcff]", text[: header.end_offset]):
        raise DataError(f"{location} (header): the text is not UTF-8. Save the file as UTF-8.")
    if not declaration:
        _reject_numeric_names(chosen, location)
        _reject_names_like_values(chosen, location)
        _reject_padded_delimiter(chosen, location)
        _reject_delimited_title(chosen, location)
    return CsvHeader(chosen.delimiter, list(map(str.strip, header.cells)), len(text[: header.end_offset].encode()))


def _split_rows(text: str, start: int, delimiter: str, is_whole_file: bool) -> list[_SampleRow]:
    def read_rows(is_strict: bool, has_quoting: bool) -> list[_SampleRow]:
        stream, rows, follows_empty_row = io.StringIO(text, newline=""), list[_SampleRow](), False
        stream.seek(start)
        quoting = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
        try:
            for cells in csv.reader(stream, delimiter=delimiter, strict=is_strict, quoting=quoting):  # type: ignore[arg-type]
                if len(rows) == MAX_SAMPLE_ROWS or (stream.tell() == len(text) and not is_whole_file):
                    break
                if not (is_empty := not "".join(cells).strip(" \t")):
                    rows.append(_SampleRow(cells, stream.tell(), follows_empty_row))
                follows_empty_row = is_empty
        except csv.Error:
            if is_whole_file or stream.tell() < len(text):
                raise
        return rows

    with suppress(csv.Error):
        return read_rows(is_strict=True, has_quoting=True)
    return read_rows(is_strict=False, has_quoting=delimiter != "\t")


def _choose_candidate(candidates: list[_Candidate], location: str) -> _Candidate:
    """Return the candidate that gives a table. The first has the delimiter that the file's suffix implies."""
    default = candidates[0]
    tables = [candidate for candidate in candidates if candidate.starts_with_header]
    tables = tables or [candidate for candidate in candidates if candidate.starts_with_title]
    if len(tables) == 1:
        _reject_single_column(tables[0], default, location)
    if len(tables) == 1 or (default in tables and default.delimiter == "\t"):
        return tables[0]
    if tables:
        if len(consistent := list(filter(_is_consistent, tables))) == 1:
            return consistent[0]
        first, second = (quote_name(candidate.delimiter) for candidate in tables[:2])
        raise DataError(
            f"{location} is a table with either {first} or {second} as its delimiter. "
            f"Declare the delimiter in a first line, such as sep={tables[1].delimiter}"
        )
    for candidate in sorted(candidates, key=lambda candidate: candidate.width < 2):
        first_row, delimiter = candidate.rows[0], quote_name(candidate.delimiter)
        is_regular = candidate.regular_count >= 0.8 * (len(candidate.rows) - max(1, candidate.header_index))
        if len(first_row.cells) > 1 or (candidate.width > 1 and (candidate is default or is_regular)):
            filled_count = sum(map(bool, first_row.cells))
            raise DataError(
                f"{location} has no clear header: with the delimiter {delimiter}, its first row has {filled_count} "
                f"and most rows have {candidate.width} fields. Remove any title above the header, name every column, "
                f"and quote the values that contain {delimiter}."
            )
    default.header_index = 0  # a single column
    return default


def _reject_single_column(table: _Candidate, default: _Candidate, location: str) -> None:
    """Raise DataError if the title of `table` may be the name of one column, whose values contain its delimiter."""
    is_bare_title = table.header_index and len(table.rows[0].cells) == 1 and not table.has_gap_above_header
    if is_bare_title and all(len(row.cells) == 1 for row in default.rows):
        raise DataError(
            f"{location} is either one column whose values contain {quote_name(table.delimiter)}, or a table with "
            f"that delimiter below a title. Remove the title, or declare one column with the first line "
            f"sep={default.delimiter}"
        )


def _is_consistent(candidate: _Candidate) -> bool:
    """Return whether `csv.Sniffer` accepts the delimiter. It gets no quotes, on which its time can be exponential."""
    lines = (candidate.delimiter.join("x" * len(row.cells)) for row in candidate.rows[candidate.header_index :])
    try:
        csv.Sniffer().sniff("\n".join(lines), candidate.delimiter)
    except csv.Error:
        return False
    return True


def _reject_numeric_names(candidate: _Candidate, location: str) -> None:
    """Raise DataError if the header may be a row of data, since each column of numbers has a number as its name."""
    names = candidate.rows[candidate.header_index].cells
    numbered = [name for name in names if name]
    if numbered == list(map(str, range(len(numbered)))):  # pandas' default names
        return
    columns = candidate.find_numeric_columns() if len(candidate.rows) > 1 else range(len(names))
    matches = [_NUMBER.fullmatch(names[index]) for index in columns if names[index]]
    if matches and (all(matches) if len(candidate.rows) > 1 else any(matches)):
        raise DataError(
            f"{location} seems to have no header, since its first row has numbers where names are expected. "
            f"Add a header. If that row is the header, put the line sep={candidate.delimiter} above it."
        )


def _reject_names_like_values(candidate: _Candidate, location: str) -> None:
    """Raise DataError if a name equals a value in its column, apart from their digits, URLs and email addresses."""

    def mask_cell(cell: str) -> str:
        return _VARIABLE_PARTS.sub(lambda match: f"\0{match.lastgroup}", cell.strip())

    names, *rows = (row.cells for row in candidate.rows[candidate.header_index :])
    for index, name in enumerate(names):
        masked_name, values = mask_cell(name), (cells[index] for cells in rows if len(cells) == len(names))
        if masked_name and not _NUMBER.fullmatch(name) and masked_name in map(mask_cell, values):
            raise DataError(
                f"{location} seems to have no header, or to repeat it, since column {index + 1} of its first row is "
                f"like the values below. Give it one header. If that row is the header, put the line "
                f"sep={candidate.delimiter} above it."
            )


def _reject_padded_delimiter(candidate: _Candidate, location: str) -> None:
    """Raise DataError if a space follows each delimiter of the header, and some in the rows."""
    names, *rows = ([cell[:1] == " " for cell in row.cells[1:]] for row in candidate.rows[candidate.header_index :])
    if names and all(names) and any(map(any, rows)):
        raise DataError(
            f"{location} has a space after each delimiter, which may or may not belong to the values. Remove those "
            f"spaces, or keep them with the line sep={candidate.delimiter} above the header."
        )


def _reject_delimited_title(candidate: _Candidate, location: str) -> None:
    """Raise DataError if the header may be a title that contains the delimiter, and the next row the header."""
    if len(rows := candidate.rows[candidate.header_index :]) < 3:
        return
    first, second, third = rows[:3]
    is_padded = len(first.cells) > 1 and all(cell[:1] == " " for cell in first.cells[1:])
    is_separated = second.follows_empty_row and not third.follows_empty_row
    has_names = all(second.cells) and not any(map(_NUMBER.fullmatch, second.cells))
    if (is_padded or is_separated) and has_names and candidate.find_numeric_columns(candidate.header_index + 1):
        raise DataError(
            f"{location} has no clear header: its first row may be a title, and its second the header. Remove the "
            f"title. If the first row is the header, put the line sep={candidate.delimiter} above it."
        )
