"""A schema as a set of observations: the kinds of value in each field, and the first row that had each.

Their union does not depend on how rows were divided among tasks, and a conflict can name both of its rows.
"""

import shlex
from collections.abc import Iterable, Iterator
from enum import IntEnum

import pyarrow as pa

from zephon_prep.errors import DataError, PrepError, RowLocation, quote_name
from zephon_prep.schema import kinds, source_fields
from zephon_prep.schema.json_shapes import JSON_KIND

MAX_FIELDS = 10_000
MAX_DEPTH = 60  # Arrow's IPC format stops at 64


class Step(IntEnum):
    """A step in a path that is not an object's key."""

    ITEM = 0
    MAP_KEY = 1
    MAP_VALUE = 2


Path = tuple[str | int, ...]
Observation = tuple[Path, str]


class SchemaError(DataError):
    """Rows that cannot share a schema. No single one of them is at fault, so skipping bad rows does not apply."""

    def without_remedy(self) -> SchemaError:
        """Return this error without its advice to use --cast or --columns."""
        return SchemaError(*(part for part in self.args if not isinstance(part, _Remedy)))


class IrregularFieldError(SchemaError):
    """JSON rows have an irregular field that `Selection.json_fields` lacks."""


class _Remedy(str):
    pass


def format_path(path: Path) -> str:
    """Format as `meta.year`; `authors.name` for a key of the objects in a list; `tags[]` for a list's own items."""
    steps = [f".{step}" if isinstance(step, str) else ("[]", ".key", ".value")[step] for step in path]
    key_indices = [index for index, step in enumerate(path) if step != Step.ITEM]
    return "".join(text for index, text in enumerate(steps) if text != "[]" or index > key_indices[-1])[1:]


def format_cast_flag(path: Path, target: str) -> str:
    return "--cast " + shlex.quote(f"{format_path(path)}={target}")


class Schema:
    def __init__(self) -> None:
        self._fields: dict[Path, dict[str, RowLocation]] = {}
        self._joined: dict[Path, str] = {}
        self._children: dict[Path, list[Path]] = {}
        self._arrow: pa.Schema | None = None
        self.source = source_fields.SourceFields()
        self.upstream: Schema | None = None  # of the source rows, if operators made these rows from them

    def __len__(self) -> int:
        return len(self._fields)

    def has_kind(self, path: Path, kind: str) -> bool:
        return kind in self._fields.get(path, ())

    def get_kind(self, path: Path) -> str | None:
        return self._joined.get(path)

    def get_names(self) -> set[str]:
        return {format_path(path) for path in (*self._fields, *self.source.list_cast_paths())}

    def iter_observations(self) -> Iterator[tuple[Path, str, RowLocation]]:
        upstream = self if self.upstream is None else self.upstream
        yield from upstream.source.iter_observations()
        for path in upstream._children.get((), ()) if upstream is not self else ():
            yield path, source_fields.SOURCE_NAME, next(iter(upstream._fields[path].values()))
        for path, origins in self._fields.items():
            for kind, origin in origins.items():
                yield path, kind, origin

    def add(self, path: Path, kind: str, origin: RowLocation) -> None:
        """Record one observation. A parent must be added before its children. Raises SchemaError."""
        if kind.startswith(source_fields.PREFIX):
            self.source.add(path, kind, origin)
            return
        if len(path) == 1:
            self.source.add_name(str(path[0]), origin)
        origins = self._fields.get(path)
        if origins is None:
            if len(path) > MAX_DEPTH:
                raise create_depth_error(path, origin)
            if len(self._fields) >= MAX_FIELDS:
                raise self.create_width_error(origin, f": the limit is {MAX_FIELDS:,}.")
            origins = self._fields[path] = {}
            self._children.setdefault(path[:-1], []).append(path)
        if kind in origins:
            return
        try:
            joined = kinds.join_kinds([*origins, kind])
        except kinds.TypeConflictError as conflict:
            raise _create_conflict_error(path, {**origins, kind: origin}, *conflict.args) from None
        origins[kind] = origin
        if self._joined.get(path) != joined:
            self._joined[path], self._arrow = joined, None

    def add_all(self, observations: Iterable[Observation], origin: RowLocation) -> None:
        for path, kind in observations:
            self.add(path, kind, origin)

    def to_arrow(self) -> pa.Schema:
        if self._arrow is None:
            self._arrow = pa.schema(self._get_fields(()))
        return self._arrow

    def _get_fields(self, path: Path) -> list[pa.Field]:
        return [pa.field(child[-1], self._get_type(child)) for child in self._children.get(path, ())]

    def _get_type(self, path: Path) -> pa.DataType:
        kind = self._joined.get(path, kinds.NULL)
        if kind == kinds.STRUCT:
            return pa.struct(self._get_fields(path))
        if kind == kinds.MAP:
            return pa.map_(self._get_type((*path, Step.MAP_KEY)), self._get_type((*path, Step.MAP_VALUE)))
        if kinds.is_list_kind(kind):
            return pa.list_(self._get_type((*path, Step.ITEM)), int(kind.partition(":")[2] or -1))
        return kinds.get_leaf_type(kind)

    def create_width_error(self, origin: RowLocation, detail: str) -> SchemaError:
        widest = max(self._children, key=lambda parent: len(self._children[parent]))
        remedy = "Choose the ones you need with --columns."
        if widest:
            name, flag = quote_name(format_path(widest)), format_cast_flag(widest, "json")
            remedy = f"If the keys of {name} are data, keep it with {flag}."
        return SchemaError("the rows have too many distinct keys by ", origin, detail, _Remedy(f" {remedy}"))


def check_source_fields(fields: source_fields.SourceFields) -> None:
    """Raise PrepError if joining the shards that `fields` describe would add nulls that their rows do not have."""
    fields.check_letter_case()
    for path, first, second in fields.find_differing_structs():
        key_path = path[: max(index for index, step in enumerate(path) if step != Step.ITEM) + 1]
        raise PrepError(
            f"field {quote_name(format_path(key_path))} has other keys in {first.shard} than in {second.shard}. Give "
            f"every object all keys, with nulls, with {format_cast_flag(key_path, 'struct')}, keep each as text with "
            f"{format_cast_flag(key_path, 'json')}, or exclude it with --columns."
        )


def create_depth_error(path: Path, origin: RowLocation) -> SchemaError:
    return SchemaError(
        f"field {quote_name(format_path(path[:1]))} in ",
        origin,
        f" is nested deeper than the limit of {MAX_DEPTH} levels.",
        _Remedy(f" Keep it as text with {format_cast_flag(path[:1], 'json')}."),
    )


def _create_conflict_error(path: Path, origins: dict[str, RowLocation], first: str, second: str) -> SchemaError:
    target = "json" if kinds.is_container(first) or kinds.is_container(second) else "string"
    rounding_hint = f", round with {format_cast_flag(path, 'float64')}" if kinds.NOT_A_FLOAT in (first, second) else ""
    keep_both = f"Keep both with {format_cast_flag(path, target)}{rounding_hint}"
    if {first, second} == {JSON_KIND, kinds.STRUCT}:
        keep_both += f", give the objects of JSON shards all keys with {format_cast_flag(path, 'struct')}"
    remedy = "Write both with the same type" if first.startswith(kinds.LABEL) else keep_both
    return SchemaError(
        f"field {quote_name(format_path(path))} is {kinds.describe_kind(first)} in ",
        origins[first],
        f" but {kinds.describe_kind(second)} in ",
        origins[second],
        ".",
        _Remedy(f" {remedy}, or exclude it with --columns."),
    )
