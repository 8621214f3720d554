"""Normalize the characters of UTF-8 buffers with NumPy.

A character is replaced within its own bytes, so the cost beyond ASCII is proportional to the non-ASCII characters.
"""

import re
import unicodedata
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

type Bytes = npt.NDArray[np.uint8]
type Indices = npt.NDArray[np.intp]

PADDING_BYTES = 8  # after a buffer's last text, so that a 64-bit load may start at any byte
WORD_WEIGHT = 4  # a character of a script without spaces has a part of this weight

# Unicode blocks of the scripts without spaces, by the weight of one character.
_UNSPACED_SCRIPTS = {
    # Han, kana, Bopomofo, Yi
    2: re.compile("[\u3005-\u312f\u31a0-\u31ff\u3400-\ua4cf\uf900-\ufaff\U0001aff0-\U0001b16f\U00020000-\U0003ffff]"),
    # Thai, Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Balinese, Javanese
    1: re.compile("[\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9ff\uaa60-\uaadf]"),
}
# Whole blocks, so that a symbol from a later Unicode version is a separator in every version of Python.
_SYMBOL_BLOCKS = re.compile("[\u200b\u20a0-\u20ff\u2b00-\u2bff\u2e00-\u2e7f\U0001cc00-\U0001ceff\U0001f000-\U0001fbef]")
_VARIATION_SELECTORS = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_COMPOSING_MARKS = re.compile("[\u0300-\u036f\u1160-\u11ff\u3099\u309a]")
_FILLER = 0xFF  # pads a shorter replacement; it never occurs in UTF-8

# Tables by code point, filled on first use. The low bits of the flags are the weight of an unspaced character.
_WEIGHT_MASK, _IS_KNOWN, _IS_REPLACED, _IS_COMPOSING = 3, 4, 8, 16
_flags = np.zeros(1 << 21, np.uint8)
_replacements = np.zeros(1 << 21, "<u4")


class NormalizedTexts(NamedTuple):
    data: Bytes  # UTF-8, followed by PADDING_BYTES zeros
    offsets: Indices  # text `i` is `data[offsets[i]:offsets[i + 1]]`
    unspaced_starts: Indices  # of the characters whose script has no spaces
    unspaced_ends: Indices
    unspaced_weights: Bytes


class _Characters(NamedTuple):
    starts: Indices
    lengths: Bytes
    code_points: Indices
    flags: Bytes


def normalize_texts(data: Bytes, offsets: Indices) -> NormalizedTexts:
    """Fold case and compatibility forms, compose accents, and replace non-ASCII separators with spaces."""
    output = _fold_ascii_case(data)
    characters = _decode_characters(output)
    if len(marks := characters.starts[characters.flags >= _IS_COMPOSING]):
        data, offsets = _compose_texts(data, offsets, np.searchsorted(offsets, marks, "right") - 1)
        output = _fold_ascii_case(data)
        characters = _decode_characters(output)
    replaced = np.flatnonzero((characters.flags & _IS_REPLACED) != 0)
    replacements = _replacements.take(characters.code_points[replaced]).view(np.uint8).reshape(-1, 4)
    starts, last_indices = characters.starts[replaced], characters.lengths[replaced] - 1
    for index in (3, 2, 1, 0):  # a byte past a character's end goes to its last byte, which is written again
        output[starts + np.minimum(last_indices, index)] = replacements[:, index]
    if (replacements == _FILLER).any():
        offsets = offsets - np.searchsorted(np.flatnonzero(output == _FILLER), offsets)
        output = np.frombuffer(output.tobytes().replace(bytes([_FILLER]), b""), np.uint8)
        if (characters.flags & _WEIGHT_MASK).any():  # their positions have changed
            characters = _decode_characters(output)
    weights = characters.flags & _WEIGHT_MASK
    is_unspaced = weights != 0
    starts = characters.starts[is_unspaced]
    return NormalizedTexts(output, offsets, starts, starts + characters.lengths[is_unspaced], weights[is_unspaced])


def find_word_bytes(data: Bytes) -> npt.NDArray[np.bool_]:
    """Return which bytes of the normalized `data` belong to words."""
    return (data - np.uint8(ord("a")) < 26) | (data - np.uint8(ord("0")) < 10) | (data >= 0x80)


def load_integers[T: np.generic](data: Bytes, starts: Indices, dtype: type[T]) -> npt.NDArray[T]:
    """Load a little-endian integer from each of the unaligned `starts`."""
    integers: npt.NDArray[T] = np.ndarray(len(data) - PADDING_BYTES + 1, dtype, data, strides=(1,))
    # `take` first makes an aligned copy, which is faster only for dense `starts`.
    values: npt.NDArray[T] = integers.take(starts) if len(starts) > len(data) // 4 else integers[starts]
    return values


def _fold_ascii_case(data: Bytes) -> Bytes:
    output = np.zeros(len(data) + PADDING_BYTES, np.uint8)
    is_upper = data - np.uint8(ord("A")) < 26
    np.add(data, is_upper.view(np.uint8) * np.uint8(ord("a") - ord("A")), out=output[: len(data)])
    return output


def _decode_characters(data: Bytes) -> _Characters:
    starts = np.flatnonzero(data >= 0xC0)
    encoded = load_integers(data, starts, np.uint32)
    lead_bytes = encoded.astype(np.uint8)
    lengths = np.uint8(2) + (lead_bytes >= 0xE0) + (lead_bytes >= 0xF0)
    # Decode every character as if it had 4 bytes, then shift out those that it lacks.
    bits = (encoded & (np.uint32(0x7F) >> lengths)) << 18 | (encoded & 0x3F00) << 4
    bits |= (encoded >> 10) & 0xFC0 | (encoded >> 24) & 0x3F
    code_points = (bits >> (24 - 6 * lengths)).astype(np.intp)
    if not (flags := _flags.take(code_points)).all():
        for code_point in set(code_points[flags == 0].tolist()):
            _classify_character(code_point)
        flags = _flags.take(code_points)
    return _Characters(starts, lengths, code_points, flags)


def _classify_character(code_point: int) -> None:
    """Fill in the tables for `code_point`."""
    flags = _IS_KNOWN
    if 0x80 <= code_point <= 0x10FFFF and not 0xD800 <= code_point <= 0xDFFF:  # others come from invalid UTF-8
        character = chr(code_point)
        size, replacement = len(character.encode()), _normalize_character(character)
        if replacement != character:
            flags |= _IS_REPLACED
            padded = replacement.encode().ljust(size, b" " if replacement == " " else bytes([_FILLER]))
            _replacements[code_point] = int.from_bytes(padded, "little")
        flags |= sum(weight for weight, script in _UNSPACED_SCRIPTS.items() if script.match(replacement))
        flags |= _IS_COMPOSING if _COMPOSING_MARKS.match(character) else 0
    _flags[code_point] = flags


def _normalize_character(character: str) -> str:
    """Return a space for a separator, nothing for an invisible character, or else a folded form that is no longer."""
    category = unicodedata.category(character)
    if category[0] in "PSZ" or category == "Cc" or _SYMBOL_BLOCKS.match(character):
        return " "
    if category == "Cf" or _VARIATION_SELECTORS.match(character):
        return ""
    if character in "\u0130\u0131":  # Turkish pairs these with i and I, so all four are one letter
        return "i"
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", character).casefold())
    forms = folded, character.lower(), character
    return next(form for form in forms if len(form.encode()) <= len(character.encode()))


def _compose_texts(data: Bytes, offsets: Indices, indices: Indices) -> tuple[Bytes, Indices]:
    """Convert the texts at `indices` to NFC."""
    texts = [data[start:end].tobytes() for start, end in pairwise(offsets.tolist())]
    for index in set(indices.tolist()):
        texts[index] = unicodedata.normalize("NFC", texts[index].decode(errors="replace")).encode()
    return np.frombuffer(b"".join(texts), np.uint8), np.cumsum([0, *map(len, texts)])
