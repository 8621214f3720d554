"""Infer the type of a CSV column. It is numeric only if every value is a number in its shortest spelling."""

import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.schema import kinds

# Integers have at most 15 digits here, so that a float holds them exactly.
_FLOAT = r"^(0|-?[1-9][0-9]{0,14}|-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9])|-?[1-9](\.0|\.[0-9]*[1-9])?[eE][-+][0-9]{1,3})$"


class ColumnType:
    """The narrowest type that holds all values seen. It does not depend on their order, or their division in blocks."""

    def __init__(self, is_text: bool) -> None:
        self._has_values = False
        self._is_integer = self._is_float = not is_text

    @property
    def is_final(self) -> bool:
        return self._has_values and not (self._is_integer or self._is_float)

    @property
    def data_type(self) -> pa.DataType:
        if not self._has_values:
            return pa.null()
        return pa.int64() if self._is_integer else pa.float64() if self._is_float else pa.string()

    def list_kinds(self) -> list[str]:
        """Return the observations that conflict with another file's exactly if the two files together need text."""
        traits = [kinds.NOT_A_FLOAT] if self._is_integer and not self._is_float else []
        return [kinds.get_leaf_kind(self.data_type), *traits]

    def observe_values(self, values: pa.Array) -> None:
        if self.is_final or values.null_count == len(values):
            return
        self._has_values = True
        if self._is_integer and _are_integers(values):
            self._is_float &= pc.max(pc.binary_length(values)).as_py() <= 15 or _match_all(values, _FLOAT)
        else:
            self._is_integer, self._is_float = False, self._is_float and _are_floats(values)

    def convert_values(self, values: pa.Array) -> pa.Array:
        return values.cast(self.data_type) if self._has_values else pa.nulls(len(values))


def _match_all(values: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(values, pattern)).as_py())


def _are_integers(values: pa.Array) -> bool:
    try:
        return bool(pc.all(pc.equal(values.cast(pa.int64()).cast(pa.string()), values)).as_py())
    except pa.ArrowInvalid:
        return False


def _are_floats(values: pa.Array) -> bool:
    if not _match_all(values, _FLOAT):
        return False
    formatted = values.cast(pa.float64()).cast(pa.string())
    differs = pc.not_equal(formatted, values)  # writers differ in notation, as in 1.0 and 1, or 1e-07 and 1e-7
    digits = (_get_significant_digits(array.filter(differs)) for array in (formatted, values))
    return bool(pc.all(pc.equal(*digits), min_count=0).as_py())


def _get_significant_digits(numbers: pa.Array) -> pa.Array:
    mantissas = pc.replace_substring_regex(numbers, "[eE].*", "")
    return pc.ascii_trim(pc.replace_substring(mantissas, ".", ""), "-0")
