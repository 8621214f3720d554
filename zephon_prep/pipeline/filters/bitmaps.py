"""Sets of positions in a text, with one bit for each position, so that one operation covers 64 characters."""

import numpy as np
import numpy.typing as npt

type Bitmap = npt.NDArray[np.uint64]  # position i is bit i % 64 of element i // 64
type Integers = npt.NDArray[np.int64]

WORD_BITS = 64


def create_bitmap(mask: npt.NDArray[np.bool_] | npt.NDArray[np.uint8]) -> Bitmap:
    """Return the positions at which `mask` is nonzero. Its length must be a multiple of WORD_BITS."""
    return np.packbits(mask, bitorder="little").view("<u8")


def shift_bits(bitmap: Bitmap, distance: int) -> Bitmap:
    """Add `distance`, which may be negative, to every position."""
    word_count, bit_count = divmod(abs(distance), WORD_BITS)
    if distance > 0:
        shifted = bitmap << bit_count
        shifted[1:] |= bitmap[:-1] >> (WORD_BITS - bit_count)
    else:
        shifted = bitmap >> bit_count
        shifted[:-1] |= bitmap[1:] << (WORD_BITS - bit_count)
    if word_count:
        padding = np.zeros(min(word_count, len(bitmap)), np.uint64)
        return np.concatenate([padding, shifted[:-word_count]] if distance > 0 else [shifted[word_count:], padding])
    return shifted


def fill_runs(seeds: Bitmap, runs: Bitmap, direction: int = 1) -> Bitmap:
    """Return the positions from each seed in `runs` to the end of its run, or with `direction` -1 to the start."""
    filled, distance = seeds & runs, direction
    while (added := shift_bits(filled, distance) & runs & ~filled).any():  # the distance doubles each time
        filled |= added
        runs = runs & shift_bits(runs, distance)
        distance *= 2
    return filled


def list_positions(bitmap: Bitmap) -> Integers:
    return np.flatnonzero(np.unpackbits(bitmap.view(np.uint8), bitorder="little").view(np.bool_))


def count_between(bitmap: Bitmap, offsets: Integers) -> Integers:
    """Return how many positions lie in each range between consecutive `offsets`."""
    word_indices, bit_indices = offsets >> 6, (offsets & 63).astype(np.uint64)
    counts_through_word = np.cumsum(np.bitwise_count(bitmap), dtype=np.int64)[word_indices]
    return np.diff(counts_through_word - np.bitwise_count(bitmap[word_indices] >> bit_indices))
