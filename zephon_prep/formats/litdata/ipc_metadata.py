"""Read the IPC metadata that pyarrow does not expose: the offsets of blocks and of their buffers.

The metadata is FlatBuffers; field numbers are those of Arrow's File.fbs and Message.fbs.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from zephon_prep.formats.decoding import require_valid


class BlockMetadata(NamedTuple):
    row_count: int
    buffers: list[tuple[int, int]]  # start and end, from the start of the block
    is_compressed: bool


class _FlatBufferTable:
    def __init__(self, data: memoryview, pointer: int) -> None:
        self._data = data
        self._offset = pointer + self._read_integer("I", pointer)
        self._fields = self._offset - self._read_integer("i", self._offset)

    def get_offset(self, field: int) -> int:
        """Return the offset of a field's value, or 0 if it is absent."""
        slot = 4 + 2 * field
        offset = self._read_integer("H", self._fields + slot) if slot < self._read_integer("H", self._fields) else 0
        return self._offset + offset if offset else 0

    def get_table(self, field: int) -> _FlatBufferTable:
        require_valid(self.get_offset(field), "its Arrow metadata is incomplete")
        return _FlatBufferTable(self._data, self.get_offset(field))

    def get_long(self, field: int) -> int:
        return self._read_integer("q", offset) if (offset := self.get_offset(field)) else 0

    def get_structs(self, field: int, layout: str) -> list[Any]:
        return list(struct.iter_unpack(layout, self._data[self.get_vector(field, struct.calcsize(layout))]))

    def get_tables(self, field: int) -> Iterator[_FlatBufferTable]:
        pointers = self.get_vector(field, 4)
        return (_FlatBufferTable(self._data, pointer) for pointer in range(pointers.start, pointers.stop, 4))

    def get_string(self, field: int) -> memoryview:
        return self._data[self.get_vector(field, 1)]

    def get_vector(self, field: int, item_size: int) -> slice:
        if not (pointer := self.get_offset(field)):
            return slice(0, 0)
        start = pointer + self._read_integer("I", pointer) + 4
        end = start + self._read_integer("I", start - 4) * item_size
        require_valid(end <= len(self._data), "its Arrow metadata is truncated")
        return slice(start, end)

    def _read_integer(self, code: str, offset: int) -> int:
        require_valid(offset >= 0, "its Arrow metadata points outside itself")
        number: int = struct.unpack_from("<" + code, self._data, offset)[0]
        return number


def get_block_spans(footer: memoryview) -> list[tuple[int, int]]:
    """Return the start and end of each record batch, from the start of the IPC file."""
    return [(start, start + head + body) for start, head, body in _FlatBufferTable(footer, 0).get_structs(3, "<qi4xq")]


def get_footer_value(footer: memoryview, key: bytes) -> memoryview | None:
    """Return a view of one value of the file's custom metadata."""
    pairs = _FlatBufferTable(footer, 0).get_tables(4)
    return next((pair.get_string(1) for pair in pairs if pair.get_string(0) == key), None)


def get_metadata_size(block: memoryview) -> int:
    """Read the size from a block's first eight bytes."""
    return 8 + int.from_bytes(block[4:8], "little")


def parse_block_metadata(block: memoryview) -> BlockMetadata:
    body = get_metadata_size(block)
    batch = _FlatBufferTable(block[8:body], 0).get_table(2)
    buffers = [(body + start, body + start + length) for start, length in batch.get_structs(2, "<qq")]
    require_valid(all(body <= start <= end <= len(block) for start, end in buffers), "a buffer is outside its block")
    return BlockMetadata(batch.get_long(0), buffers, bool(batch.get_offset(3)))
