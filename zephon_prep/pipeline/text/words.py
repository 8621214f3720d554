"""Split texts into words, and hash sequences of words.

A word is a run of letters, digits and marks, or one character of a script without spaces. Texts are processed in blocks
that fit the CPU's cache, which also bounds memory.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.pipeline.text.characters import (
    WORD_WEIGHT,
    Bytes,
    Indices,
    find_word_bytes,
    load_integers,
    normalize_texts,
)

type Hashes = npt.NDArray[np.uint64]

HASH_VERSION = 1  # part of recipes: increase it with any change to the words, their hashes or the signatures
BLOCK_BYTES = 1 << 19
MAX_BLOCK_ROWS = 2048
OVERLAP_WORDS = 64  # the longest sequence that is certain to lie within one block of a long text
_MAX_BOUNDARY_SEARCH_BYTES = 1024
_BASE = 0x9E3779B97F4A7C15  # of the polynomial hash; odd, so it has an inverse modulo 2**64
_BYTE_MASKS = np.array([(1 << 8 * length) - 1 for length in range(9)], np.uint64)
_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)


class WordBlock(NamedTuple):
    """The words of consecutive rows. Row `first_row + i` has those from `offsets[i]` to `offsets[i + 1]`."""

    first_row: int
    offsets: Indices
    hashes: Hashes
    weights: Bytes  # WORD_WEIGHT, or less for a character of a script without spaces


class SequenceHasher:
    """Hashes any range of a block's words in constant time, from the prefix sums of a polynomial."""

    def __init__(self, word_hashes: Hashes) -> None:
        word_count = len(word_hashes)
        powers, inverse_powers = _compute_powers(word_count.bit_length())
        self._inverse_powers = inverse_powers[: word_count + 1]
        self._sums = np.zeros(word_count + 1, np.uint64)
        np.cumsum(word_hashes * powers[:word_count], out=self._sums[1:])

    def hash_ranges(self, starts: Indices | slice, ends: Indices | slice) -> Hashes:
        return mix_bits((self._sums[ends] - self._sums[starts]) * self._inverse_powers[starts])

    def hash_ngrams(self, length: int) -> Hashes:
        """Hash the `length` words from each position that has as many, including ranges that span rows."""
        return self.hash_ranges(slice(-length), slice(length, None))


def iter_word_blocks(texts: pa.Array) -> Iterator[WordBlock]:
    """Yield the words of a string array, in row order. A null row may have any words.

    A text over BLOCK_BYTES is in several blocks. Each has over OVERLAP_WORDS words, and repeats that many.
    """
    data, offsets = view_strings(texts)
    row = 0
    while row < len(texts):
        block_offsets = offsets[row : row + MAX_BLOCK_ROWS + 1].astype(np.intp)
        start = block_offsets[0]
        if row_count := int(np.searchsorted(block_offsets, start + BLOCK_BYTES, "right")) - 1:
            yield _split_words(row, data[start : block_offsets[row_count]], block_offsets[: row_count + 1] - start)
        else:
            yield from _split_long_text(row, data[start : block_offsets[1]])
        row += row_count or 1


def view_strings(texts: pa.Array) -> tuple[Bytes, npt.NDArray[np.signedinteger]]:
    """View the data and offsets of a string or large_string array."""
    _, offsets, data = texts.buffers()
    if not len(texts):
        return np.empty(0, np.uint8), np.zeros(1, np.intp)
    dtype = np.dtype(np.int64 if pa.types.is_large_string(texts.type) else np.int32)
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(
        offsets, dtype, len(texts) + 1, texts.offset * dtype.itemsize
    )


def mix_bits(values: Hashes) -> Hashes:
    """Apply a multiply-xorshift bijection in place. It maps 0 to 0."""
    values *= _MULTIPLIER
    values ^= values >> np.uint64(32)
    return values


def concatenate_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Return the integers of each range, in order."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _split_words(first_row: int, data: Bytes, offsets: Indices) -> WordBlock:
    texts = normalize_texts(data, offsets)
    is_word = find_word_bytes(texts.data)
    is_start = np.ones(len(is_word), np.bool_)
    np.logical_not(is_word[:-1], out=is_start[1:])
    for boundaries in (texts.offsets, texts.unspaced_starts, texts.unspaced_ends):
        is_start[boundaries] = True
    is_start &= is_word
    is_start[texts.offsets[-1]] = True  # ends the last word
    edges = np.flatnonzero(is_start)
    starts = edges[:-1]
    hashes = _hash_words(texts.data * is_word.view(np.uint8), starts, edges[1:] - starts)
    weights = np.full(len(is_word) if len(texts.unspaced_starts) else len(starts), WORD_WEIGHT, np.uint8)
    if len(texts.unspaced_starts):
        weights[texts.unspaced_starts] = texts.unspaced_weights
        weights = weights.take(starts)
    return WordBlock(first_row, np.searchsorted(starts, texts.offsets), hashes, weights)


def _hash_words(data: Bytes, starts: Indices, lengths: Indices) -> Hashes:
    """Hash every byte of each word, 8 at a time.

    `lengths` include the separators after a word, which saves a search for its end. They are zeros, and add nothing.
    """
    hashes = _load_masked(data, starts, lengths)
    long_words = np.flatnonzero(lengths > 8)
    starts, lengths = starts[long_words] + 8, lengths[long_words] - 8
    tails = _load_masked(data, starts, lengths)
    if len(longer_words := np.flatnonzero(lengths > 8)):
        starts, lengths = starts[longer_words], lengths[longer_words]
        counts = (lengths - 1) >> 3
        positions = concatenate_ranges(np.ones_like(counts), counts) << 3
        values = _load_masked(data, np.repeat(starts, counts) + positions, np.repeat(lengths, counts) - positions)
        values = mix_bits(mix_bits(values) * (positions + 1).view(np.uint64))
        tails[longer_words] += np.add.reduceat(values, np.cumsum(counts) - counts)
    hashes[long_words] += mix_bits(mix_bits(tails))
    return mix_bits(hashes)


def _load_masked(data: Bytes, starts: Indices, lengths: Indices) -> Hashes:
    """Load the first `lengths` bytes, or at most 8, from each of `starts`."""
    values = load_integers(data, starts, np.uint64)
    values &= _BYTE_MASKS.take(lengths, mode="clip")
    return values


def _split_long_text(row: int, data: Bytes) -> Iterator[WordBlock]:
    hashes, weights, has_yielded = np.empty(0, np.uint64), np.empty(0, np.uint8), False
    while len(data):
        size = _find_block_end(data)
        block, data = _split_words(row, data[:size], np.array([0, size])), data[size:]
        hashes = np.concatenate([hashes[-OVERLAP_WORDS:], block.hashes])
        weights = np.concatenate([weights[-OVERLAP_WORDS:], block.weights])
        if len(hashes) > OVERLAP_WORDS or not (len(data) or has_yielded):
            has_yielded = True
            yield WordBlock(row, np.array([0, len(hashes)]), hashes, weights)


def _find_block_end(data: Bytes) -> int:
    """Return where the first block of a long text ends: at an ASCII separator if one is near, else at a character."""
    if len(data) <= BLOCK_BYTES:
        return len(data)
    start = BLOCK_BYTES - _MAX_BOUNDARY_SEARCH_BYTES
    window = data[start:BLOCK_BYTES]
    is_separator = ~find_word_bytes(np.frombuffer(window.tobytes().lower(), np.uint8))
    return start + int(np.argmax(is_separator if is_separator.any() else window >> 6 != 0b10))


@cache
def _compute_powers(bit_count: int) -> tuple[Hashes, Hashes]:
    """Return the first 2**bit_count powers of _BASE, and those of its inverse."""
    factors = np.ones((2, 1 << bit_count), np.uint64)
    factors[0, 1:], factors[1, 1:] = _BASE, pow(_BASE, -1, 2**64)
    powers, inverse_powers = np.cumprod(factors, axis=1, dtype=np.uint64)
    return powers, inverse_powers
