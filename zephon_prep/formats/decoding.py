"""What all shard decoders share: their source of bytes, the types of their rows, and the reporting of corruption."""

import struct
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.errors import create_corruption_error

_CORRUPTION_ERRORS = (pa.ArrowException, OSError, ValueError, LookupError, RecursionError, struct.error, zstd.ZstdError)


class EncodedRow(partial[Any]):
    """A row that is decoded by calling it. Rows stay in this smaller form until their batch is requested."""


class Rows(Protocol):
    """An Arrow batch, token blocks, references to rows, or a list of rows that may still be encoded."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Rows: ...


class ByteSource(NamedTuple):
    size: int
    fill: Callable[[memoryview, int], object]  # fills all of a buffer from an offset, or raises
    mapped: memoryview | None = None  # the whole content, if it is in memory
    check_mapping: Callable[[], None] = lambda: None  # raises if a mapping no longer holds the verified content

    @classmethod
    def from_buffer(cls, data: bytes | memoryview) -> ByteSource:
        mapped = memoryview(data)

        def fill(buffer: memoryview, offset: int) -> None:
            buffer[:] = mapped[offset : offset + len(buffer)]

        return cls(len(mapped), fill, mapped)

    def read(self, start: int, end: int, prefix: bytes = b"") -> memoryview:
        require_valid(0 <= start <= end <= self.size, f"it points to bytes {start:,} to {end:,} of {self.size:,}")
        buffer = allocate_buffer(len(prefix) + end - start)
        buffer[: len(prefix)] = prefix
        self.fill(buffer[len(prefix) :], start)
        return buffer

    def view(self, start: int, end: int) -> memoryview:
        """As `read`, but without a copy if the bytes are in memory."""
        return self.read(start, end) if self.mapped is None else self.mapped[start:end]

    def iter_parts(self) -> Iterator[memoryview]:
        """Yield the whole content, a few megabytes at a time."""
        step = 16 << 20 if self.mapped is not None else 1 << 20
        return (self.view(start, min(start + step, self.size)) for start in range(0, self.size, step))


class ShardDecoder(Protocol):
    """Holds the offsets of one shard's rows, but no file. It is thread-safe."""

    def read(self, source: ByteSource, start: int, stop: int) -> list[Rows]:
        """Return rows [start, stop), in one part or several."""


def allocate_buffer(size: int) -> memoryview:
    """Allocate from Arrow's pool, which reuses pages: a page fault costs more than filling the page."""
    return memoryview(pa.allocate_buffer(size)).cast("B") if size else memoryview(bytearray())


def require_valid(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_row_count(actual: int, expected: int, noun: str = "rows") -> None:
    if actual != expected:
        raise ValueError(f"it holds {actual:,} {noun} where the index counts {expected:,}")


@contextmanager
def report_corruption(location: str) -> Iterator[None]:
    try:
        yield
    except _CORRUPTION_ERRORS as error:
        raise translate_decoding_error(location, error) from None


def translate_decoding_error(location: str, error: Exception) -> Exception:
    """Return the DataError that reports a decoder's `error` as corruption of `location`."""
    return create_corruption_error(location, (str(error) or type(error).__name__).splitlines()[0])


def decompress_frame(frame: memoryview | bytes, max_size: int) -> bytes:
    """Decompress one zstd frame. Memory follows its actual size, not its declared one."""
    decompressor = zstd.ZstdDecompressor()
    data: bytes = decompressor.decompress(frame, max_size + 1)
    require_valid(decompressor.eof and not decompressor.unused_data, "a zstd frame is truncated or has trailing data")
    return data


def read_offsets(source: ByteSource, start: int, count: int) -> npt.NDArray[np.uint32]:
    offsets = np.frombuffer(source.read(start, start + 4 * count), "<u4")
    require_valid((offsets[:-1] <= offsets[1:]).all(), "its offsets are out of order")
    return offsets


def read_items_end(source: ByteSource, item_count: int) -> int:
    return int(read_offsets(source, 4 + 4 * item_count, 1)[0])
