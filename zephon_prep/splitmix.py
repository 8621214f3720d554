"""SplitMix64's mixing step. Training orders, shuffles and splits all depend on it, so it can never change."""

from typing import Any

import numpy.typing as npt

MASK: int = (1 << 64) - 1


def mix[Bits: (int, npt.NDArray[Any])](bits: Bits) -> Bits:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    mixed: Bits = bits ^ bits >> 31
    return mixed
