"""All of the order's randomness. It is integer arithmetic (SplitMix64), so no library's upgrade can change it."""

import numpy as np
import numpy.typing as npt

from zephon_prep.splitmix import MASK, mix

type IntArray = npt.NDArray[np.int64]

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def derive_key(*numbers: int) -> int:
    """Mix `numbers` one at a time: with a sum, seed 1 in epoch 0 would repeat seed 0 in epoch 1."""
    key = 0
    for number in numbers:
        key = mix((key + _GOLDEN_GAMMA & MASK) ^ (number & MASK))
    return key


def make_hashes(key: int, count: int) -> npt.NDArray[np.uint64]:
    """Return `count` distinct hashes."""
    return mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_GOLDEN_GAMMA) + np.uint64(key))


def make_permutation(key: int, count: int) -> IntArray:
    return np.argsort(make_hashes(key, count))  # there are no ties, so every sorting algorithm agrees
