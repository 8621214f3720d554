"""WebDataset tar as a source format: adjacent members whose names agree up to the first dot are one row."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from zephon_prep.errors import DataError, RejectRow, RowLocation, quote_name
from zephon_prep.formats.base import HEAD_BYTES, RowCounts, SourceFormat, read_range
from zephon_prep.formats.compression import detect_codec
from zephon_prep.formats.jsonl.text import TextLayout, open_text
from zephon_prep.formats.python_rows import MAX_VALUE_BYTES, Row, RowBuffer
from zephon_prep.formats.tar_members import read_members
from zephon_prep.schema.casts import BadValueError, Selection
from zephon_prep.schema.observations import Schema

KEY_FIELD = "__key__"
_METADATA_MEMBER = re.compile(r"__[^/]*__($|/)")  # WebDataset's convention
_DOCUMENTATION = ("README", "LICENSE")
_validate_json = msgspec.json.Decoder(msgspec.Raw).decode


class TarFormat(SourceFormat):
    @cached_property
    def codec(self) -> str | None:
        head = read_range(self.file, 0, HEAD_BYTES)
        return None if head[257:262] == b"ustar" else detect_codec(head)  # a name may start like a signature

    @staticmethod
    def create_decoder(schema: Schema, selection: Selection, reject_row: RejectRow) -> _SampleDecoder:
        return _SampleDecoder(RowBuffer(schema, selection, reject_row), selection, reject_row)

    def read_rows(self, start: int, end: int | None) -> Iterator[Any]:
        return ({KEY_FIELD: key, **members} for key, members in (() if start else self.read_samples()))

    def read_samples(self) -> Iterator[tuple[str, dict[str, bytes]]]:
        """Yield each key, with the content of its members by extension."""
        self.file.prefetch([(0, self.file.size)])
        current_key, members, keys = "", dict[str, bytes](), _KeyLog()
        with open_text(self.file, TextLayout(self.codec), self.location) as stream:
            for name, data in read_members(stream, self.location, MAX_VALUE_BYTES):
                basename = name.rpartition("/")[2]
                stem, _, extension = basename.partition(".")
                if not stem or basename in _DOCUMENTATION or (name[0] == "_" and _METADATA_MEMBER.match(name)):
                    continue
                key, extension = name[: len(name) - len(basename) + len(stem)], extension.lower()
                if key != current_key:
                    if members:
                        yield current_key, members
                    current_key, members = key, {}
                    keys.add(key)
                if extension in members or extension == KEY_FIELD:
                    raise DataError(f"{self.location} repeats the member {quote_name(name)}. Remove one.")
                members[extension] = data
        if (repeated := keys.find_repeated()) is not None:
            raise DataError(
                f"{self.location} repeats the key {quote_name(repeated)} after other keys. The members of a row must "
                "be adjacent, and unique: write the archive with `tar --sort=name`."
            )
        if members:
            yield current_key, members


class _KeyLog:
    """The keys of an archive, in a fraction of the memory of a set."""

    def __init__(self) -> None:
        self._hashes, self._text = array("q"), bytearray()

    def add(self, key: str) -> None:
        self._hashes.append(hash(key))
        self._text += key.encode() + b"\0"

    def find_repeated(self) -> str | None:
        hashes = np.sort(np.frombuffer(self._hashes, np.int64))
        if not (repeated := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())):
            return None
        counts = Counter(key for key in self._text.decode().split("\0") if hash(key) in repeated)
        return next((key for key, count in counts.items() if count > 1), None)


class _SampleDecoder:
    def __init__(self, rows: RowBuffer, selection: Selection, reject_row: RejectRow) -> None:
        self._rows, self._columns, self._reject_row = rows, selection.columns, reject_row
        self.progress = 0.0

    def decode(self, shard: TarFormat, start: int, end: int | None, counts: RowCounts) -> Iterator[pa.RecordBatch]:
        counts.counted_in = "row"
        for key, members in () if start else shard.read_samples():
            counts.rows += 1
            origin = RowLocation(shard.location, counts.rows, "row")
            try:
                row = self._decode_members(key, members)
            except BadValueError as error:
                self._reject_row(origin, str(error))
                continue
            if self._rows.add_row(row, origin, sum(map(len, members.values()))):
                self.progress = shard.file.tell() / max(1, shard.file.size)
                yield from self._rows.flush()

    def flush(self) -> Iterator[pa.RecordBatch]:
        return self._rows.flush()

    def _decode_members(self, key: str, members: dict[str, bytes]) -> Row:
        if "" in members:
            raise BadValueError(f"the member {quote_name(key)} has no extension to name its field")
        row: Row = {KEY_FIELD: key}
        for extension, data in members.items():
            if self._columns is None or extension in self._columns:
                description, decode = _get_value_decoder(extension)
                try:
                    row[extension] = decode(data)
                except ValueError, RecursionError:
                    raise BadValueError(f"the member {quote_name(f'{key}.{extension}')} is not {description}") from None
        return row


def _convert_json(data: bytes) -> msgspec.Raw:
    """Return one JSON value as a single line, without decoding it."""
    try:
        _validate_json(data)
    except msgspec.DecodeError:  # NaN, or a byte order mark
        json.loads(text := data.decode("utf-8-sig"))
        data = text.encode()
    return msgspec.Raw(data.replace(b"\n", b" ").replace(b"\r", b" "))


@lru_cache(1024)
def _get_value_decoder(extension: str) -> tuple[str, Callable[[bytes], Any]]:
    decoders: dict[str, tuple[str, Callable[[bytes], Any]]] = {
        "txt": ("UTF-8 text", bytes.decode),
        "cls": ("an integer", int),
        "json": ("valid JSON", _convert_json),
    }
    return decoders.get(extension.rpartition(".")[2], ("bytes", bytes))
