"""Find the irregular fields of JSON rows, which are stored as Arrow's JSON type.

Whether a field is irregular depends only on the set of its own values. So the outermost irregular fields are the same
however the rows are ordered or divided among tasks.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

import pyarrow as pa

from zephon_prep.errors import RowLocation
from zephon_prep.schema import kinds

JSON_KIND = kinds.get_leaf_kind(pa.json_())
KEY_SET = "!keys:"  # followed by a digest of an object's keys
UNTYPED = "!untyped"  # a value that no other Arrow type holds, whatever the other rows have
MAX_OBJECT_KEYS = 1000

type _Path = tuple[str | int, ...]


@lru_cache(4096)
def encode_key_set(keys: tuple[str, ...]) -> str:
    return KEY_SET + hashlib.sha256(ascii(sorted(keys)).encode()).hexdigest()[:16]


def is_within(path: _Path, fields: Collection[_Path]) -> bool:
    """Return whether `path` is one of `fields`, or below one."""
    return bool(fields) and any(path[:length] in fields for length in range(1, len(path) + 1))


def select_outermost(fields: Collection[_Path]) -> tuple[_Path, ...]:
    """Return the `fields` that are not below another, in a canonical order."""
    plain = {tuple(step if isinstance(step, str) else int(step) for step in path) for path in fields}
    return tuple(sorted((path for path in plain if not is_within(path[:-1], plain)), key=ascii))


class JsonShapes:
    """The kinds, traits and key sets in each field of JSON rows. Unlike a `Schema`, it accepts conflicts."""

    def __init__(self) -> None:
        self.irregular: dict[_Path, RowLocation] = {}  # with the row that made each so
        self._fields: dict[_Path, dict[str, RowLocation]] = {}

    def add(self, path: _Path, kind: str, origin: RowLocation) -> None:
        if kind in self._fields.get(path, ()) or kind == kinds.NULL or is_within(path, self.irregular):
            return
        observed = self._fields.setdefault(path, {})
        observed[kind] = origin
        if _is_irregular(observed):
            self.irregular[path] = origin

    def add_all(self, observations: Iterable[tuple[_Path, str, RowLocation]]) -> None:
        for observation in observations:
            self.add(*observation)

    def has_values(self, path: _Path) -> bool:
        return path in self._fields

    def iter_observations(self) -> Iterator[tuple[_Path, str, RowLocation]]:
        return ((path, kind, origin) for path, observed in self._fields.items() for kind, origin in observed.items())


def _is_irregular(observed: Collection[str]) -> bool:
    other_kinds = [kind for kind in observed if not kind.startswith(KEY_SET)]
    try:
        joined = kinds.join_kinds(other_kinds)
    except kinds.TypeConflictError:
        return True
    # Such an integer is irregular beside a negative one, so a later float must not make the field regular again.
    if joined == "double" and kinds.ABOVE_INT64 in observed:
        return True
    return UNTYPED in observed or len(observed) - len(other_kinds) > 1
