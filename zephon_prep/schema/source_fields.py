"""Observations about a unit's source rows that are no part of any Arrow type.

A receipt stores them among its type observations, marked by their prefixes, also if a transform replaced those rows.
"""

from collections.abc import Iterator
from itertools import combinations

from zephon_prep.errors import PrepError, RowLocation, quote_name
from zephon_prep.schema.json_shapes import KEY_SET, JsonShapes

PREFIX = "!source:"
UNSELECTED = f"{PREFIX}unselected"  # another spelling of a name in --columns
SOURCE_NAME = f"{PREFIX}name"  # a top-level field of the rows from which operators made the stored ones
CAST_IN_JSON = f"{PREFIX}cast"  # a field below a JSON field, which a cast has changed
STRUCT_KEYS = f"{PREFIX}struct:"  # followed by the key set of a declared struct that has values
_SHAPE, _BESIDE = f"{PREFIX}json:", f"{PREFIX}beside:"


class SourceFields:
    def __init__(self) -> None:
        self.shapes = JsonShapes()
        self.ambiguous_names: set[str] = set()  # those that differ from another only in letter case
        self._observations: dict[tuple[tuple[str | int, ...], str], RowLocation] = {}
        self._spellings: dict[str, dict[str, dict[str, None]]] = {}  # the shards of each, by the case-folded name

    def add(self, path: tuple[str | int, ...], kind: str, origin: RowLocation) -> None:
        """Record an observation whose `kind` starts with PREFIX."""
        if kind.startswith(_SHAPE):
            self.shapes.add(path, kind.removeprefix(_SHAPE), origin)
            return
        self._observations.setdefault((path, kind), origin)
        if kind in (UNSELECTED, SOURCE_NAME):
            self.add_name(str(path[0]), origin)

    def add_name(self, name: str, origin: RowLocation) -> None:
        """Record that the shard of `origin` has the top-level field `name`."""
        spellings = self._spellings.setdefault(name.casefold(), {})
        if origin.shard not in (shards := spellings.setdefault(name, {})):
            for other in (other for other, other_shards in spellings.items() if origin.shard in other_shards):
                self._observations.setdefault(((min(name, other),), _BESIDE + max(name, other)), origin)
            shards[origin.shard] = None
            self.ambiguous_names.update(spellings if len(spellings) > 1 else ())

    def list_cast_paths(self) -> list[tuple[str | int, ...]]:
        return [path for path, kind in self._observations if kind == CAST_IN_JSON]

    def iter_observations(self) -> Iterator[tuple[tuple[str | int, ...], str, RowLocation]]:
        yield from ((path, _SHAPE + kind, origin) for path, kind, origin in self.shapes.iter_observations())
        yield from ((path, kind, origin) for (path, kind), origin in self._observations.items())

    def find_differing_structs(self) -> Iterator[tuple[tuple[str | int, ...], RowLocation, RowLocation]]:
        """Yield each declared struct whose keys differ from those of another struct or JSON object at its path."""
        key_sets: dict[tuple[str | int, ...], dict[str, RowLocation]] = {}
        for (path, kind), origin in self._observations.items():
            if kind.startswith(STRUCT_KEYS):
                key_sets.setdefault(path, {})[kind.removeprefix(STRUCT_KEYS)] = origin
        for path, kind, origin in self.shapes.iter_observations():
            if path in key_sets and kind.startswith(KEY_SET):
                key_sets[path].setdefault(kind, origin)
        for path, origins in key_sets.items():
            if len(origins) > 1:
                first, second, *_ = origins.values()
                yield path, first, second

    def check_letter_case(self) -> None:
        """Raise PrepError for two top-level names that differ only in letter case, unless a shard has both."""
        for spellings in self._spellings.values():
            for first, second in combinations(sorted(spellings), 2):
                if ((first,), _BESIDE + second) not in self._observations:
                    raise PrepError(
                        f"field {quote_name(first)} in {next(iter(spellings[first]))} and field {quote_name(second)} "
                        f"in {next(iter(spellings[second]))} differ only in letter case, so each would be null in the "
                        "other's rows. Give them one spelling, or exclude both with --columns."
                    )
