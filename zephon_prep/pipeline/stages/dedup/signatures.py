"""The signature of a row's key, and the files that hold those of a unit."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from xxhash import xxh3_128, xxh3_128_digest

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.files import read_task_input, store_file
from zephon_prep.catalog.records import StoredFile
from zephon_prep.formats.litdata.item_chunk import get_value_offsets
from zephon_prep.pipeline.recipe import Dedup
from zephon_prep.pipeline.text.extraction import extract_text
from zephon_prep.pipeline.text.minhash import compute_minhashes
from zephon_prep.schema.canonical import encode_canonically
from zephon_prep.schema.values import get_validity, to_python_values

SIGNATURES = "signatures"  # the kind of their files
MAX_FILE_ROWS = 1 << 16


class Signatures(NamedTuple):
    values: npt.NDArray[np.uint8]  # (rows, width)
    has_key: npt.NDArray[np.bool_]  # (rows,)


class SignatureSegment(NamedTuple):
    """A signature file and its directory."""

    directory: DatasetDirectory
    file: StoredFile


class KeyDigest:
    """A digest of a sequence of keys, which shows whether a unit that is read again has the same rows."""

    def __init__(self) -> None:
        self._contents, self._lengths = xxh3_128(), xxh3_128()

    def add_keys(self, keys: pa.Array) -> None:
        data, offsets = _encode_keys(keys)
        self._contents.update(data[offsets[0] : offsets[-1]])
        self._lengths.update(np.where(get_validity(keys), np.diff(offsets), -1).astype("<i8").tobytes())

    def __str__(self) -> str:
        return self._contents.hexdigest()[:16] + self._lengths.hexdigest()[:16]


def get_keys(rows: pa.RecordBatch, dedup: Dedup) -> pa.Array:
    index = rows.schema.get_field_index(dedup.key)
    return pa.nulls(len(rows), pa.string()) if index < 0 else rows.column(index)


def compute_signatures(keys: pa.Array, dedup: Dedup) -> Signatures:
    if dedup.method == "near":
        texts = extract_text(keys)
        return Signatures(compute_minhashes(texts), get_validity(texts))
    data, offsets = _encode_keys(keys)
    digests = b"".join([xxh3_128_digest(data[start:end]) for start, end in pairwise(offsets.tolist())])
    return Signatures(np.frombuffer(digests, np.uint8).reshape(len(keys), 16), get_validity(keys))


def store_signatures(directory: DatasetDirectory, pieces: Sequence[Signatures]) -> StoredFile:
    """Store the signatures of the rows, and then a byte for each that is 0 for a null key."""
    values, has_key = _concatenate_signatures(pieces)
    values[~has_key] = 0
    return store_file(directory, SIGNATURES, values.data, has_key.data, rows=len(values))


def read_signatures(segments: Sequence[SignatureSegment]) -> Signatures:
    def read_segment(segment: SignatureSegment) -> Signatures:
        data, row_count = np.frombuffer(read_task_input(*segment), np.uint8), segment.file.rows
        return Signatures(data[:-row_count].reshape(row_count, -1), data[-row_count:].view(np.bool_))

    directory = segments[0].directory
    return _concatenate_signatures(directory.storage.map(read_segment, segments, directory.is_remote))


def _concatenate_signatures(pieces: Sequence[Signatures]) -> Signatures:
    return Signatures(*(np.concatenate(arrays) for arrays in zip(*pieces, strict=True)))


def _encode_keys(keys: pa.Array) -> tuple[memoryview, npt.NDArray[np.integer]]:
    """Return the bytes of all keys, and their offsets. A string has the same bytes in a JSON field."""
    if pa.types.is_string(keys.type) or pa.types.is_binary(keys.type):
        return memoryview(keys.buffers()[2] or b""), get_value_offsets(keys)
    encoded = list(map(_encode_value, to_python_values(keys)))
    return memoryview(b"".join(encoded)), np.cumsum([0, *map(len, encoded)])


def _encode_value(value: object) -> bytes:
    """No UTF-8 text starts with 0xFF, so 1 differs from "1". JSON would make NaN equal to infinity."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    is_fractional = isinstance(value, float) and not value.is_integer()
    return b"\xff" + (repr(value).encode() if is_fractional else encode_canonically(value))
