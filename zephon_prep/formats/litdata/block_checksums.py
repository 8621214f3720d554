"""A CRC-32 for an Arrow chunk's schema and for each of its blocks, so that a block can be verified alone.

They are one hexadecimal string in the metadata of the IPC footer, which other readers ignore.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from isal import isal_zlib

from zephon_prep.formats.decoding import require_valid
from zephon_prep.formats.litdata.ipc_metadata import get_block_spans, get_footer_value

_KEY = b"zephon_prep.crc32"
_DIGITS = 8
_HEADER_BYTES = 8  # Arrow's magic, padded
_TRAILER_BYTES = 10  # the footer's length, and Arrow's magic


def create_placeholder(block_count: int) -> dict[bytes, bytes]:
    """Return metadata to be overwritten by `write_checksums`: Arrow takes it before any block is written."""
    return {_KEY: b"0" * _DIGITS * (1 + block_count)}


def write_checksums(parts: list[bytes | memoryview]) -> None:
    """Store the checksums in `parts`, an IPC file that was written with `create_placeholder`."""
    end = bytearray()
    while len(end) < _TRAILER_BYTES + int.from_bytes(end[-_TRAILER_BYTES:][:4], "little"):
        end[:0] = parts.pop()
    parts.append(memoryview(end))
    footer = memoryview(end)[-_TRAILER_BYTES - int.from_bytes(end[-_TRAILER_BYTES:][:4], "little") : -_TRAILER_BYTES]
    spans, value = get_block_spans(footer), get_footer_value(footer, _KEY)
    assert value is not None
    if spans:
        _, *checksums = _iter_checksums(parts, [_HEADER_BYTES, spans[0][0], *(stop for _, stop in spans)])
        value[:] = b"".join(checksums)


def read_checksums(footer: memoryview) -> bytes:
    """Return the checksums in `footer`: the schema's, then each block's. Empty if there are none."""
    return bytes(get_footer_value(footer, _KEY) or b"")


def accumulate_checksums(checksums: bytes, header: bytes | memoryview, offsets: Sequence[int]) -> list[int]:
    """Return the CRC-32 of a chunk's bytes before each of `offsets`, from its `header` and its recorded `checksums`.

    `header` is all that precedes the schema. `offsets` are the ends of the schema and of each block.
    """
    values = struct.unpack(f">{len(offsets)}I", bytes.fromhex(checksums.decode()))
    crc, prefix_crcs = isal_zlib.crc32(header), []
    for value, (start, end) in zip(values, pairwise([len(header), *offsets]), strict=True):
        require_valid(start <= end, "its blocks are out of order")
        prefix_crcs.append(crc := isal_zlib.crc32_combine(crc, value, end - start))
    return prefix_crcs


def _iter_checksums(parts: Iterable[bytes | memoryview], ends: Sequence[int]) -> Iterator[bytes]:
    """Yield the checksum of each range of the concatenated `parts`, from one offset in `ends` to the next."""
    remaining_parts, view, position = iter(parts), memoryview(b""), 0
    for end in ends:
        crc = 0
        while position < end:
            view = view or memoryview(next(remaining_parts))
            piece, view = view[: end - position], view[end - position :]
            crc, position = isal_zlib.crc32(piece, crc), position + len(piece)
        yield b"%08x" % crc
