"""Compare a batch with a transform's shorter result: were the missing rows merged or removed, and which are they?"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.schema.arrays import iter_leaves, iter_members

MAX_SEARCH_PASSES = 32  # a filter keeps the order of rows, and so is recognized in the first


def has_merged_rows(batch: pa.RecordBatch, results: Sequence[pa.RecordBatch]) -> bool:
    """Return whether `results` hold every text of `batch`, in fewer rows than there are distinct texts.

    The texts are the values of the top-level string field that has the most bytes.
    """
    if not (columns := [(name, column) for name, column in iter_members(batch) if _is_string(column)]):
        return False
    name, texts = max(columns, key=lambda item: _count_bytes(item[1]))
    outputs = [item for result in results for item in iter_leaves(result) if _is_string(item[1])]
    if 0 < sum(_count_bytes(leaf) for path, leaf in outputs if path == (name,)) < _count_bytes(texts):
        return False  # the usual filter, found without reading any text
    row_count, lengths = sum(map(len, results)), pc.binary_length(texts)
    if not outputs or pc.sum(pc.sign(lengths), min_count=0).as_py() <= row_count:
        return False
    distinct_texts = [text for text in pc.unique(texts).cast(pa.large_binary()).to_pylist() if text]
    if len(distinct_texts) <= row_count:
        return False
    values = (value for _, leaf in outputs for value in leaf.cast(pa.large_binary()).to_pylist() if value)
    return _contains_all(b"".join(values), distinct_texts)


def find_removed_rows(batch: pa.RecordBatch, results: Sequence[pa.RecordBatch]) -> npt.NDArray[np.intp]:
    """Return the indices of the rows that `results` lack, if some unchanged column tells them all; otherwise none."""
    if not results:
        return np.arange(len(batch))
    missing_count = len(batch) - sum(map(len, results))
    result_columns = [dict(iter_members(result)) for result in results]
    for name, column in sorted(iter_members(batch), key=lambda item: item[1].nbytes):
        is_hashable = _is_string(column) or pa.types.is_integer(column.type) or pa.types.is_float64(column.type)
        if is_hashable and all(name in columns and columns[name].type == column.type for columns in result_columns):
            kept = pa.concat_arrays([columns[name] for columns in result_columns])
            indices = pc.indices_nonzero(pc.invert(pc.is_in(column, kept)))
            if len(indices) == missing_count and not pc.is_in(kept, column).false_count:
                return np.array(indices.to_pylist(), np.intp)
    return np.arange(0)


def _contains_all(data: bytes, texts: Sequence[bytes]) -> bool:
    """Each search starts at the previous match. Many matches out of order, with no miss, are enough for True."""
    offset = pass_count = 0
    for text in texts:
        if (offset := data.find(text, offset)) < 0:
            if (offset := data.find(text)) < 0:
                return False
            if (pass_count := pass_count + 1) == MAX_SEARCH_PASSES:
                break
    return True


def _is_string(array: pa.Array) -> bool:
    return bool(pa.types.is_string(array.type) or pa.types.is_large_string(array.type))


def _count_bytes(texts: pa.Array) -> int:
    return int(pc.sum(pc.binary_length(texts), min_count=0).as_py())
