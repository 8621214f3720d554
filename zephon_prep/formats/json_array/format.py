"""A JSON array, read as JSONL whose lines are the array's elements."""

from collections.abc import Iterator
from functools import cached_property
from typing import IO

from zephon_prep.formats.base import HEAD_BYTES, SourceFormat, read_range
from zephon_prep.formats.json_array.scanner import read_element_blocks
from zephon_prep.formats.jsonl.format import JsonlFormat
from zephon_prep.formats.jsonl.lines import Block
from zephon_prep.formats.jsonl.text import TextLayout, decompress_head


class JsonArrayFormat(JsonlFormat):
    def recognize(self, head: bytes) -> bool:
        return decompress_head(self.file, self.location, head).text.startswith("[")

    @cached_property
    def layout(self) -> TextLayout:
        head = decompress_head(self.file, self.location, read_range(self.file, 0, HEAD_BYTES))
        return TextLayout(head.codec, head.foreign_encoding)

    get_initial_ranges = staticmethod(SourceFormat.get_initial_ranges)

    def check_complete(self) -> None:
        self.read_index_entry("")

    def read_row_blocks(self, start: int, end: int | None, exact_values: bool) -> Iterator[Block]:
        if exact_values:
            return self.read_blocks(start, end)
        # Format 1 reads every JSON file as lines.
        return JsonlFormat(self.info, self.file, self.location, self.name).read_blocks(start, end)

    @property
    def is_seekable(self) -> bool:
        return False

    def _split_stream(self, stream: IO[bytes], start: int = 0, end: int | None = None) -> Iterator[Block]:
        return read_element_blocks(stream, self.location)
