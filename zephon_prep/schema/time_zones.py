"""Parse and compare the time zone names of Arrow's timestamp types."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo

_OFFSET = re.compile(r"([-+][01][0-9]|[-+]2[0-3]):?([0-5][0-9])?")
_COMPARED_DAYS = range(-70 * 365, 70 * 365)  # since 1970


def normalize_zone_name(name: str) -> str:
    """Return the spelling of `name` that Arrow can convert to a Python time zone."""
    if match := _OFFSET.fullmatch(name):
        return f"{match[1]}:{match[2] or '00'}"
    return "UTC" if name.upper() in ("Z", "UTC") else name


def load_zone(name: str) -> tzinfo | None:
    """Return None if `name` is neither an offset nor in the time zone database."""
    name = normalize_zone_name(name)
    if name == "UTC":
        return UTC
    if _OFFSET.fullmatch(name):
        return timezone(int(f"{name[0]}1") * timedelta(hours=int(name[1:3]), minutes=int(name[4:])))
    try:
        return ZoneInfo(name)
    except LookupError, ValueError, OSError:
        return None


@cache
def are_same_zone(first: str | None, second: str | None) -> bool:
    """Return whether two names give the same UTC offset on every day from 1900 to 2039."""
    if first == second or first is None or second is None:
        return first == second
    first_zone, second_zone = load_zone(first), load_zone(second)
    if first_zone is None or second_zone is None:
        return False
    instants = (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(day) for day in _COMPARED_DAYS)
    return all(
        instant.astimezone(first_zone).utcoffset() == instant.astimezone(second_zone).utcoffset()
        for instant in instants
    )
