"""Streams that decompress or transcode another. Each raises if its input is truncated."""

import bz2
import io
import lzma
import re
import zlib
from compression import zstd
from itertools import chain
from typing import IO, Any

import pyarrow as pa
from isal import igzip, isal_zlib

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
DECOMPRESSION_ERRORS: tuple[Any, ...] = (EOFError, OSError, zlib.error, isal_zlib.error, lzma.LZMAError, zstd.ZstdError)
CODEC_SUFFIXES = {None: "", "gzip": ".gz", "zstd": ".zst", "bz2": ".bz2", "xz": ".xz"}
_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9]"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
}
_UNSUPPORTED_SIGNATURES = {
    b"\xff\x06\0\0sNaPpY": "snappy",
    b"\x82SNAPPY\0": "snappy",
    b"\x89LZO\0": "lzo",
    b"\x02\x21\x4c\x18": "legacy lz4",
    b"PK\x03\x04": "zip",
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"\x1f\x9d": "compress (.Z)",
}
_UNSUPPORTED_SUFFIXES = {"snappy": "snappy", "br": "brotli", "deflate": "deflate", "lzo": "lzo", "lz4": "Hadoop's lz4"}


def detect_codec(head: bytes) -> str | None:
    return next((codec for codec, signature in _SIGNATURES.items() if signature.match(head)), None)


def detect_unsupported_codec(head: bytes, path: str) -> str | None:
    """Name the codec of a file in which `detect_codec` found none. Several codecs have a suffix but no signature."""
    signed = (codec for signature, codec in _UNSUPPORTED_SIGNATURES.items() if head.startswith(signature))
    is_decompressed = not head or head.startswith((b'{"', b"<"))
    return next(signed, None if is_decompressed else _UNSUPPORTED_SUFFIXES.get(path.rpartition(".")[2].lower()))


def open_decompressed(stream: IO[bytes], codec: str) -> Any:
    if codec == "gzip":
        return igzip.IGzipFile(fileobj=stream, mode="rb")
    if codec == "zstd":
        return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})
    if codec == "lz4":
        return io.BufferedReader(pa.CompressedInputStream(stream, codec))
    return io.BufferedReader(_MultiStreamReader(stream, codec))


class _MultiStreamReader(io.RawIOBase):
    """Reads concatenated bz2 or xz streams. `bz2.open` and `lzma.open` stop silently if a later one is corrupt."""

    def __init__(self, stream: IO[bytes], codec: str) -> None:
        self._stream = stream
        self._create_decompressor = bz2.BZ2Decompressor if codec == "bz2" else lzma.LZMADecompressor
        self._decompressor = self._create_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._decompressor.eof:
                pieces = chain([self._decompressor.unused_data], iter(lambda: self._stream.read(1 << 16), b""))
                data = next(filter(None, (piece.lstrip(b"\0") for piece in pieces)), b"")  # xz allows padding
                if not data:
                    return 0
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input and not (data := self._stream.read(1 << 16)):
                raise EOFError("the compressed stream ends early")
            if decompressed := self._decompressor.decompress(data, len(buffer)):
                buffer[: len(decompressed)] = decompressed
                return len(decompressed)


class Utf8Transcoder(io.RawIOBase):
    """Transcodes text with any encoding to UTF-8, and its line endings to line feeds unless `keeps_line_endings`."""

    def __init__(self, stream: IO[bytes], encoding: str, keeps_line_endings: bool = False) -> None:
        self._text = io.TextIOWrapper(stream, encoding, newline="" if keeps_line_endings else None)
        self._encoded = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._encoded.readinto(buffer):
            return count
        self._encoded = io.BytesIO(self._text.read(1 << 18).encode())
        return self._encoded.readinto(buffer)
