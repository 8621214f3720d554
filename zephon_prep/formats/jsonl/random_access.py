"""Random access to plain JSONL. One pass records row offsets; a row is exactly the object on its line."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import IO, Any

import msgspec

from zephon_prep.errors import DataError, RowLocation
from zephon_prep.formats.decoding import ByteSource, EncodedRow, Rows, require_row_count
from zephon_prep.formats.jsonl.lines import Block, read_blocks
from zephon_prep.formats.jsonl.rows import parse_line
from zephon_prep.schema.casts import BadValueError

_OFFSETS_PER_BLOCK = 32  # one offset for each 64 kB
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class JsonlRowDecoder:
    def __init__(self, stream: IO[bytes], row_count: int, location: str, columns: Sequence[str] | None) -> None:
        self._columns = columns
        self._starts, self._offsets = [0], [0]
        self._locations: list[RowLocation] = []
        for block in read_blocks(stream, location):
            for part in block.split(_OFFSETS_PER_BLOCK):
                self._starts.append(self._starts[-1] + part.row_count)
                self._offsets.append(self._offsets[-1] + len(part.data))
                self._locations.append(part.origin)
        require_row_count(self._starts[-1], row_count)

    def read(self, source: ByteSource, start: int, stop: int) -> list[Rows]:
        first, last = bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)
        lines = list(Block(source.read(self._offsets[first], self._offsets[last]), self._locations[first]).iter_lines())
        skipped = self._starts[first]
        return [[EncodedRow(self._decode_row, *line) for line in lines[start - skipped : stop - skipped]]]

    def _decode_row(self, row_location: RowLocation, line: bytes) -> dict[str, Any]:
        try:
            row = _decode_object(line)
        except ValueError, RecursionError:  # NaN or a byte order mark, unless the line is invalid
            try:
                row = parse_line(line)
            except BadValueError as error:
                raise DataError(row_location, f": {error}.") from None
        return row if self._columns is None else {name: row.get(name) for name in self._columns}
