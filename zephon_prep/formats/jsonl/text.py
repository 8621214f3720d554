"""Detect a text file's compression and encoding, and open it as plain UTF-8."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from zephon_prep.errors import DataError, create_corruption_error
from zephon_prep.formats.base import HEAD_BYTES, ShardName
from zephon_prep.formats.compression import (
    CODEC_SUFFIXES,
    DECOMPRESSION_ERRORS,
    Utf8Transcoder,
    detect_codec,
    detect_unsupported_codec,
    open_decompressed,
)
from zephon_prep.storage import ShardFile, urls

_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")


class TextLayout(NamedTuple):
    codec: str | None = None
    encoding: str | None = None  # set where the text is not UTF-8 with line feeds
    keeps_line_endings: bool = False  # when `encoding` is transcoded

    @property
    def is_seekable(self) -> bool:
        """Whether a task can start reading in the middle."""
        return self.codec is None and self.encoding is None


class _NonClosingReader(io.BufferedReader):
    def close(self) -> None:
        """Leave the shard open when the wrappers around it are collected."""


class TextHead(NamedTuple):
    """The first bytes of a file, after decompression."""

    data: bytes
    codec: str | None

    @property
    def encoding(self) -> str:
        return json.detect_encoding(self.data)

    @property
    def foreign_encoding(self) -> str | None:
        """The encoding, unless it is UTF-8."""
        return None if self.encoding.startswith("utf-8") else self.encoding

    @property
    def text(self) -> str:
        return self.data.decode(self.encoding, "replace").lstrip()


def decompress_head(file: ShardFile, location: str, head: bytes) -> TextHead:
    """Decompress a file that starts with `head`. Raises DataError for an unsupported codec."""
    if codec := detect_codec(head):
        with open_text(file, TextLayout(codec), location) as stream:
            return TextHead(stream.read(HEAD_BYTES), codec)
    if unsupported := detect_unsupported_codec(head, urls.get_path(location)):
        raise DataError(
            f"{location} is compressed with {unsupported}, which is not supported. "
            "Decompress it, or write it with gzip, zstd, bz2, xz or lz4 frames."
        )
    return TextHead(head, None)


def reject_placeholder(text: str, location: str) -> None:
    """Raise DataError if `text` starts a file that was downloaded instead of the data."""
    if text.startswith("<"):
        raise DataError(
            f"{location} is an HTML or XML page, probably from a failed download or a login. Fetch it again."
        )
    if text.startswith("version https://git-lfs"):
        raise DataError(f"{location} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def detect_layout(file: ShardFile, location: str, name: ShardName | None, head: bytes) -> TextLayout:
    """Return the layout of a raw shard, whose codec must be one that Zephon reads. Raises as `get_layout` does."""
    is_compressed = (codec := detect_codec(head)) is not None and codec in CODEC_SUFFIXES
    return get_layout(decompress_head(file, location, head) if is_compressed else TextHead(head, None), location, name)


def get_layout(text_head: TextHead, location: str, name: ShardName | None) -> TextLayout:
    """Return the layout of a file that starts with `text_head`. Raises DataError if it is evidently not JSONL."""
    (head, codec), encoding, text = text_head, text_head.encoding, text_head.text
    reject_placeholder(text, location)
    if name and not codec and not name.is_plain and not text.startswith("{"):
        symptom = "its first bytes do not match its suffix" if head else "it is empty"
        raise create_corruption_error(location, symptom)
    if is_single_document(text):
        raise DataError(
            f"{location} (line 1) is one JSON document, an array or pretty-printed, but JSONL has one object a line. "
            "Convert it with `jq -c '.[]'` (an array) or `jq -c .` (objects)."
        )
    if codec and head.startswith(b"PAR1"):
        raise DataError(f"{location} is a Parquet file inside {codec}. Decompress it first.")
    if not name and text and not text.startswith("{"):
        raise DataError(
            f"{location} is neither Parquet nor JSONL. A list of shards is named as @LIST, a job file with --job."
        )
    is_plain = encoding.startswith("utf-8") and ("\n" in text or "}\r{" not in text)
    return TextLayout(codec, None if is_plain else encoding)


@contextmanager
def open_text(file: ShardFile, layout: TextLayout, location: str) -> Iterator[IO[bytes]]:
    file.seek(0)
    buffered = _NonClosingReader(file, 1 << 16)
    try:
        stream = open_decompressed(buffered, layout.codec) if layout.codec else buffered
        if layout.encoding:
            stream = io.BufferedReader(Utf8Transcoder(stream, layout.encoding, layout.keeps_line_endings))
        yield stream
    except UnicodeError as error:
        symptom = f"its {layout.encoding} text is invalid ({getattr(error, 'reason', error)})"
        raise create_corruption_error(location, symptom) from None
    except DECOMPRESSION_ERRORS as error:
        raise create_corruption_error(location, str(error)) from None


def is_single_document(text: str) -> bool:
    first_line, _, rest = text.partition("\n")
    first_line = first_line.rstrip()
    is_continued = first_line.endswith((",", "[", "{")) and rest.startswith((" ", "\t"))
    return first_line in ("[", "{") or is_continued or _ARRAY_OF_OBJECTS.match(text) is not None
