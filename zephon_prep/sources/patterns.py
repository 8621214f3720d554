"""Brace ranges, globs and name templates."""

import math
import os
import re
from collections.abc import Callable
from string import Formatter

from braceexpand import braceexpand

from zephon_prep.errors import UsageError
from zephon_prep.storage import urls

MAX_EXPANDED_NAMES = 2_000_000
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?\d+)?\}")
_CHOICE = re.compile(r"\{[^{}]*,[^{}]*\}")
_FIELD = re.compile(r"\{[A-Za-z_]\w*(:[^{},]*)?\}")
_GLOB = re.compile(r"[*?\[]")
_PATTERN_CHARACTER = re.compile(r"[*?\[{]")

Fields = dict[str, str | int]
Matcher = Callable[[str], Fields | None]


def split_base(source: str) -> tuple[str, str]:
    """Split `source` before its first pattern. An existing directory is never treated as a pattern."""
    if urls.is_http(source):
        slash_index = source.rfind("/", 0, len(re.split(r"[{?]", source, maxsplit=1)[0]))
        return source[:slash_index], source[slash_index + 1 :]
    components = source.split("/")
    for index, name in enumerate(components):
        if _PATTERN_CHARACTER.search(name) and not os.path.isdir("/".join(components[: index + 1])):
            break
    return "/".join(components[:index]), "/".join(components[index:])


def expand_braces(pattern: str) -> list[str]:
    count = math.prod(abs(int(last[:30]) - int(first[:30])) + 1 for first, last in _RANGE.findall(pattern))
    count *= math.prod(choice.count(",") + 1 for choice in _CHOICE.findall(pattern))
    if count > MAX_EXPANDED_NAMES:
        raise UsageError(
            f"{urls.redact_text(pattern)} expands to {count:,} names; the limit is {MAX_EXPANDED_NAMES:,}."
        )
    try:
        return list(braceexpand(pattern, escape=False)) if count > 1 or _RANGE.search(pattern) else [pattern]
    except ValueError:
        raise UsageError(f"{urls.redact_text(pattern)} has unbalanced braces.") from None


def is_template(pattern: str) -> bool:
    return _FIELD.search(pattern) is not None


def is_glob(pattern: str) -> bool:
    return _GLOB.search(pattern) is not None


def compile_glob(pattern: str) -> Matcher:
    """Compile `pattern`. If a directory matches, so do all the files below it."""
    from fsspec.utils import glob_translate

    try:
        regex = re.compile(glob_translate(pattern))
    except ValueError as error:
        raise UsageError(f"{pattern}: {error}.") from None

    def match(name: str) -> Fields | None:
        components = name.split("/")
        return {} if any(regex.match("/".join(components[:depth])) for depth in range(len(components), 0, -1)) else None

    return match


def compile_template(template: str) -> Matcher:
    """Compile `template` to match only names that it renders: `{idx:05d}` matches 00007, but not 7 or 000007."""
    pieces, is_numeric = [], {}
    try:
        for literal, field, spec, _ in Formatter().parse(template):
            pieces.append(re.escape(literal))
            if field in is_numeric:
                pieces.append("[^/]+?")
            elif field is not None:
                is_numeric[field] = (spec or "").endswith("d") or (not spec and field in ("idx", "total"))
                if re.search(r"[0-9]{4}", spec or "") or (field in ("idx", "total") and not is_numeric[field]):
                    raise ValueError(f"{{{field}:{spec}}} has an invalid format specifier")
                format(0 if is_numeric[field] else "", spec or "")
                pieces.append(f"(?P<{field}>{'[0-9]{1,18}' if is_numeric[field] else '[^/]+?'})")
        regex = re.compile("".join(pieces))
    except (ValueError, re.error) as error:
        raise UsageError(f"{template} is not a name template such as shard-{{idx:05d}}.parquet: {error}.") from None

    def match(name: str) -> Fields | None:
        if (result := regex.fullmatch(name)) is None:
            return None
        fields: Fields = {field: int(text) if is_numeric[field] else text for field, text in result.groupdict().items()}
        return fields if template.format(**fields) == name else None

    return match


def get_natural_sort_key(name: str) -> list[tuple[list[str | int], str]]:
    """Return a key that orders 2 before 10, component by component."""
    return [
        (
            [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", component))],
            component,
        )
        for component in name.split("/")
    ]
