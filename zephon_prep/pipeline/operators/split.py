"""--val-fraction: which rows are held out. Any change here would move rows between the splits of existing datasets."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from isal.isal_zlib import crc32

from zephon_prep.errors import PrepError, quote_name, suggest_name
from zephon_prep.formats.litdata.item_chunk import get_value_offsets
from zephon_prep.pipeline.operators.base import Batch, Operator, TaskContext
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.schema.canonical import encode_canonically
from zephon_prep.schema.values import from_numpy, get_validity, to_python_values
from zephon_prep.splitmix import mix


class SplitStoredRows(Operator):
    """Holds out rows by their text field, as it is stored."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self._key = self.recipe.text_field if self.recipe.val_key is None else self.recipe.val_key
        self._has_key, self._last_shard = False, ""

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.val_fraction) and recipe.val_key is None

    def apply(self, batch: Batch) -> Iterator[Batch]:
        rows, self._last_shard = batch.rows, batch.origin.shard
        if self._key not in rows.schema.names:
            yield batch
            return
        self._has_key = True
        keys = rows.column(rows.schema.names.index(self._key))
        mask = compute_val_mask(keys, self.recipe.val_fraction or 0, self.recipe.exact_values)
        for is_val in (False, True):
            yield Batch(rows.take(from_numpy(np.flatnonzero(mask == is_val))), batch.origin, is_val)

    def flush(self) -> Iterable[Batch]:
        if self._last_shard and not self._has_key:
            raise PrepError(
                f"--val-fraction hashes field {quote_name(self._key)}, which is missing from {self._last_shard}."
                f"{suggest_name(self._key, self.context.source_schema.get_names())} "
                "Name a field of the sources with --val-key."
            )
        return ()


class SplitSourceRows(SplitStoredRows):
    """Holds out rows by a field of the source, before any other operator can change it."""

    changes_schema = True

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return recipe.val_key is not None

    def apply(self, batch: Batch) -> Iterator[Batch]:
        return (side for side in super().apply(batch) if len(side.rows))


def compute_val_mask(keys: pa.Array, fraction: float, decode_json: bool = True) -> npt.NDArray[np.bool_]:
    """Return which rows are held out, by a hash of their keys. A row whose key is null never is."""
    encoded: list[bytes] | list[memoryview]
    if pa.types.is_string(keys.type):
        data = memoryview(keys.buffers()[2] or b"")
        encoded = [data[start:end] for start, end in pairwise(get_value_offsets(keys).tolist())]
    else:
        # A string hashes alike in a JSON field and in a string field.
        encoded = [
            value.encode(errors="surrogatepass") if decode_json and type(value) is str else encode_canonically(value)
            for value in to_python_values(keys, decode_json)
        ]
    checksums = np.fromiter(map(crc32, encoded), np.uint64, len(keys))
    lengths = np.fromiter(map(len, encoded), np.uint64, len(keys)) + np.uint64(1)  # or "" would hash to 0
    mask: npt.NDArray[np.bool_] = mix(checksums | lengths << np.uint64(32)) < np.uint64(int(fraction * 2**64))
    return mask & get_validity(keys)
