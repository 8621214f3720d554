"""Parse and format numbers that have a unit: 64MB, 1.5GiB, 30m."""

import re
from collections.abc import Mapping

SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def read_quantity(value: float | str, units: Mapping[str, int]) -> float | None:
    """Return `value` multiplied by its unit, or None if it is malformed or its unit is not in `units`."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]*)", str(value).strip().lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
