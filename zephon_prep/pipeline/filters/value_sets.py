"""A set of texts, stored as their sorted 128-bit hashes. Outer whitespace and the Unicode form are ignored."""

import unicodedata
from collections.abc import Buffer, Iterable
from functools import partial

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_128_digest

_HASH_TYPE = np.dtype("S16")


def encode_value_set(blocks: Iterable[list[str]]) -> bytearray:
    """Return the set of the non-empty texts in `blocks`."""
    data = bytearray()
    for texts in blocks:
        data += _hash_texts(filter(None, map(str.strip, texts)))
    np.frombuffer(data, _HASH_TYPE).sort()
    return data


def find_members(value_set: Buffer, texts: list[str]) -> npt.NDArray[np.bool_]:
    """Return whether each of `texts` is in `value_set`."""
    members = np.frombuffer(value_set, _HASH_TYPE)
    if not len(members):
        return np.zeros(len(texts), bool)
    hashes = np.frombuffer(_hash_texts(map(str.strip, texts)), _HASH_TYPE)
    is_member: npt.NDArray[np.bool_] = members.take(members.searchsorted(hashes), mode="clip") == hashes
    return is_member


def _hash_texts(texts: Iterable[str]) -> bytes:
    return b"".join(map(xxh3_128_digest, map(str.encode, map(partial(unicodedata.normalize, "NFC"), texts))))
