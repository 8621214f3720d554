"""Rewrite a JSON array as lines, one for each element, without parsing the elements.

Strings are found with bit masks, 64 bytes to a word. Commas outside strings and brackets then become line feeds.
"""

import codecs
from collections.abc import Iterator
from typing import IO

import numpy as np
import numpy.typing as npt

from zephon_prep.errors import DataError, RowLocation, create_corruption_error
from zephon_prep.formats.jsonl.lines import BLOCK_BYTES, MAX_LINE_BYTES, Block, is_blank

type _Bytes = npt.NDArray[np.uint8]
type _Bits = npt.NDArray[np.uint64]
type _Indices = npt.NDArray[np.int64]

READ_BYTES = BLOCK_BYTES + (64 << 10)  # a block that is shorter than BLOCK_BYTES is copied to join the next
_WHITESPACE = b" \t\r\n"
_QUOTE, _BACKSLASH, _COMMA, _NEWLINE, _OPEN_BRACE, _CLOSE_BRACE, _CLOSE_BRACKET = b'"\\,\n{}]'
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1


def read_element_blocks(stream: IO[bytes], shard: str, read_bytes: int = READ_BYTES) -> Iterator[Block]:
    """Yield the elements of the array in `stream`. Raises DataError unless the stream is exactly one array."""
    origin = RowLocation(shard, 1, "element")
    pending = _skip_whitespace(stream.read(3).removeprefix(codecs.BOM_UTF8), stream)
    if not pending.startswith(b"["):
        raise DataError(f"{shard} does not start with a JSON array.")
    pending = pending[1:]
    while True:
        data = bytearray(len(pending) + max(read_bytes, len(pending)))  # doubling keeps the rescans linear
        data[: len(pending)] = pending
        read_count = stream.readinto(memoryview(data)[len(pending) :])  # type: ignore[attr-defined]
        text = np.frombuffer(data, np.uint8, len(pending) + read_count)
        ends, is_closed = _find_element_ends(text)
        size = int(ends[-1]) + 1 if len(ends) else 0
        pending = text[size:].tobytes()
        if is_closed and text[size - 1] != _CLOSE_BRACKET:
            location = origin._replace(number=origin.number + len(ends) - 1)
            raise DataError(location, ': not valid JSON: a "}" closes no object. Correct the file.')
        if is_closed and _skip_whitespace(pending, stream):
            raise DataError(
                f"{shard} has text after its JSON array, which ends at element {origin.number + len(ends) - 1}. "
                "Keep one array in each file, or convert several to JSONL with `jq -c '.[]'`."
            )
        if size:
            if data.find(b"\n", 0, size) >= 0:
                text -= (text == _NEWLINE).view(np.uint8)  # a tab is also valid between tokens and invalid in strings
            text[ends] = _NEWLINE
            block = Block(memoryview(data)[:size], origin)
            if block.row_count:
                _reject_empty_elements(block)
                yield block
            elif not (is_closed and origin.number == len(ends) == 1):  # the array is not empty
                _reject_empty_elements(block)
            origin = block.locate_line(block.line_count)
        if is_closed:
            return
        if not read_count:
            symptom = f"its JSON array is not closed, or element {origin.number} has an unmatched quote or bracket"
            raise create_corruption_error(shard, symptom)
        if len(pending) > MAX_LINE_BYTES:
            raise DataError(
                origin,
                f": the element is longer than the limit of {MAX_LINE_BYTES // 10**6} MB, "
                "or has an unmatched quote or bracket.",
            )


def _skip_whitespace(data: bytes, stream: IO[bytes]) -> bytes:
    """Return `data` and some of `stream`, from the first byte that is not whitespace."""
    while not (data := data.lstrip(_WHITESPACE)) and (data := stream.read(1 << 16)):
        pass
    return data


def _reject_empty_elements(block: Block) -> None:
    if block.row_count < block.line_count:
        index = next(index for index, line in enumerate(bytes(block.data).split(b"\n")) if is_blank(line))
        raise DataError(block.locate_line(index), ": not valid JSON: the element is empty. Remove the extra comma.")


def _find_element_ends(text: _Bytes) -> tuple[_Indices, bool]:
    """Return the offset of the byte after each element, and whether the last one closes the array.

    `text` starts where an element does.
    """
    folded = text | 0x20  # brackets become braces
    tokens = _pack_bits(text == _COMMA) | _pack_bits(folded == _OPEN_BRACE) | _pack_bits(folded == _CLOSE_BRACE)
    offsets = _find_set_bits(tokens & ~_mask_strings(text))
    characters = text[offsets]
    depths = np.cumsum(_DEPTH_CHANGES[characters], dtype=np.int32)
    is_end = (depths == 0) & (characters == _COMMA)
    if not len(closing := np.flatnonzero(depths < 0)):
        return offsets[is_end], False
    is_end[closing[0]], is_end[closing[0] + 1 :] = True, False
    return offsets[is_end], True


def _mask_strings(text: _Bytes) -> _Bits:
    """Return a bit for each byte, which is set inside strings."""
    bits, backslashes = _pack_bits(text == _QUOTE), _pack_bits(text == _BACKSLASH)
    after_backslash = _shift_bits(backslashes)
    if len(quotes := _find_set_bits(bits & after_backslash)):
        if (text[quotes - 2] == _BACKSLASH).any():  # only an odd number of backslashes escapes a quote
            run_starts = _find_set_bits(backslashes & ~after_backslash)
            quotes = quotes[(quotes - run_starts[np.searchsorted(run_starts, quotes) - 1]) % 2 == 1]
        np.bitwise_xor.at(bits, quotes >> 6, np.uint64(1) << (quotes & 63).astype(np.uint64))
    for shift in (1, 2, 4, 8, 16, 32):  # a prefix XOR within each word
        bits ^= bits << shift
    bits[1:] ^= -np.bitwise_xor.accumulate(bits[:-1] >> 63)
    return bits


def _pack_bits(mask: npt.NDArray[np.bool_]) -> _Bits:
    packed = np.packbits(mask, bitorder="little")
    return np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")


def _shift_bits(bits: _Bits) -> _Bits:
    """Move each bit to the next byte's position."""
    shifted = bits << 1
    shifted[1:] |= bits[:-1] >> 63
    return shifted


def _find_set_bits(bits: _Bits) -> _Indices:
    words = np.flatnonzero(bits != 0)
    indices = np.flatnonzero(np.unpackbits(bits[words].view(np.uint8), bitorder="little").view(bool))
    offsets: _Indices = 64 * words[indices >> 6] + (indices & 63)
    return offsets
