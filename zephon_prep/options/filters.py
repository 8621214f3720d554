"""The options of `build` that filter rows and compute fields."""

import csv
import re
from typing import Annotated, Any

from zephon_prep.errors import UsageError, quote_name
from zephon_prep.options.models import NonEmptyStr, Stored, Topic
from zephon_prep.options.tokens import TokenOptions
from zephon_prep.options.values import map_location
from zephon_prep.storage import urls

# No SQL expression starts with a word and a single colon.
_NAMED_CONDITION = re.compile(r"\s*(\w[\w.-]*)\s*:(?!:)(.*)", re.S)
_SURROGATE = re.compile("[\ud800-\udfff]")  # how Python decodes invalid bytes in an argument


class FilterOptions(TokenOptions, kw_only=True):
    where: Annotated[
        list[NonEmptyStr], Stored("keep the rows for which this is true", "[NAME:]SQL", Topic.CURATION)
    ] = []
    set: Annotated[dict[str, str], Stored("compute a field", "FIELD=SQL", Topic.CURATION)] = {}
    drop: Annotated[
        dict[str, str], Stored("remove the rows whose field is in a list", "FIELD=@LIST", Topic.CURATION)
    ] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(_SURROGATE.search(text) for text in [*self.where, *self.set, *self.set.values()]):
            raise ValueError("--where and --set take UTF-8 text, but one has other bytes")
        names = [parse_condition(text)[0] for text in self.where]
        for name in (name for name in names if names.count(name) > 1):
            raise ValueError(f"--where {quote_name(name)} is given twice. Give each condition its own name")
        self.set = {name.strip(): sql for name, sql in self.set.items()}
        if "" in self.set:
            raise ValueError("--set takes FIELD=SQL, but a field name is empty")
        for field, location in self.drop.items():
            if not (field and location.startswith("@") and location[1:]):
                raise ValueError("--drop takes FIELD=@LIST, where LIST is a file with one value a line")
        self.drop = {field: map_location(location, urls.make_absolute) for field, location in self.drop.items()}


def parse_condition(text: str) -> tuple[str, str]:
    """Return the name and the SQL of a --where. Without a name, its SQL is also its name."""
    named = _NAMED_CONDITION.fullmatch(text)
    return (named[1], named[2].strip()) if named else (text.strip(), text.strip())


def parse_field_path(field: str) -> tuple[str, ...]:
    """Split the field of a --drop at its dots. As in SQL, a name with a dot is in double quotes."""
    return tuple(next(csv.reader([field], delimiter=".")))


def merge_conditions(*sources: Any) -> list[Any]:
    """Return the conditions of all `sources` in order. One with the name of an earlier source's takes its position.

    A source is a condition, a mapping from names to SQL, or a list of these, which is how YAML reads `- NAME: SQL`.
    """
    merged: list[Any] = []
    for source in sources:
        indices = {parse_condition(str(text))[0]: index for index, text in enumerate(merged)}
        for item in source if isinstance(source, list) else [source]:
            if isinstance(item, dict) and (names := [name for name, sql in item.items() if sql is None]):
                raise UsageError(f"--where {quote_name(str(names[0]))} has no SQL. Give it a condition, or remove it.")
            for text in [f"{name}: {sql}" for name, sql in item.items()] if isinstance(item, dict) else [item]:
                index = indices.pop(parse_condition(str(text))[0], len(merged))
                merged[index : index + 1] = [text]
    return merged
