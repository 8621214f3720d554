"""The source formats. An implementation is imported on first use, so that start-up stays short."""

import re
from functools import cache
from pkgutil import resolve_name
from typing import Any

from zephon_prep.formats.base import HEAD_BYTES, FormatInfo, ShardName, SourceFormat, read_range
from zephon_prep.formats.compression import detect_codec
from zephon_prep.formats.jsonl.text import decompress_head
from zephon_prep.storage import ShardFile, urls

SOURCE_FORMATS = {
    info.name: info
    for info in (
        FormatInfo(
            "parquet", "Parquet", ("parquet", "parq", "pq"), True, "parquet.format:ParquetFormat", b"PAR1", True
        ),
        FormatInfo("jsonl", "JSONL", ("jsonl", "ndjson", "json"), False, "jsonl.format:JsonlFormat", None, True),
        FormatInfo("json", "JSON array", ("json",), False, "json_array.format:JsonArrayFormat"),
        FormatInfo(
            "arrow",
            "Arrow",
            ("arrow", "feather", "ipc", "arrows"),
            False,
            "arrow_ipc:ArrowIpcFormat",
            rb"ARROW1|\xff{4}",
        ),
        FormatInfo("csv", "CSV", ("csv",), False, "csv.format:CsvFormat", has_text_values=True),
        FormatInfo("tsv", "TSV", ("tsv",), False, "csv.format:CsvFormat", has_text_values=True),
        FormatInfo(
            "tar", "WebDataset tar", ("tar", "tgz"), False, "tar:TarFormat", rb"(?s).{257}ustar[\x00 ][0 ][0\x00]"
        ),
        FormatInfo("litdata", "litData", (), True, "litdata.source_format:LitdataFormat"),
        FormatInfo("files", "file", (), False, "files:FilesFormat"),
    )
}
INDEXABLE_FORMATS = (
    "parquet",
    "jsonl",
)  # those that `index`, `fetch` and the reader take, and that format 1 built from
_FALLBACK_FORMATS = ("jsonl", "json")  # they have no signature, and JSONL raises DataError for all but an array
_FORMAT_BY_SUFFIX = {suffix: info for info in reversed(SOURCE_FORMATS.values()) for suffix in info.suffixes}
CODEC_SUFFIX_PATTERN = r"\.(gz|gzip|zstd?|bz2|xz|lz4|snappy|br|deflate|lzo)"
_FORMAT_1_CODECS = re.compile("gz|gzip|zstd?|bz2|xz", re.I)
_NAME = re.compile(rf"(.*)\.({'|'.join(_FORMAT_BY_SUFFIX)})(?:{CODEC_SUFFIX_PATTERN})?", re.I | re.S | re.A)


def parse_source_name(name: str) -> ShardName | None:
    """Return what `name` says about a file of any format, or None if it has no known suffix."""
    if match := _NAME.fullmatch(name):
        info = _FORMAT_BY_SUFFIX[match[2].lower()]
        return ShardName(match[1], info, bool(match[3]) and not info.has_footer)  # as in pandas' a.parquet.gzip
    return None


def parse_shard_name(name: str) -> ShardName | None:
    """As `parse_source_name`, but only for the names that an index of raw shards can list."""
    if not (match := _NAME.fullmatch(name)) or not (parsed := parse_source_name(name)):
        return None
    has_valid_codec = not match[3] or (parsed.is_compressed and _FORMAT_1_CODECS.fullmatch(match[3]))
    return parsed if parsed.format.name in INDEXABLE_FORMATS and has_valid_codec else None


@cache
def load_format(info: FormatInfo) -> type[SourceFormat]:
    implementation: type[SourceFormat] = resolve_name(f"{__package__}.{info.implementation}")
    return implementation


def open_shard(file: ShardFile, location: str, format_name: str | None = None, parameters: Any = None) -> SourceFormat:
    """Recognize a file by its signature, its name or its text, unless the listing gave `format_name`.

    Raises DataError if it is not a shard.
    """
    name = parse_source_name(urls.get_path(location))
    if format_name:
        return load_format(info := SOURCE_FORMATS[format_name])(info, file, location, name, parameters)
    head = read_range(file, 0, HEAD_BYTES)
    signed = _match_signatures(head)
    if not name and detect_codec(head):
        signed = [info for info in _match_signatures(decompress_head(file, location, head).data) if not info.has_footer]
    candidates = dict.fromkeys(
        [*signed, *([name.format] if name else []), *map(SOURCE_FORMATS.__getitem__, _FALLBACK_FORMATS)]
    )
    shards = (load_format(info)(info, file, location, name) for info in candidates)
    return next(shard for shard in shards if shard.recognize(head))


def open_raw_shard(file: ShardFile, location: str) -> SourceFormat:
    """Open a shard that is read in place, whatever its name. Raises DataError unless it is Parquet or JSONL."""
    name = parse_shard_name(urls.get_path(location))
    parquet, jsonl = (load_format(info := SOURCE_FORMATS[key])(info, file, location, name) for key in INDEXABLE_FORMATS)
    if parquet.recognize(read_range(file, 0, HEAD_BYTES)):
        return parquet
    _ = jsonl.codec  # detects the layout, which raises for other content
    return jsonl


def _match_signatures(head: bytes) -> list[FormatInfo]:
    return [info for info in SOURCE_FORMATS.values() if info.signature and re.match(info.signature, head)]
