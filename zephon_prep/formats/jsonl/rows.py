"""Parse JSON lines one at a time in Python, which is slow but exact, and gives the reason why a line is invalid."""

import json
import math
import re
from typing import Any

from zephon_prep.errors import RowLocation, quote_name
from zephon_prep.schema import kinds
from zephon_prep.schema.arrays import EXACT_IN_FLOAT, INT64_MAX
from zephon_prep.schema.casts import TEXT_TARGETS, BadValueError, FloatLiteral, Selection, cast_value, get_target_kind
from zephon_prep.schema.json_shapes import JSON_KIND, MAX_OBJECT_KEYS, UNTYPED, encode_key_set
from zephon_prep.schema.observations import (
    MAX_DEPTH,
    Observation,
    Path,
    Step,
    create_depth_error,
    format_cast_flag,
    format_path,
)
from zephon_prep.schema.source_fields import CAST_IN_JSON

_PLAIN_KINDS = {str: "string", float: "double", bool: "bool", type(None): kinds.NULL}
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


class BadSyntaxError(BadValueError):
    """A line that is not valid JSON, such as the last line of a truncated file."""


def _create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise BadValueError("an object has the same key twice, so one value would be lost")
    return members


def _parse_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise BadValueError("a number is too large for any float type")
    return number


def _parse_float_or_literal(text: str) -> float | FloatLiteral:
    return number if repr(number := float(text)) == text else FloatLiteral(text)


_decode = json.JSONDecoder(object_pairs_hook=_create_object, parse_float=_parse_float).decode
_decode_with_literals = json.JSONDecoder(object_pairs_hook=_create_object, parse_float=_parse_float_or_literal).decode


def parse_line(line: bytes, keep_literals: bool = False) -> dict[str, Any]:
    """Parse one JSON object. With `keep_literals`, floats may become FloatLiteral. Raises BadValueError."""
    try:
        text = line.decode("utf-8-sig")  # concatenated files can have a byte order mark on any line
        row = (_decode_with_literals if keep_literals else _decode)(text)
    except UnicodeDecodeError as error:
        raise BadSyntaxError(f"invalid UTF-8 at byte {error.start + 1}; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").lower()
        raise BadSyntaxError(f"not valid JSON: {reason} at column {error.colno}") from None
    except RecursionError:
        raise BadValueError(f"the row is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except BadValueError:
        raise
    except ValueError:
        raise BadValueError("an integer has too many digits for any integer type") from None
    if not isinstance(row, dict):
        actual = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}.get(type(row), "a number")
        raise BadValueError(f"the line holds {actual}, but each line must be a JSON object")
    return row


class RowObserver:
    """Applies the casts to one row, in place, and collects its observations.

    `shapes` has those that decide which fields are irregular. The values of `selection.json_fields` add none.
    """

    def __init__(self, row: dict[str, Any], line: bytes, selection: Selection, origin: RowLocation) -> None:
        self.observations: dict[Observation, None] = {}
        self._shape_traits: dict[Observation, None] = {}
        self._selection, self._origin = selection, origin
        self._get_target = selection.get_target if selection.casts else None
        self._may_have_surrogate = _SURROGATE_ESCAPE.search(line) is not None
        try:
            self._observe_members(row, ())
        except RecursionError:
            raise BadValueError("the row is nested too deeply to be parsed") from None

    @property
    def shapes(self) -> list[Observation]:
        observations = (*self._shape_traits, *self.observations)
        return [(path, kind) for path, kind in observations if kind not in (JSON_KIND, CAST_IN_JSON)]

    def _observe_members(self, members: dict[str, Any], path: Path) -> None:
        for key, value in members.items():
            if self._may_have_surrogate:
                _require_unicode(key, path)
            members[key] = self._observe_value(value, (*path, key))

    def _observe_value(self, value: Any, path: Path) -> Any:
        if target := self._get_target and self._find_cast(value, path):
            value = cast_value(value, target, path)
            kind = kinds.NULL if value is None else get_target_kind(target)
        elif value is not None and path in self._selection.json_fields:
            self.observations[path, JSON_KIND] = None
            return self._convert_json(value, path)
        elif type(value) is FloatLiteral:
            value, kind = _parse_float(value.text), "double"
        else:
            kind = _PLAIN_KINDS.get(type(value)) or self._observe_compound(value, path)
        self.observations[path, kind] = None
        if type(value) is int:
            self._observe_integer(value, path)
        elif self._may_have_surrogate and type(value) is str:
            _require_unicode(value, path)
        return value

    def _find_cast(self, value: Any, path: Path) -> str | None:
        """Return the type that `value` itself is cast to. A numeric cast of a list applies to its items."""
        target = self._get_target(path) if self._get_target else None
        return target if target != "struct" and (target in TEXT_TARGETS or type(value) is not list) else None

    def _convert_json(self, value: Any, path: Path) -> Any:
        """Apply the casts within a value of the JSON type, and validate its text."""
        if not (self._get_target or self._may_have_surrogate):
            return value
        if self._get_target and format_path(path) in self._selection.casts:
            self.observations[path, CAST_IN_JSON] = None
        if target := self._find_cast(value, path):
            value = cast_value(value, target, path)
        if type(value) is dict:
            _require_unicode("".join(value), path)
            return {key: self._convert_json(member, (*path, key)) for key, member in value.items()}
        if type(value) is list:
            return [self._convert_json(item, (*path, Step.ITEM)) for item in value]
        if type(value) is str:
            _require_unicode(value, path)
        return _parse_float(value.text) if type(value) is FloatLiteral else value

    def _observe_compound(self, value: Any, path: Path) -> str:
        if type(value) is int:
            return "int64"
        if self._selection.exact_values:
            has_key_set = type(value) is dict and not self._selection.is_padded(path)
            if len(path) >= MAX_DEPTH or (has_key_set and len(value) > MAX_OBJECT_KEYS):
                self._shape_traits[path, UNTYPED] = None
                self._convert_json(value, path)
                return kinds.STRUCT if type(value) is dict else kinds.LIST
            if has_key_set:
                self._shape_traits[path, encode_key_set(tuple(value))] = None
        if len(path) > MAX_DEPTH:
            raise create_depth_error(path, self._origin)
        kind = kinds.STRUCT if type(value) is dict else kinds.LIST
        self.observations[path, kind] = None
        if kind == kinds.STRUCT:
            self._observe_members(value, path)
        else:
            item_path = (*path, Step.ITEM)
            value[:] = [self._observe_value(item, item_path) for item in value]
        return kind

    def _observe_integer(self, value: int, path: Path) -> None:
        if value < 0:
            self.observations[path, kinds.NEGATIVE] = None
        if abs(value) <= EXACT_IN_FLOAT:
            return
        if not -INT64_MAX - 1 <= value < 2**64:
            if self._selection.exact_values:
                self._shape_traits[path, UNTYPED] = None
                return
            raise BadValueError(
                f"field {quote_name(format_path(path))} holds an integer that no 64-bit type holds; "
                f"keep it as text with {format_cast_flag(path, 'string')}"
            )
        if value > INT64_MAX:
            self.observations[path, kinds.ABOVE_INT64] = None
        if float(value) != value:
            self.observations[path, kinds.NOT_A_FLOAT] = None


def _require_unicode(text: str, path: Path) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        subject = f"field {quote_name(format_path(path))}" if path else "a key"
        raise BadValueError(f"{subject} holds a lone surrogate, half of a character that UTF-8 cannot store") from None
