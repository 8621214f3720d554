"""Split a JSONL stream into blocks of complete lines."""

import codecs
from collections.abc import Iterator
from typing import IO

import numpy as np
import numpy.typing as npt

from zephon_prep.errors import DataError, RowLocation

BLOCK_BYTES = 2 << 20
MAX_LINE_BYTES = 256_000_000
_MAX_INDENTATION = 32
_NEWLINE, _OPEN_BRACE, _SPACE, _TAB, _RETURN = b"\n{ \t\r"


class Block:
    """Complete lines from one shard. `row_count` counts those that are not blank, independently of any parser."""

    def __init__(self, data: bytes | memoryview, origin: RowLocation) -> None:
        self.data = memoryview(data)
        self.origin = origin
        text = np.frombuffer(data, np.uint8)
        self._ends = find_true_indices(text == _NEWLINE) + 1
        self.is_unterminated = bool(text[-1] != _NEWLINE)
        if self.is_unterminated:
            self._ends = np.append(self._ends, len(text))
        self.line_count = self.row_count = len(self._ends)
        first_bytes = text[self._ends[:-1]]
        if text[0] != _OPEN_BRACE or (first_bytes != _OPEN_BRACE).any():
            first_bytes = np.append(text[0], first_bytes)
            ambiguous = np.flatnonzero((first_bytes != _OPEN_BRACE) & (first_bytes != _NEWLINE))
            self.row_count -= int(np.count_nonzero(first_bytes == _NEWLINE))
            self.row_count -= self._count_blank_lines(text, ambiguous)

    def _count_blank_lines(self, text: npt.NDArray[np.uint8], lines: npt.NDArray[np.int64]) -> int:
        """Count the blank ones among `lines`. Indentation is skipped for all lines at once."""
        offsets = np.append(0, self._ends)[lines]
        blank_count = 0
        for _ in range(_MAX_INDENTATION):
            if not len(lines):
                break
            characters = text.take(offsets, mode="clip")
            is_undecided = (characters != _OPEN_BRACE) & (characters != _NEWLINE)
            is_space = (characters == _SPACE) | (characters == _TAB) | (characters == _RETURN)
            blank_count += int(np.count_nonzero(characters == _NEWLINE))
            blank_count += self._count_blank_lines_slowly(lines[is_undecided & ~is_space])
            lines, offsets = lines[is_space], offsets[is_space] + 1
        return blank_count + self._count_blank_lines_slowly(lines)

    def _count_blank_lines_slowly(self, lines: npt.NDArray[np.int64]) -> int:
        return sum(is_blank(bytes(self._slice_lines(line, line + 1))) for line in lines.tolist())

    def iter_lines(self) -> Iterator[tuple[RowLocation, bytes]]:
        """Yield the lines that are not blank."""
        for offset, line in enumerate(bytes(self.data).split(b"\n")):
            if not is_blank(line):
                yield self.locate_line(offset), line

    def locate_line(self, line: int) -> RowLocation:
        return self.origin._replace(number=self.origin.number + line)

    def split(self, part_count: int) -> list[Block]:
        step = -(-self.line_count // part_count)
        return [
            Block(self._slice_lines(first, min(first + step, self.line_count)), self.locate_line(first))
            for first in range(0, self.line_count, step)
        ]

    def _slice_lines(self, first: int, stop: int) -> memoryview:
        return self.data[int(self._ends[first - 1]) if first else 0 : int(self._ends[stop - 1])]


def find_true_indices(mask: npt.NDArray[np.bool_]) -> npt.NDArray[np.int64]:
    """As `np.flatnonzero`, but eight elements at a time, which is a third faster if few are set."""
    packed = np.packbits(mask)
    groups = np.flatnonzero(packed != 0)
    bits = np.flatnonzero(np.unpackbits(packed[groups]).view(bool))
    indices: npt.NDArray[np.int64] = 8 * groups[bits >> 3] + (bits & 7)
    return indices


def is_blank(line: bytes) -> bool:
    return not line.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n")


def read_blocks(stream: IO[bytes], shard: str, start: int = 0, end: int | None = None) -> Iterator[Block]:
    """Yield the lines that begin in [start, end). Adjacent ranges share no line and miss none."""
    position = start
    if start and end is not None:
        position = stream.seek(start - 1)
        while position < end and (skipped := stream.readline(BLOCK_BYTES)):
            position += len(skipped)
            if skipped.endswith(b"\n"):
                break
    origin = RowLocation(shard, 1, after_byte=start)
    while end is None or position < end:
        data = stream.read(BLOCK_BYTES if end is None else min(BLOCK_BYTES, end - position))
        if not data:
            return
        if not data.endswith(b"\n"):
            max_rest_bytes = MAX_LINE_BYTES - (len(data) - 1 - data.rfind(b"\n"))
            rest = stream.readline(max_rest_bytes + 1)
            if len(rest) > max_rest_bytes and not rest.endswith(b"\n"):
                raise DataError(
                    origin._replace(number=origin.number + data.count(b"\n")),
                    f": the line is longer than the limit of {MAX_LINE_BYTES // 10**6} MB. Split that row.",
                )
            data += rest
        block = Block(data, origin)
        yield block
        position += len(data)
        origin = block.locate_line(block.line_count)
