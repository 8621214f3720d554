"""Recognize files by their first bytes, where their names do not tell whether they are shards."""

import io
import json
import re
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

from zephon_prep.formats.compression import DECOMPRESSION_ERRORS, detect_codec, open_decompressed
from zephon_prep.formats.registry import SOURCE_FORMATS
from zephon_prep.sources.duplicates import strip_codec_suffix
from zephon_prep.sources.shards import sample_evenly
from zephon_prep.storage import Entry, Storage, urls

SINGLE_OBJECT = "object"  # JSON that shows no second row
MAX_SAMPLED_FILES = 32
SAMPLE_BYTES = 16 << 10
_SUFFIX = re.compile(r"\.(?!c[0-9]{3}$)[a-z][a-z0-9]{0,9}$", re.I)  # Spark ends some names in .c000
_ARRAY = re.compile(r"\[\s*\{")
_OBJECT = re.compile(r'\{\s*["}]')
_SECOND_ROW = re.compile(r"\}\s*[\r\n]\{")


def needs_content(name: str) -> bool:
    """Return whether a file of no known format may still be a shard: it has no suffix, or ends in a codec's."""
    return strip_codec_suffix(name) != name or not _SUFFIX.search(name)


def detect_formats(entries: Sequence[Entry], storage: Storage) -> list[str | None]:
    """Return a format's name, SINGLE_OBJECT or None for each entry.

    If an even sample has one format, the rest is not read. A file of another kind then fails in its conversion.
    """
    if not entries:
        return []
    with ThreadPoolExecutor(storage.connections) as pool:

        def detect_all(batch: list[Entry]) -> dict[Entry, str | None]:
            is_remote = bool(urls.get_scheme(entries[0].url))
            results = storage.map(lambda entry: _detect_format(entry, storage, pool), batch, is_remote)
            return dict(zip(batch, results, strict=True))

        # The smallest files are the most likely to be markers or notes.
        smallest = sorted(entries, key=lambda entry: entry.size or 0)[: MAX_SAMPLED_FILES // 2]
        formats = detect_all(list(dict.fromkeys(smallest + sample_evenly(list(entries), MAX_SAMPLED_FILES // 2))))
        common, *others = set(formats.values())
        if others or common is None:
            formats |= detect_all([entry for entry in entries if entry not in formats])
    return [formats.get(entry, common) for entry in entries]


def _detect_format(entry: Entry, storage: Storage, pool: Executor) -> str | None:
    with storage.open(entry, pool) as file:
        head = file.read(SAMPLE_BYTES) or b""
        if codec := detect_codec(head):
            file.seek(0)
            try:
                head = open_decompressed(io.BufferedReader(file), codec).read(SAMPLE_BYTES)
            except DECOMPRESSION_ERRORS:
                return "jsonl"  # it may hold rows, so its conversion must report the corruption
    for info in SOURCE_FORMATS.values():
        if info.signature and re.match(info.signature, head):
            return info.name
    text = head.decode(json.detect_encoding(head), "replace").lstrip()
    if _OBJECT.match(text):
        return "jsonl" if _SECOND_ROW.search(text) else SINGLE_OBJECT
    if _ARRAY.match(text):
        return "json"
    has_unreadable_codec = not codec and strip_codec_suffix(entry.url) != entry.url
    return "jsonl" if has_unreadable_codec else None  # as for corruption
