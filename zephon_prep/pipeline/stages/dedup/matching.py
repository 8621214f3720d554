"""Find matching signatures by locality-sensitive hashing.

Rows that agree in a band of their signatures share a bucket. A row is compared with only the row before it in each
bucket, so a million copies of a page cost no more than a million pages.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from zephon_prep.pipeline.recipe import Dedup
from zephon_prep.pipeline.stages.dedup.signatures import Signatures
from zephon_prep.pipeline.text.minhash import BIN_COUNT
from zephon_prep.splitmix import mix

type Keys = npt.NDArray[np.uint64]
type Indices = npt.NDArray[np.int64]

MIN_BAND_BYTES, MAX_BAND_BYTES = 4, 8  # shorter bands would collide by chance in a large dataset
MIN_CANDIDATE_PROBABILITY = 0.9  # for a pair whose similarity equals the threshold


class Buckets(NamedTuple):
    """The rows of one band that have a key, sorted by their bucket's key and then by index."""

    keys: Keys
    row_indices: Indices


class Matcher:
    def __init__(self, dedup: Dedup) -> None:
        is_near, similarity = dedup.method == "near", dedup.similarity
        self._band_bytes = _choose_band_bytes(similarity)
        # One more band is the whole signature, so that identical rows meet however crowded their other buckets are.
        self.band_count = 1 + (BIN_COUNT // self._band_bytes if is_near and similarity < 1 else 0)
        self._min_equal_share = similarity + (1 - similarity) / 256  # one unequal bin in 256 has the same byte

    def iter_buckets(self, signatures: Signatures) -> Iterator[Buckets]:
        """Yield each band. The bands' keys lie in consecutive ranges, which together cover 64 bits evenly."""
        row_indices = np.flatnonzero(signatures.has_key)
        values = signatures.values if len(row_indices) == len(signatures.values) else signatures.values[row_indices]
        for band in range(self.band_count):
            keys = mix(self._read_band(values, band)) // np.uint64(self.band_count)
            order = sort_keys(keys)
            offset = np.uint64(band * (2**64 // self.band_count))
            yield Buckets(keys[order] + offset, row_indices[order])

    def verify_pairs(self, first: npt.NDArray[np.uint8], second: npt.NDArray[np.uint8]) -> npt.NDArray[np.bool_]:
        """Return which rows of two arrays of signatures match."""
        equal_counts = (first == second).view(np.uint8).sum(axis=1, dtype=np.uint8)
        return np.asarray(equal_counts >= math.ceil(self._min_equal_share * first.shape[1]))

    def find_matches(self, signatures: Signatures) -> Indices:
        """Return for each row the index of an earlier row that matches it, or -1."""
        matches = np.full(len(signatures.values), -1, np.int64)
        for keys, row_indices in self.iter_buckets(signatures):
            positions = np.flatnonzero(keys[1:] == keys[:-1])
            positions = positions[matches[row_indices[positions + 1]] < 0]
            earlier, later = row_indices[positions], row_indices[positions + 1]
            is_match = self.verify_pairs(signatures.values[earlier], signatures.values[later])
            matches[later[is_match]] = earlier[is_match]
        return matches

    def _read_band(self, values: npt.NDArray[np.uint8], band: int) -> Keys:
        if not band:
            words: Keys = values.view("<u8")
            return np.asarray(words @ (mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)))
        start = min((band - 1) * self._band_bytes, BIN_COUNT - 8)  # of the 8 bytes that are loaded
        shift, mask = 8 * ((band - 1) * self._band_bytes - start), 2 ** (8 * self._band_bytes) - 1
        return np.asarray(values[:, start : start + 8].view("<u8")[:, 0] >> np.uint64(shift) & np.uint64(mask))


def sort_keys(keys: Keys) -> Indices:
    """Return the stable order of uniformly distributed `keys`, several times as fast as `np.argsort`."""
    mask = np.uint64(2 ** len(keys).bit_length() - 1)
    order: Indices = (np.sort(keys & ~mask | np.arange(len(keys), dtype=np.uint64)) & mask).view(np.int64)
    return order[np.argsort(keys[order], kind="stable")]  # for the few keys that differ only in the bits of `mask`


def _choose_band_bytes(similarity: float) -> int:
    def is_sufficient(band_bytes: int) -> bool:
        return 1 - (1 - similarity**band_bytes) ** (BIN_COUNT // band_bytes) >= MIN_CANDIDATE_PROBABILITY

    return next(filter(is_sufficient, range(MAX_BAND_BYTES, MIN_BAND_BYTES, -1)), MIN_BAND_BYTES)
