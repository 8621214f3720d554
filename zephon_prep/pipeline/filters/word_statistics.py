"""Count the words, punctuation marks and lines of many texts at once, with bitmaps of their character classes.

Text is split at whitespace. Punctuation at either end of a piece is split off, as are hyphens and slashes between
letters. This approximates spaCy's English tokenizer, with which datatrove applies Gopher's rules.
"""

import string
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.formats.litdata.item_chunk import get_value_offsets
from zephon_prep.pipeline.filters.bitmaps import (
    WORD_BITS,
    Bitmap,
    Integers,
    count_between,
    create_bitmap,
    fill_runs,
    list_positions,
    shift_bits,
)
from zephon_prep.pipeline.filters.fields import create_text_array

WORD_STATISTICS = (
    "word_count",
    "mean_word_length",
    "punctuation_count",
    "alphabetic_word_count",
    "stop_word_count",
    "hash_count",
    "ellipsis_count",
    "line_count",
    "bullet_line_count",
    "ellipsis_line_count",
)
STOP_WORDS = (b"the", b"be", b"to", b"of", b"and", b"that", b"have", b"with")
BLOCK_BYTES = 4 << 20  # bounds the temporary arrays

# The codes that replace non-ASCII characters for which no ASCII character behaves alike.
_ELLIPSIS, _BULLET, _DASH, _SYMBOL = b"\x80", b"\x81", b"\x82", b"\x83"
_SPECIAL_CODES = {"\u2026": _ELLIPSIS, "\u2022": _BULLET, "\u2013": _DASH, "\u2014": _DASH, "\u2019": b"'"}
_LETTERS, _DIGITS = string.ascii_letters.encode(), string.digits.encode()
_ENCLOSING = b",:;!?()[]{}<>_#*&'\"`" + _ELLIPSIS + _DASH + _SYMBOL
_CLASSES = (
    b" \t\n\r\v\f",
    _LETTERS,
    _LETTERS + _DIGITS + _BULLET + _SYMBOL,  # a token with one of these is a word
    _ENCLOSING + b"%=+$",  # split from the start of a piece
    _ENCLOSING + b".",  # split from its end
    b"-~:<>=/," + _DASH + _ELLIPSIS,  # split before a letter
    _DIGITS,
    string.ascii_uppercase.encode(),
)
_CLASS_TABLE = bytes(sum(1 << bit for bit, codes in enumerate(_CLASSES) if code in codes) for code in range(256))


def compute_word_statistics(texts: pa.StringArray) -> dict[str, npt.NDArray[Any]]:
    """Return each of WORD_STATISTICS for each of `texts`, which has at least one element and no nulls."""
    block_numbers = get_value_offsets(texts)[:-1] // BLOCK_BYTES
    edges = [0, *(np.flatnonzero(np.diff(block_numbers)) + 1).tolist(), len(texts)]
    blocks = [_compute_block_statistics(*_encode_characters(texts[start:end])) for start, end in pairwise(edges)]
    return {name: np.concatenate([block[name] for block in blocks]) for name in WORD_STATISTICS}


def _compute_block_statistics(codes: npt.NDArray[np.uint8], offsets: Integers) -> dict[str, npt.NDArray[Any]]:
    @cache
    def find_code(code: int) -> Bitmap:
        return create_bitmap(codes == code)

    def find_any(candidates: bytes) -> Bitmap:
        return reduce(np.bitwise_or, map(find_code, candidates))

    def count(bitmap: Bitmap) -> Integers:
        return count_between(bitmap, offsets)

    classes = np.frombuffer(codes.tobytes().translate(_CLASS_TABLE), np.uint8)
    space, letter, word_character, prefix, suffix, infix, digit, upper = (
        create_bitmap(classes & (1 << bit)) for bit in range(len(_CLASSES))
    )
    visible, dot, newline = ~space, find_any(b"."), find_any(b"\n")
    after_letter, before_letter, after_digit = shift_bits(letter, 1), shift_bits(letter, -1), shift_bits(digit, 1)
    later_dot = dot & shift_bits(dot, 1)
    dots = later_dot | shift_bits(later_dot, -1)  # two or more, which are one mark
    suffix &= ~(dot & after_letter & ~shift_bits(letter | digit, 2))  # of an abbreviation, as in "e.g."

    # Each character of `marks` is a token, and so is each run of `pieces`.
    marks = dots | fill_runs(_find_starts(visible), prefix | dots) | fill_runs(_find_ends(visible), suffix, -1)
    marks |= infix & (after_letter | after_digit) & before_letter
    marks |= dot & shift_bits(letter & ~upper, 1) & shift_bits(upper, -1)
    marks |= find_any(b"-+*^") & after_digit & shift_bits(digit, -1)
    marks &= ~_find_urls(find_any, visible, suffix)
    pieces = visible & ~marks
    starts, ends = _find_starts(pieces), _find_ends(pieces)
    clitics = find_any(b"'") & pieces & after_letter & before_letter  # as in "it's": two words
    word_ends = fill_runs(word_character, pieces) & ends
    words = fill_runs(word_ends, pieces, -1) | (marks & word_character)
    word_counts = count(word_ends | clitics | (marks & word_character))

    def contains_word(word: bytes) -> npt.NDArray[np.bool_]:
        matches = starts & find_code(word[0])
        for code in word[1:]:
            matches = shift_bits(matches, 1) & find_code(code)
        return count(matches & ends) > 0

    blank, third_dot = space & ~newline, later_dot & shift_bits(later_dot, 1)
    line_starts = _find_starts(~newline)
    first_characters = line_starts | shift_bits(fill_runs(line_starts, blank), 1)
    ellipsis_ends = third_dot | find_any(_ELLIPSIS)
    ellipsis_ends |= fill_runs(shift_bits(ellipsis_ends, 1), blank)
    dot_starts, dot_ends = list_positions(_find_starts(third_dot)), list_positions(_find_ends(third_dot))
    ellipsis_totals = np.concatenate([[0], np.cumsum((dot_ends - dot_starts) // 3 + 1)])
    has_open_line = (np.diff(offsets) > 1) & (codes[offsets[1:] - 2] != ord("\n"))
    return {
        "word_count": word_counts,
        "mean_word_length": count(words) / np.maximum(word_counts, 1),
        "punctuation_count": count(ends | clitics | (marks & ~later_dot)) - word_counts,
        "alphabetic_word_count": count(fill_runs(letter, pieces) & ends | clitics),
        "stop_word_count": np.sum([contains_word(word) for word in STOP_WORDS], axis=0, dtype=np.int64),
        "hash_count": count(find_any(b"#")),
        "ellipsis_count": count(find_any(_ELLIPSIS)) + np.diff(ellipsis_totals[dot_starts.searchsorted(offsets)]),
        "line_count": count(newline) - 1 + has_open_line,
        "bullet_line_count": count(first_characters & find_any(b"-" + _BULLET)),
        "ellipsis_line_count": count(shift_bits(ellipsis_ends, 1) & newline),
    }


def _find_urls(find_any: Callable[[bytes], Bitmap], visible: Bitmap, suffix: Bitmap) -> Bitmap:
    """Return the characters from each "://" to the end of its URL, which is one word."""
    slash = find_any(b"/")
    urls = fill_runs(find_any(b":") & shift_bits(slash, -1) & shift_bits(slash, -2), visible)
    return urls & ~fill_runs(_find_ends(urls), suffix, -1)


def _find_starts(runs: Bitmap) -> Bitmap:
    return runs & ~shift_bits(runs, 1)


def _find_ends(runs: Bitmap) -> Bitmap:
    return runs & ~shift_bits(runs, -1)


def _encode_characters(texts: pa.StringArray) -> tuple[npt.NDArray[np.uint8], Integers]:
    """Return one byte for each character of `texts`, with a newline after each text, and the offsets of the texts."""
    joined = pc.binary_join_element_wise(texts, create_text_array([""])[0], create_text_array(["\n"])[0])
    offsets = get_value_offsets(joined).astype(np.int64)
    codes = np.frombuffer(joined.buffers()[2], np.uint8, offsets[-1])
    if len(indices := np.flatnonzero(codes >= 0x80)):
        lead_indices, is_first_byte = indices[codes[indices] >= 0xC0], codes.view(np.int8) >= -0x40
        code_points = np.frombuffer(codes[indices].tobytes().decode().encode("utf-32-le"), "<u4")
        table = np.zeros(code_points.max() + 1, np.uint8)
        table[code_points] = 1
        distinct = np.flatnonzero(table)
        table[distinct] = np.frombuffer(b"".join(map(_classify_character, distinct.tolist())), np.uint8)
        extra_bytes = 1 + (code_points >= 0x800) + (code_points >= 0x10000)
        removed_counts = np.concatenate([[0], np.cumsum(extra_bytes)])
        codes = codes[is_first_byte]
        codes[lead_indices - removed_counts[:-1]] = table[code_points]
        offsets -= removed_counts[lead_indices.searchsorted(offsets)]
    return np.concatenate([codes, np.full(WORD_BITS - len(codes) % WORD_BITS, ord(" "), np.uint8)]), offsets


@lru_cache(1 << 16)
def _classify_character(code_point: int) -> bytes:
    """Return the code that replaces a non-ASCII character."""
    character = chr(code_point)
    if character in _SPECIAL_CODES:
        return _SPECIAL_CODES[character]
    if character.isspace():
        return b" "
    category = unicodedata.category(character)
    if category == "So":
        return _SYMBOL
    return b"X" if category == "Lu" else {"L": b"x", "M": b"x", "P": b'"'}.get(category[0], b"0")
