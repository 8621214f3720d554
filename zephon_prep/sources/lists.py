"""@list.txt: one URL or relative path a line, with an optional sha256 before it, as sha256sum writes, or after it."""

import json
import re
from typing import NamedTuple

from zephon_prep.errors import PrepError
from zephon_prep.storage import urls

_CHECKSUM = r"(?:sha256[:=])?(?P<sha256>[0-9a-fA-F]{64})"
_FORMS = [
    re.compile(rf"(?P<escaped>\\?){_CHECKSUM}[ \t][ \t]*\*?(?P<name>.+)"),
    re.compile(rf"(?P<escaped>\\?)SHA256 \((?P<name>.+)\) = {_CHECKSUM}"),
    re.compile(rf"(?P<escaped>)(?P<name>.*[^\s,])[ \t,]+{_CHECKSUM}"),
]


class ListEntry(NamedTuple):
    reference: str
    sha256: str | None


def parse_list(data: bytes, url: str) -> list[ListEntry]:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise PrepError(f"{urls.redact_url(url)} is not UTF-8 text, so it is not a list of shards.") from None
    if text.lstrip().startswith("<") or "\0" in text:
        raise PrepError(f"{urls.redact_url(url)} is an HTML page or a binary file, not a list of shards.")
    lines = (re.split(r"\s#(?:\s|$)", line, maxsplit=1)[0].strip() for line in re.split(r"[\r\n]", text))
    return [_parse_line(line) for line in lines if line and not line.startswith("#")]


def _parse_line(line: str) -> ListEntry:
    for form in _FORMS:
        if len(line) < 1 << 16 and (match := form.fullmatch(line)):
            name = match["name"]
            if match["escaped"]:
                name = re.sub(r"\\(.)", lambda escape: {"n": "\n", "r": "\r"}.get(escape[1], escape[1]), name)
            return ListEntry(name, match["sha256"].lower())
    return ListEntry(line[1:-1] if len(line) > 2 and line[0] == line[-1] == '"' else line, None)
