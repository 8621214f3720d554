"""litData's classic chunk, for pytree items and for blocks of tokens: a count, a table of offsets, then the items."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.formats.litdata.pytree import NUMPY_TYPES

FLAT = "no_header_numpy"  # litdata's serializer for arrays of one dimension


def encode_item_chunk(table: pa.Table) -> list[bytes | memoryview]:
    """Return the chunk's bytes, in parts. `table` has one binary column, with an item in each row."""
    arrays = table.column(0).chunks
    offsets = [get_value_offsets(array) for array in arrays]
    ends = np.concatenate([[4 * (table.num_rows + 2)], *map(np.diff, offsets)]).cumsum()
    header = np.concatenate([[table.num_rows], ends]).astype("<u4").tobytes()
    data = (memoryview(array.buffers()[2])[span[0] : span[-1]] for array, span in zip(arrays, offsets, strict=True))
    return [header, *data]


def get_value_offsets(array: pa.Array) -> npt.NDArray[np.int32]:
    """Return the offsets of a string or binary array's values in its last buffer."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def create_binary_array(values: npt.NDArray[Any], lengths: npt.NDArray[Any] | None = None) -> pa.Array:
    """Return each row of `values` as bytes or, with `lengths`, each run of a flat array."""
    if lengths is None:
        lengths = np.full(len(values), values[:1].size)
    offsets = np.concatenate([[0], lengths.cumsum() * values.itemsize]).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.binary(), len(lengths), buffers)


def get_type_code(dtype: npt.DTypeLike) -> int:
    return [np.dtype(name) for name in NUMPY_TYPES].index(np.dtype(dtype))
