"""Turn rows into cells of bounded size: text, images, and the differences between two texts."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from zephon_prep.catalog.samples import MAX_ITEM_COUNT, shorten_value

MAX_CELLS = 16
MAX_TEXT_LENGTH = 700
MAX_IMAGE_BYTES = 3 << 20
MAX_TOTAL_IMAGE_BYTES = 9 << 20
# Raster types only: SVG can hold scripts and links.
_IMAGE_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "image/avif": re.compile(rb"....ftypavif", re.DOTALL),
}


class TextRun(NamedTuple):
    text: str
    is_marked: bool = False


class RowCell(NamedTuple):
    name: str
    runs: list[TextRun]
    image_uri: str | None = None


class CellFormatter:
    """Embeds images until they total MAX_TOTAL_IMAGE_BYTES."""

    def __init__(self) -> None:
        self._image_bytes = 0

    def format_row(self, row: Mapping[str, Any]) -> list[RowCell]:
        leaves = list(islice(_iter_leaves(row), MAX_CELLS + 1))
        cells = [self._format_cell(name, value) for name, value in leaves[:MAX_CELLS]]
        return cells + [RowCell("…", [TextRun("further fields are omitted")])] * (len(leaves) > MAX_CELLS)

    def _format_cell(self, name: str, value: Any) -> RowCell:
        if not (media_type := _detect_image_type(value)):
            return RowCell(name, [TextRun(_format_value(value))])
        if len(value) > min(MAX_IMAGE_BYTES, MAX_TOTAL_IMAGE_BYTES - self._image_bytes):
            return RowCell(name, [TextRun(f"({media_type} of {len(value):,} bytes, too large to embed)")])
        self._image_bytes += len(value)
        return RowCell(name, [], f"data:{media_type};base64,{base64.b64encode(value).decode()}")


def mark_differences(first: list[RowCell], second: list[RowCell]) -> None:
    """Mark the words that differ in the longest text that both rows have, unless most do."""
    counterparts = {cell.name: cell for cell in second if cell.runs}
    pairs = [(cell, counterparts[cell.name]) for cell in first if cell.runs and cell.name in counterparts]
    if not pairs:
        return
    cell, other = max(pairs, key=lambda pair: len(pair[0].runs[0].text))
    words, other_words = (re.findall(r"\s*\S+|\s+", side.runs[0].text) for side in (cell, other))
    matcher = SequenceMatcher(None, words, other_words, autojunk=False)
    if matcher.ratio() < 0.5:
        return
    is_shortened = len(cell.runs[0].text) > MAX_TEXT_LENGTH  # the texts then end at different words
    cell.runs.clear()
    other.runs.clear()
    for tag, start, stop, other_start, other_stop in matcher.get_opcodes():
        is_marked = tag != "equal" and not (is_shortened and stop == len(words))
        cell.runs.append(TextRun("".join(words[start:stop]), is_marked))
        other.runs.append(TextRun("".join(other_words[other_start:other_stop]), is_marked))


def shorten_text(text: str, max_length: int = MAX_TEXT_LENGTH) -> str:
    return text if len(text) <= max_length else text[:max_length] + "…"


def _iter_leaves(members: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in members.items():
        if isinstance(value, dict) and value:
            yield from _iter_leaves(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict | bytes):  # messages, or images
            yield from _iter_leaves({f"[{i}]": item for i, item in enumerate(value[: MAX_CELLS + 1])}, prefix + name)
        else:
            yield f"{prefix}{name}", value


def _detect_image_type(value: Any) -> str | None:
    matches = (name for name, signature in _IMAGE_SIGNATURES.items() if signature.match(value))
    return next(matches, None) if isinstance(value, bytes) else None


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value[(slice(MAX_ITEM_COUNT + 1),) * value.ndim].tolist()
    shortened = shorten_value(value)
    return shorten_text(shortened if isinstance(shortened, str) else json.dumps(shortened, ensure_ascii=False))
