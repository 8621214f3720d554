"""Exception classes, by the reaction that they need, and helpers that format their messages."""

import difflib
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class PrepError(Exception):
    """The operation cannot continue. The message gives the cause and the remedy."""


class UsageError(PrepError):
    """The options are invalid."""


class StalePlanError(PrepError):
    """Files changed or disappeared after they were listed, so the operation must be planned again."""


class ShardError(PrepError):
    """One shard cannot be used; work on the others continues."""


class NotFoundError(ShardError):
    """Nothing is stored at a URL."""


class SourceChangedError(ShardError, StalePlanError):
    """A shard is no longer the one that was listed."""


class RetryableError(ShardError):
    """The same request may succeed later."""

    def __init__(self, message: str, retry_after: float = 0.0, progressed: bool = False) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.progressed = progressed


class RetriesExhaustedError(ShardError):
    """A request failed on every attempt."""


class ShardErrorGroup(ShardError):
    """The errors of several shards in one unit, given as the arguments."""


class RowLocation(NamedTuple):
    """Where a value was read. A task that starts in mid-file counts its lines from byte `after_byte`."""

    shard: str
    number: int
    counted_in: str = "line"
    after_byte: int = 0

    def __str__(self) -> str:
        after = f" after byte {self.after_byte}" if self.after_byte else ""
        return f"{self.shard} ({self.counted_in} {self.number}{after})"


type RejectRow = Callable[[RowLocation, str], None]  # takes a bad row's location and the reason


class DataError(ShardError):
    """Invalid data. Row locations are kept apart from the text, so that the driver can make line numbers absolute."""

    def __init__(self, *parts: str | RowLocation) -> None:
        super().__init__(*parts)

    def __str__(self) -> str:
        return "".join(map(str, self.args))


def create_corruption_error(location: str, symptom: str, remedy: str = "Fetch or write it again.") -> DataError:
    return DataError(f"{location} is truncated or corrupt: {symptom.strip().rstrip('.')}. {remedy}")


def raise_failures(failures: Sequence[object]) -> None:
    """Raise one PrepError that lists all `failures`, if there are any."""
    if messages := list(dict.fromkeys(map(str, failures))):
        error_type = StalePlanError if any(isinstance(failure, StalePlanError) for failure in failures) else PrepError
        summary = f"{len(messages):,} shards failed:{format_list(messages, max_items=2000)}"
        raise error_type(summary if len(messages) > 1 else messages[0])


def quote_name(name: str) -> str:
    return json.dumps(name if len(name) <= 120 else name[:120] + "...", ensure_ascii=False)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a terminal does not interpret users' text."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name, list(known_names), n=1)
    return f" Did you mean {quote_name(matches[0])}?" if matches else ""


def format_list(items: Sequence[object], max_items: int = 50) -> str:
    lines = [f"\n  {item}" for item in items[:max_items]]
    if len(items) > max_items:
        lines.append(f"\n  ... and {len(items) - max_items:,} more")
    return "".join(lines)


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        remedy = f'pip install "zephon-prep[{extra}]"'
        if extra == "ray" and sys.version_info >= (3, 15):
            remedy = f"Ray has no build for this Python version, so use Python 3.14 and {remedy}"
        raise PrepError(f'this needs the "{extra}" extra ({error}): {remedy}') from None
