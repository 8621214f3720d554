"""Read the list of a --drop: one value a line, or a column of a table."""

import csv
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import IO

from xxhash import xxh3_128

from zephon_prep.errors import PrepError, ShardError, quote_name
from zephon_prep.formats.base import HEAD_BYTES
from zephon_prep.formats.jsonl.text import TextLayout, decompress_head, open_text
from zephon_prep.pipeline.filters.value_sets import encode_value_set
from zephon_prep.storage import Storage, urls

MAX_LINES = 20_000_000
BLOCK_BYTES = 4 << 20
_OTHER_FORMAT = re.compile(
    r"<!doctype|<html|<\?xml|version https://git-lfs|\{\s*\"|\[\s*[\"\d{]|PAR1|PK\x03|.*\0", re.I | re.S
)
_TABLE_NAME = re.compile(r".*\.[ct]sv(\.\w+)?", re.I)
_COMMENT = re.compile(r"\s+#(\s.*)?$")


class DropList:
    """Reads the list once for its digest, and again only if a task needs its values."""

    def __init__(self, field: str, url: str, storage: Storage) -> None:
        self._field, self._url, self._storage = field, url, storage
        self._label = f"--drop {quote_name(field)}: {urls.redact_url(url)}"
        digest, line_count = xxh3_128(), 0
        for block in self._read_blocks():
            if not line_count:
                self._find_column(block)  # for its errors
            digest.update(block)
            if (line_count := line_count + block.count(b"\n")) > MAX_LINES:
                raise PrepError(f"{self._label} has more than the limit of {MAX_LINES:,} lines.")
        self.digest, self.is_empty = digest.hexdigest(), not line_count

    def encode_values(self) -> bytearray:
        return encode_value_set(self._read_values())

    def _read_values(self) -> Iterator[list[str]]:
        digest, blocks = xxh3_128(), self._read_blocks()
        column = self._find_column(first_block := next(blocks, b""))
        for block in chain([first_block], blocks):
            digest.update(block)
            lines = block.decode().replace("\ufeff", "").split("\n")  # concatenated files have several marks
            if column:
                delimiter, index = column
                try:
                    yield [row[index] for row in csv.reader(lines, delimiter=delimiter) if len(row) > index]
                except csv.Error as error:
                    raise PrepError(f"{self._label} is not a valid table: {error}.") from None
            else:
                yield list(map(_parse_line, lines)) if b'"' in block or b"#" in block else lines
        if digest.hexdigest() != self.digest:
            raise PrepError(f"{self._label} changed during the build. Run the command again.")

    def _find_column(self, first_block: bytes) -> tuple[str, int] | None:
        """Return the delimiter of a table and the index of the field's column, or None for a plain list."""
        lines = [line for line in first_block[:HEAD_BYTES].decode(errors="ignore").split("\n") if line.strip()]
        tables = {delimiter: [next(csv.reader([line], delimiter=delimiter)) for line in lines] for delimiter in ",;\t"}
        for delimiter, rows in tables.items():
            for cells in ([cell.strip().casefold() for cell in row] for row in rows if len(row) > 1):
                if self._field.casefold() in cells:
                    return delimiter, cells.index(self._field.casefold())
        has_columns = any(len(row) > 1 for rows in tables.values() for row in rows)
        has_tabs = any("\t" in _COMMENT.sub("", line).strip() for line in lines if not line.startswith("#"))
        if has_tabs or (has_columns and _TABLE_NAME.fullmatch(urls.get_path(self._url))):
            raise PrepError(f"{self._label} has several columns, and no header names one {quote_name(self._field)}.")
        return None

    def _read_blocks(self) -> Iterator[bytes]:
        """Yield whole lines as UTF-8, each ended by a line feed."""
        location = urls.redact_url(self._url)
        try:
            if (entry := self._storage.stat(self._url)) is None:
                raise PrepError(f"{self._label} is a directory, not a list.")
            with ThreadPoolExecutor(self._storage.connections) as pool, self._storage.open(entry, pool) as file:
                file.prefetch([(0, file.size)])
                head = decompress_head(file, location, file.read(HEAD_BYTES))
                if _OTHER_FORMAT.match(head.text):
                    raise PrepError(f"{self._label} is HTML, JSON or a binary file, not text with one value a line.")
                with open_text(file, TextLayout(head.codec, head.encoding), location) as stream:
                    yield from _split_blocks(stream)
                file.confirm_unchanged()
        except ShardError as error:
            raise PrepError(f"cannot read the list of --drop {quote_name(self._field)}: {error}") from None


def _split_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    while block := stream.read(BLOCK_BYTES) + stream.readline():
        yield block if block.endswith(b"\n") else block + b"\n"


def _parse_line(line: str) -> str:
    if quoted := re.fullmatch(r'\s*"((?:[^"]|"")*)"\s*(#.*)?', line) if '"' in line else None:
        return quoted[1].replace('""', '"')
    return _COMMENT.sub("", line) if "#" in line else line
