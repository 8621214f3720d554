"""The exchange's scratch file: rows with a 64-bit key each, sorted into slots that cover equal ranges of keys.

It starts with a table of the slots' offsets, so any range of keys costs two reads. Each slot is a checksum, its
decompressed size, and one lz4 frame of an Arrow batch whose last column is the keys.
"""

import struct
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from isal.isal_zlib import crc32

from zephon_prep.schema.values import from_numpy

PREFIX_BITS = 32  # a key range is a range of these leading bits, so that its arithmetic fits in 64
ALL_KEYS = range(1 << PREFIX_BITS)
_PREFIX_SHIFT = np.uint64(64 - PREFIX_BITS)
_KEY_FIELD = pa.field("", pa.uint64())
_SLOT_HEADER = struct.Struct("<IQ")
_CODEC = "lz4"


class KeyedRows(NamedTuple):
    rows: pa.RecordBatch
    keys: npt.NDArray[np.uint64]


class CorruptSpillError(Exception):
    pass


def get_key_range(buckets: range, bucket_count: int) -> range:
    """Return the keys of `buckets`, if `bucket_count` buckets divide all keys equally."""
    return range(*(-(-(edge << PREFIX_BITS) // bucket_count) for edge in (buckets.start, buckets.stop)))


def get_bucket_keys(buckets: npt.NDArray[np.intp], bucket_count: int) -> npt.NDArray[np.uint64]:
    """Return the first key of each of `buckets`."""
    return (-(-(buckets << PREFIX_BITS) // bucket_count)).astype(np.uint64) << _PREFIX_SHIFT


def encode_spill(records: KeyedRows, key_range: range, slot_count: int) -> tuple[list[bytes | memoryview], int]:
    """Return the parts of a file that covers `key_range`, and a checksum of them all."""
    rows, keys = records
    keyed = pa.RecordBatch.from_arrays([*rows.columns, from_numpy(keys)], schema=rows.schema.append(_KEY_FIELD))
    order = np.argsort(keys, kind="stable")
    slots = ((keys[order] >> _PREFIX_SHIFT) - key_range.start) * slot_count // len(key_range)
    parts: list[bytes | memoryview] = []
    offsets, checksum = [8 * (slot_count + 1)], 0
    for start, end in pairwise(np.searchsorted(slots, np.arange(slot_count + 1, dtype=np.uint64))):
        message = keyed.take(from_numpy(order[start:end])).serialize()
        frame = pa.compress(message, _CODEC, asbytes=True)
        parts += (_SLOT_HEADER.pack(crc32(frame), message.size), frame)
        offsets.append(offsets[-1] + _SLOT_HEADER.size + len(frame))
        checksum = crc32(parts[-2], checksum)
    return [np.array(offsets, "<u8").tobytes(), *parts], checksum


def read_spill(
    read_bytes: Callable[[int, int], bytes], schema: pa.Schema, file_range: range, slot_count: int, key_range: range
) -> Iterator[KeyedRows]:
    """Yield the rows in `key_range`, sorted by key, of a file that covers `file_range`. Raises CorruptSpillError."""
    first, last = ((key - file_range.start) * slot_count // len(file_range) for key in (key_range[0], key_range[-1]))
    keyed_schema, bounds = schema.append(_KEY_FIELD), np.array([key_range.start, key_range.stop], np.uint64)
    try:
        offsets = struct.unpack(f"<{last - first + 2}Q", read_bytes(8 * first, 8 * (last + 2)))
        data = memoryview(read_bytes(offsets[0], offsets[-1]))
        for start, end in pairwise(offset - offsets[0] for offset in offsets):
            checksum, size = _SLOT_HEADER.unpack_from(data, start)
            if crc32(frame := data[start + _SLOT_HEADER.size : end]) != checksum:
                raise CorruptSpillError
            keyed = pa.ipc.read_record_batch(pa.decompress(frame, size, _CODEC), keyed_schema)
            if not keyed.num_rows:
                continue
            keys = np.from_dlpack(keyed.column(len(schema))).view(np.uint64)
            start, end = np.searchsorted(keys >> _PREFIX_SHIFT, bounds)
            rows = keyed.slice(start, end - start)
            if 0 < rows.num_rows < keyed.num_rows:
                rows = pa.concat_batches([rows])  # releases the rows of other ranges
            if rows.num_rows:
                yield KeyedRows(rows.select(range(len(schema))), keys[start:end].copy())
    except struct.error, pa.ArrowException, OverflowError:
        raise CorruptSpillError from None
