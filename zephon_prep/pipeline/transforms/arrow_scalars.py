"""Keep pyarrow from importing pandas for the 3 in `pc.greater(column, 3)`.

`pa.scalar` imports it to test for its types. That takes 0.6 s in each worker, which is more than a filter's own work.
"""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from zephon_prep.schema.values import from_numpy

_create_scalar = pa.scalar


@cache
def replace_scalar_constructor() -> None:
    pa.scalar = pa.lib.scalar = create_scalar  # pyarrow.compute calls the second


def create_scalar(value: Any, *arguments: Any, **options: Any) -> pa.Scalar:
    """Return what `pa.scalar` does. A plain boolean, number or ASCII string is built from its bytes."""
    if not arguments and not options:
        if type(value) is bool:
            return pa.Array.from_buffers(pa.bool_(), 1, [None, pa.py_buffer(bytes([value]))])[0]
        if type(value) is float or (type(value) is int and value.bit_length() < 64):
            return from_numpy(np.array([value]))[0]
        if type(value) is str and value.isascii() and len(value) < 1 << 20:
            offsets = pa.py_buffer(np.array([0, len(value)], np.int32))
            return pa.StringArray.from_buffers(1, offsets, pa.py_buffer(value.encode()))[0]
    return _create_scalar(value, *arguments, **options)
