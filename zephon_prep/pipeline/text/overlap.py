"""Find the texts that share a sequence of words with an evaluation set.

Lengths are sums of word weights, so a sequence in a script without spaces has more characters than 13. Every sequence
in the index has a prefix of MIN_WORDS. So one Bloom filter lookup for each word of a text rules out all lengths.
"""

from collections.abc import Buffer
from hashlib import shake_128
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.pipeline.text.characters import WORD_WEIGHT, Indices
from zephon_prep.pipeline.text.words import Hashes, SequenceHasher, WordBlock, concatenate_ranges, iter_word_blocks

type _Cells = npt.NDArray[np.uint32]

SEQUENCE_WORDS = 13
MIN_WORDS = 8  # a string under SEQUENCE_WORDS is one sequence if it has this many, and is otherwise ignored
# A hash sets up to 4 bits in one 32-bit cell of a Bloom filter, so a lookup is one memory access. With at most 3 hashes
# in a mean cell, about 1% of lookups are false positives.
_MAX_HASHES_PER_CELL = 3
_CELL_MASKS = np.bitwise_or.reduce(
    np.uint32(1) << np.frombuffer(shake_128().digest(4096), np.uint8).reshape(4, -1) % 32
)


class Sequences(NamedTuple):
    hashes: Hashes
    prefix_hashes: Hashes  # of the first MIN_WORDS of each
    text_indices: Indices  # of the texts that have a sequence


def hash_sequences(texts: pa.Array) -> Sequences:
    """Hash the sequences of a string array without nulls."""
    hashes, prefix_hashes, text_indices = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)], [np.empty(0, np.intp)]
    for block in iter_word_blocks(texts):
        hasher, positions = SequenceHasher(block.hashes), _accumulate_weights(block)
        word_counts, starts = np.diff(block.offsets), np.arange(len(block.hashes))
        text_ends = np.repeat(block.offsets[1:], word_counts)
        ends = _find_ends(positions, starts, SEQUENCE_WORDS)
        is_sequence = ends <= text_ends
        is_matchable = np.diff(positions[block.offsets]) >= MIN_WORDS * WORD_WEIGHT
        is_sequence[block.offsets[:-1][is_matchable]] = True
        starts, ends = starts[is_sequence], np.minimum(ends, text_ends)[is_sequence]
        hashes.append(hasher.hash_ranges(starts, ends))
        prefix_hashes.append(hasher.hash_ranges(starts, _find_ends(positions, starts, MIN_WORDS)))
        text_indices.append(np.flatnonzero(is_matchable) + block.first_row)
    return Sequences(np.concatenate(hashes), np.concatenate(prefix_hashes), np.concatenate(text_indices))


def encode_index(hashes: Hashes, prefix_hashes: Hashes) -> bytes:
    """Return the count of the sorted `hashes`, those hashes, and Bloom filters of them and of `prefix_hashes`."""
    filters = np.zeros((2, 2 << (len(hashes) // (2 * _MAX_HASHES_PER_CELL)).bit_length()), np.uint32)
    for cells, values in zip(filters, (hashes, prefix_hashes), strict=True):
        np.bitwise_or.at(cells, *_locate_bits(values, len(cells)))
    return b"".join([len(hashes).to_bytes(8, "little"), hashes.data, filters.data])


class SequenceIndex:
    """A view of the result of `encode_index`."""

    def __init__(self, data: Buffer) -> None:
        hash_count = int(np.frombuffer(data, np.uint64, 1)[0])
        self._hashes = np.frombuffer(data, np.uint64, hash_count, offset=8)
        self._filter, self._prefix_filter = np.frombuffer(data, np.uint32, offset=8 + self._hashes.nbytes).reshape(
            2, -1
        )

    def match_texts(self, texts: pa.Array) -> npt.NDArray[np.bool_]:
        """Return whether each of `texts` holds a sequence of the index. The result for a null is undefined."""
        is_match = np.zeros(len(texts), np.bool_)
        for block in iter_word_blocks(texts):
            is_match[self._match_block(block) + block.first_row] = True
        return is_match

    def _match_block(self, block: WordBlock) -> Indices:
        hasher, positions = SequenceHasher(block.hashes), _accumulate_weights(block)
        starts = _find_candidates(self._prefix_filter, _hash_prefixes(hasher, positions))
        rows = np.searchsorted(block.offsets, starts, "right") - 1
        min_ends = _find_ends(positions, starts, MIN_WORDS)
        max_ends = np.minimum(_find_ends(positions, starts, SEQUENCE_WORDS), block.offsets[rows + 1])
        counts = np.maximum(max_ends - min_ends + 1, 0)
        hashes = hasher.hash_ranges(np.repeat(starts, counts), concatenate_ranges(min_ends, counts))
        candidates = _find_candidates(self._filter, hashes)
        hashes = hashes[candidates]
        is_indexed = self._hashes.take(np.searchsorted(self._hashes, hashes), mode="clip") == hashes
        return np.repeat(rows, counts)[candidates[is_indexed]]


def _find_candidates(cells: _Cells, hashes: Hashes) -> Indices:
    """Return the indices of the `hashes` that the Bloom filter `cells` may hold."""
    indices, masks = _locate_bits(hashes, len(cells))
    return np.flatnonzero(cells[indices] & masks == masks)


def _locate_bits(hashes: Hashes, cell_count: int) -> tuple[Indices, _Cells]:
    """Return the cell index and bit mask of each hash. `cell_count` is a power of 2."""
    indices = hashes >> np.uint64(65 - cell_count.bit_length())
    return indices.view(np.intp), _CELL_MASKS[hashes.view(np.intp) & (len(_CELL_MASKS) - 1)]


def _hash_prefixes(hasher: SequenceHasher, positions: Indices) -> Hashes:
    """Hash MIN_WORDS from each word. A range may span rows, or be cut short by the end of the block."""
    hashes = hasher.hash_ngrams(MIN_WORDS)
    unspaced = np.flatnonzero(positions[MIN_WORDS:] - positions[:-MIN_WORDS] < MIN_WORDS * WORD_WEIGHT)
    ends = np.minimum(_find_ends(positions, unspaced, MIN_WORDS), len(positions) - 1)
    hashes[unspaced] = hasher.hash_ranges(unspaced, ends)
    return hashes


def _accumulate_weights(block: WordBlock) -> Indices:
    """Return the total weight before each word, and that of all words."""
    positions = np.zeros(len(block.weights) + 1, np.intp)
    np.cumsum(block.weights, dtype=np.intp, out=positions[1:])
    return positions


def _find_ends(positions: Indices, starts: Indices, word_count: int) -> Indices:
    """Return the end of the shortest range from each of `starts` that weighs `word_count` words."""
    return np.searchsorted(positions, positions[starts] + word_count * WORD_WEIGHT)
