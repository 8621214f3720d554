"""Assign lengths to as few bins as possible, by a deterministic heuristic.

A bin starts with the longest remaining length, and is closed by one length or a pair that fits its free space. Plain
best-fit decreasing lacks the pairs, and wastes about 6% when no lengths are short.
"""

from itertools import cycle

import numpy as np

from zephon_prep.pipeline.tokens.sequences import Integers

TOLERANCE_DIVISOR = 256  # a bin counts as closed with this fraction of its capacity free


def assign_bins(lengths: Integers, capacity: int) -> Integers:
    """Return the bin of each of `lengths`, which are between 1 and `capacity`. Bins are numbered from 0."""
    is_partial = lengths < capacity
    ordered_lengths, bin_starts = _order_lengths(lengths[is_partial], capacity)
    bin_sizes = np.diff([*bin_starts, len(ordered_lengths)])
    # Equal lengths are interchangeable, so the nth use of a length is the nth item of that length.
    by_length = np.flatnonzero(is_partial)[np.argsort(lengths[is_partial], kind="stable")]
    bins = np.cumsum(~is_partial) + (len(bin_starts) - 1)
    bins[by_length] = np.repeat(np.arange(len(bin_starts)), bin_sizes)[np.argsort(ordered_lengths, kind="stable")]
    return bins


def _order_lengths(lengths: Integers, capacity: int) -> tuple[list[int], list[int]]:
    """Return `lengths` in the order of their bins, and the index at which each bin starts."""
    distinct, distinct_counts = np.unique_counts(lengths)
    counts = dict(zip(distinct.tolist(), distinct_counts.tolist(), strict=True))
    max_length, tolerance = max(counts, default=0), capacity // TOLERANCE_DIVISOR
    # Two bit sets of the remaining lengths: bit `length` of the first, and bit `2 * max_length - length` of the second.
    available, mirrored = sum(1 << length for length in counts), sum(1 << 2 * max_length - length for length in counts)
    input_lengths = cycle(lengths.tolist())
    ordered_lengths: list[int] = []
    bin_starts = []
    while length := max(available.bit_length() - 1, 0):
        longest, free = length, capacity
        bin_starts.append(len(ordered_lengths))
        while length > 0:
            ordered_lengths.append(length)
            free -= length
            counts[length] -= 1
            if not counts[length]:
                available ^= 1 << length
                mirrored ^= 1 << 2 * max_length - length
            if free <= 2 * longest:
                length = (available & (2 << free) - 1).bit_length() - 1  # the longest that fits
                if length < 0 or free - length <= tolerance:
                    continue
                if pairs := available & mirrored >> 2 * max_length - free:
                    length = pairs.bit_length() - 1
                    continue
            else:
                length = available.bit_length() - 1
            # Nothing closes the bin yet. Lengths in their input order keep both the bin and the rest varied.
            if counts[next_length := next(input_lengths)] and 2 * next_length <= free:
                length = next_length
    return ordered_lengths, bin_starts
