"""A value's encoding, independent of its format and schema. Splits depend on it, so it can never change."""

from typing import Any

import msgspec
import numpy as np

_encode_json = msgspec.json.Encoder(enc_hook=str, order="sorted").encode


def encode_canonically(value: Any) -> bytes:
    """Encode `value` as JSON with sorted keys, without null members, and with integral floats as integers."""
    return _encode_json(_normalize(value))


def _normalize(value: Any) -> Any:
    if type(value) is dict:
        return {
            key: member if type(member) is str else _normalize(member)
            for key, member in value.items()
            if member is not None
        }
    if type(value) in (list, tuple):
        return list(map(_normalize, value))
    if type(value) is np.ndarray:
        return _normalize(value.tolist())
    return int(value) if type(value) is float and value.is_integer() else value
