"""litdata's `json` leaf: JSON text, or a tagged binary form of the same values."""

import json
import struct
from collections.abc import Callable
from typing import Any

from zephon_prep.formats.decoding import require_valid

_MAX_TAG = 32  # JSON text starts with a printable character


def unpack_json(data: bytes) -> Any:
    return json.loads(data) if data[0] > _MAX_TAG else _PackedJsonReader(data).read_value()


class _PackedJsonReader:
    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def read_value(self) -> Any:
        return _READERS_BY_TAG[self.read_bytes(1)[0]](self)

    def read_bytes(self, size: int) -> bytes:
        start, self._offset = self._offset, self._offset + size
        require_valid(self._offset <= len(self._data), "a JSON value is truncated")
        return self._data[start : self._offset]

    def read_count(self) -> int:
        count = int.from_bytes(self.read_bytes(4), "little")
        require_valid(count <= len(self._data), "a JSON value declares more members than it has bytes")
        return count

    def read_string(self) -> str:
        return self.read_bytes(self.read_count()).decode()

    def read_numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self.read_bytes(count * struct.calcsize(code))))

    def read_records(self) -> list[dict[str, Any]]:
        count = self.read_count()
        keys = [self.read_string() for _ in range(self.read_count())]
        return [{key: self.read_value() for key in keys} for _ in range(count)]


_READERS_BY_TAG: dict[int, Callable[[_PackedJsonReader], Any]] = {
    0: lambda reader: json.loads(reader.read_bytes(reader.read_count())),
    1: lambda reader: [reader.read_string() for _ in range(reader.read_count())],
    2: lambda reader: reader.read_numbers("q", reader.read_count()),
    3: lambda reader: reader.read_numbers("d", reader.read_count()),
    4: lambda reader: reader.read_numbers("?", reader.read_count()),
    5: lambda reader: {reader.read_string(): reader.read_value() for _ in range(reader.read_count())},
    6: _PackedJsonReader.read_records,
    # Scalars have a second tag, used inside records.
    **dict.fromkeys((7, 17), _PackedJsonReader.read_string),
    **dict.fromkeys((8, 18), lambda reader: reader.read_numbers("q", 1)[0]),
    **dict.fromkeys((9, 19), lambda reader: reader.read_numbers("d", 1)[0]),
    **dict.fromkeys((10, 20), lambda reader: reader.read_numbers("?", 1)[0]),
    **dict.fromkeys((11, 16), lambda _: None),
}
