"""MinHash signatures of word 5-grams (shingles).

Each shingle is hashed once, into one of 128 bins, which keeps its minimum. A bin that no shingle falls into takes the
minimum over all the text's shingles of a hash function of its own. Copying another bin instead would be cheaper, but in
a short text it loses the shingles that collide, and with them the accuracy.
"""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

from zephon_prep.pipeline.text.characters import Indices
from zephon_prep.pipeline.text.words import HASH_VERSION as HASH_VERSION
from zephon_prep.pipeline.text.words import Hashes, SequenceHasher, WordBlock, iter_word_blocks, view_strings

type _Minima = npt.NDArray[np.uint32]  # (texts, BIN_COUNT)
type _Fallbacks = npt.NDArray[np.uint16]

BIN_COUNT = 128
SHINGLE_WORDS = 5
_EMPTY = np.uint32(2**32 - 1)
_FALLBACK_OFFSET = np.uint32(2**31)  # above every binned value, so the blocks of a long text merge by their minimum
_LANE_COUNT = 4  # the fallback of bin `b` is 16-bit lane `b % 4` of a shingle's hash, times an odd multiplier
_LANE_MULTIPLIERS = np.array(
    [xxhash.xxh32_intdigest(bytes([index])) & 0xFFFF | 1 for index in range(BIN_COUNT // _LANE_COUNT)], np.uint16
)
_MAX_DENSE_SHINGLES = 64  # up to here most bins are empty, and computing all is faster than selecting them
_DENSE_STEP_SHINGLES = 2048


def compute_minhashes(texts: pa.Array) -> npt.NDArray[np.uint8]:
    """Return a row of BIN_COUNT bytes for each text. Two rows agree in a bin with probability J + (1 - J) / 256.

    `texts` is a string or large_string array. A text of under 5 words is one shingle, as are the bytes of a text with
    no words. The row of a null is undefined.
    """
    signatures = np.empty((len(texts), BIN_COUNT), np.uint8)
    data, offsets = view_strings(texts)
    previous_row, previous_minima = -1, np.empty(0, np.uint32)
    for block in iter_word_blocks(texts):
        shingles, counts = _hash_shingles(block)
        if len(wordless := np.flatnonzero(counts == 0)):
            rows = (wordless + block.first_row).tolist()
            digests = [xxhash.xxh3_64_intdigest(data.data[offsets[row] : offsets[row + 1]]) for row in rows]
            shingles = np.insert(shingles, np.cumsum(counts)[wordless], np.array(digests, np.uint64))
            counts[wordless] = 1
        minima = _compute_minima(shingles, counts)
        if block.first_row == previous_row:
            np.minimum(minima, previous_minima, out=minima)
        previous_row, previous_minima = block.first_row, minima
        # A minimum is small, so a multiplicative hash makes a uniform byte of it.
        signatures[block.first_row : block.first_row + len(counts)] = (minima * np.uint32(0x9E3779B1)) >> 24
    return signatures


def _hash_shingles(block: WordBlock) -> tuple[Hashes, Indices]:
    """Return the shingles of all rows, and the count of each row."""
    hasher, starts, ends = SequenceHasher(block.hashes), block.offsets[:-1], block.offsets[1:]
    word_counts = ends - starts
    shingles = np.empty(len(block.hashes), np.uint64)
    shingles[: 1 - SHINGLE_WORDS] = hasher.hash_ngrams(SHINGLE_WORDS)
    is_shingle = np.ones(len(shingles), np.bool_)
    for distance in range(1, SHINGLE_WORDS):
        is_shingle[ends[word_counts >= distance] - distance] = False
    is_short = (word_counts > 0) & (word_counts < SHINGLE_WORDS)
    shingles[starts[is_short]] = hasher.hash_ranges(starts[is_short], ends[is_short])
    is_shingle[starts[is_short]] = True
    return shingles[is_shingle], np.maximum(word_counts - (SHINGLE_WORDS - 1), is_short)


def _compute_minima(shingles: Hashes, counts: Indices) -> _Minima:
    starts = np.cumsum(counts) - counts
    minima = np.full((len(counts), BIN_COUNT), _EMPTY)
    for rows in _group_by_count(np.flatnonzero(counts <= _MAX_DENSE_SHINGLES), counts):
        minima[rows] = _compute_all_fallbacks(shingles, starts[rows], counts[rows]) + _FALLBACK_OFFSET
    bins = np.repeat(np.arange(0, minima.size, BIN_COUNT), counts)
    bins += shingles.view(np.intp) & (BIN_COUNT - 1)
    np.minimum.at(minima.reshape(-1), bins, (shingles >> np.uint64(33)).astype(np.uint32))
    if len(empty_bins := np.flatnonzero(minima == _EMPTY)):
        rows = empty_bins // BIN_COUNT
        fallbacks = _compute_fallbacks(shingles, starts[rows], counts[rows], empty_bins & (BIN_COUNT - 1))
        minima.reshape(-1)[empty_bins] = fallbacks + _FALLBACK_OFFSET
    return minima


def _group_by_count(indices: Indices, counts: Indices) -> Iterator[Indices]:
    """Divide `indices` into groups whose `counts` differ by less than a factor of 2, to limit padding."""
    exponents = np.frexp(counts[indices] - 1)[1]
    return (indices[exponents == exponent] for exponent in np.flatnonzero(np.bincount(exponents)))


def _compute_fallbacks(shingles: Hashes, starts: Indices, counts: Indices, bins: Indices) -> _Fallbacks:
    """Return the fallback of each of `bins`, over the corresponding range of `shingles`."""
    lanes = np.empty(_LANE_COUNT * len(shingles) + counts.max(), np.uint16)  # one after another, then padding
    lanes[: _LANE_COUNT * len(shingles)].reshape(_LANE_COUNT, -1)[:] = (
        shingles.view(np.uint16).reshape(-1, _LANE_COUNT).T
    )
    windows = sliding_window_view(lanes, int(counts.max()) + 1)
    starts = starts + (bins & (_LANE_COUNT - 1)) * len(shingles)
    multipliers = _LANE_MULTIPLIERS.take(bins // _LANE_COUNT)
    fallbacks = np.empty(len(bins), np.uint16)
    for group in _group_by_count(np.arange(len(bins)), counts):
        width = counts[group].max() + 1  # `reduceat` needs an item after each range
        values = windows[starts[group], :width]
        values *= multipliers[group, None]
        edges = np.repeat(np.arange(0, values.size, width), 2)
        edges[1::2] += counts[group]
        fallbacks[group] = np.minimum.reduceat(values.reshape(-1), edges)[::2]
    return fallbacks


def _compute_all_fallbacks(shingles: Hashes, starts: Indices, counts: Indices) -> _Fallbacks:
    """Return BIN_COUNT fallbacks for each range of `shingles`. A range is padded with its last shingle."""
    fallbacks = np.empty((len(starts), len(_LANE_MULTIPLIERS)), np.uint64)
    positions, step = np.arange(counts.max())[:, None], _DENSE_STEP_SHINGLES // counts.max()
    for first in range(0, len(starts), step):
        rows = slice(first, first + step)
        lanes = shingles.take(starts[rows] + np.minimum(positions, counts[rows] - 1)).view(np.uint16)
        values = _LANE_MULTIPLIERS[:, None, None] * lanes  # (multipliers, positions, rows * lanes)
        fallbacks[rows] = values.min(axis=1).view(np.uint64).T
    return fallbacks.view(np.uint16)
