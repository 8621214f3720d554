"""Parse option values: sizes, durations, sources and storage options."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from zephon_prep.errors import UsageError, quote_name
from zephon_prep.quantities import read_quantity
from zephon_prep.storage import urls

_TIME_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def list_values(option: Any) -> list[str]:
    """Return a stored option as the value of each of its flags. That of a switch is empty."""
    if isinstance(option, dict):
        return [f"{name}={value}" for name, value in option.items()]
    if isinstance(option, list):
        return list(map(str, option))
    return [] if option is None else ["" if option is True else str(option)]


def parse_seconds(value: float | str, name: str) -> float:
    return parse_quantity(value, _TIME_UNITS, name, "90s, 30m or 1h")


def parse_quantity(value: float | str, units: Mapping[str, int], name: str, example: str) -> float:
    if (number := read_quantity(value, units)) is None:
        raise ValueError(f"--{name.replace('_', '-')} takes a value such as {example}, not {quote_name(str(value))}")
    return number


def map_location(source: str, convert: Callable[[str], str]) -> str:
    return "@" * source.startswith("@") + convert(source.removeprefix("@"))


def nest_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Nest dotted names such as `client_kwargs.region_name`, and parse JSON literals. Secrets remain strings."""
    nested: dict[str, Any] = {}
    for dotted_name, value in options.items():
        *parents, name = dotted_name.split(".")
        if isinstance(value, str) and re.fullmatch(r"true|false|null|\d{1,9}|\{.*\}", value, re.I | re.S):
            literal = value if value.startswith("{") else value.lower()
            if not (value.isdecimal() and (urls.is_secret_name(name) or value.startswith("0"))):
                try:
                    value = json.loads(literal)
                except ValueError:
                    raise UsageError(f"storage option {quote_name(dotted_name)} is not valid JSON.") from None
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = value
    return nested
