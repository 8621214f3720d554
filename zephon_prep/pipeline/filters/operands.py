"""Provide the columns that expressions read from one batch."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.errors import PrepError, quote_name
from zephon_prep.pipeline.filters.expressions import SOURCE_PATH, Operand
from zephon_prep.pipeline.filters.fields import FieldPath, create_text_array, read_field
from zephon_prep.pipeline.filters.statistics import TEXT_PASSES
from zephon_prep.schema.values import from_numpy, get_validity


class BatchOperands:
    """Computes each operand once. A text pass reads only the rows that are still kept when it is first needed."""

    def __init__(self, rows: pa.RecordBatch, shard_names: Sequence[str], row_counts: Sequence[int] = ()) -> None:
        """`row_counts` gives the rows of each shard, if there are several."""
        self.rows = rows
        self.kept_indices: npt.NDArray[np.intp] = np.arange(len(rows))  # may only lose elements
        self._shard_names, self._row_counts = shard_names, row_counts or [len(rows)]
        self._arrays: dict[Operand, pa.Array] = {}  # each with an element for every row

    def read_operand(self, operand: Operand) -> pa.Array:
        """Return the operand's value in each kept row. Raises PrepError."""
        if operand not in self._arrays:
            if operand.statistic:
                self._run_text_pass(operand.path, operand.statistic)
            elif operand.path == SOURCE_PATH:
                shard_indices = np.repeat(np.arange(len(self._shard_names)), self._row_counts)
                self._arrays[operand] = create_text_array(list(self._shard_names)).take(from_numpy(shard_indices))
            else:
                self._arrays[operand] = read_field(self.rows, operand.path)
        array = self._arrays[operand]
        return array if len(self.kept_indices) == len(array) else array.take(from_numpy(self.kept_indices))

    def set_field(self, name: str, values: pa.Array) -> None:
        index = self.rows.schema.get_field_index(name)
        self.rows = self.rows.append_column(name, values) if index < 0 else self.rows.set_column(index, name, values)
        self._arrays = {operand: array for operand, array in self._arrays.items() if operand.path[0] != name}

    def _run_text_pass(self, path: FieldPath, statistic: str) -> None:
        texts, indices, field = self.read_operand(Operand(path)), self.kept_indices, quote_name(".".join(path))
        if texts.null_count == len(texts):
            self._arrays[Operand(path, statistic)] = pa.nulls(len(self.rows))
            return
        if not pa.types.is_string(texts.type):
            raise PrepError(f"{statistic}() takes text, but field {field} is {texts.type}")
        if texts.null_count:
            indices = indices[get_validity(texts)]
            texts = texts.drop_null()
        try:
            statistics = TEXT_PASSES[statistic](texts)
        except UnicodeDecodeError:
            raise PrepError(f"field {field} is not valid UTF-8") from None
        is_valid = np.zeros(len(self.rows), bool)
        is_valid[indices] = True
        validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
        for name, values in statistics.items():
            column = np.zeros(len(self.rows), values.dtype)
            column[indices] = values
            buffers, data_type = [validity, pa.py_buffer(column)], pa.from_numpy_dtype(values.dtype)
            self._arrays[Operand(path, name)] = pa.Array.from_buffers(data_type, len(column), buffers)
