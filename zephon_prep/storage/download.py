"""A seekable remote file, backed by a temporary file.

Prefetched ranges are downloaded in parallel into a sparse file, and a read waits only for the segments that it touches,
so decoding overlaps the download. The file has no name by default: a killed process leaves nothing behind.
"""

import hashlib
import io
import os
import tempfile
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, wait
from functools import partial
from typing import IO, Any, NamedTuple

from zephon_prep.errors import RetryableError, ShardError, SourceChangedError
from zephon_prep.storage.backend import Backend, Entry, Range, ShardFile
from zephon_prep.storage.local import translate_write_errors
from zephon_prep.storage.retry import call_with_retries

SEGMENT_BYTES = 8 << 20
MIN_REQUEST_BYTES = 64 << 10
MAX_MERGED_GAP_BYTES = 8 << 10  # downloading a gap of this size is cheaper than another request


class _Segment(NamedTuple):
    start: int
    end: int
    download: Future[None]


class _PositionedFile(ShardFile):
    """Keeps a position over `_read_range`, which returns bytes [start, end)."""

    _position = 0
    _read_range: Callable[[int, int], bytes]

    def read(self, size: int | None = -1) -> bytes:
        end = self.size if size is None or size < 0 else min(self.size, self._position + size)
        data = self._read_range(self._position, end) if self._position < end else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self.size if whence == io.SEEK_END else self._position if whence else 0)
        return self._position


class RangeFile(_PositionedFile):
    """For a few small reads, such as a footer: one range request for each read, and no temporary file."""

    def __init__(self, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self.size, self._read_range = size, read_range


class RemoteFile(_PositionedFile):
    def __init__(
        self, backend: Backend, entry: Entry, pool: Executor, retries: int, destination: IO[bytes] | None
    ) -> None:
        self._backend, self._entry, self._pool, self._retries = backend, entry, pool, retries
        self._segments: list[_Segment] = []
        self._is_cancelled = self._is_complete = False
        self._size = entry.size or 0
        self._owns_file = destination is None
        with translate_write_errors(tempfile.gettempdir()):
            self._file = destination or tempfile.TemporaryFile()  # noqa: SIM115
        if entry.requires_full_download:
            self._request_all()

    @property
    def size(self) -> int:  # type: ignore[override]
        if self._entry.size is None:
            self.wait_for_download()
        return self._size

    def prefetch(self, ranges: Iterable[Range]) -> None:
        if self._entry.requires_full_download:
            return
        for start, end in _merge_ranges(ranges):
            self._request_missing(start, min(end, self._size))

    def wait_for_download(self) -> None:
        """Wait for the whole file, and check its checksum where one is known."""
        if not self._is_complete:
            call_with_retries(self._download_and_verify, self._retries)
            self._is_complete = True

    def confirm_unchanged(self) -> None:
        if not self._entry.sha256:
            confirm = partial(self._backend.confirm_unchanged, self._entry)
            self._pool.submit(call_with_retries, confirm, self._retries).result()

    def _read_range(self, start: int, end: int) -> bytes:
        if self._entry.requires_full_download:
            self.wait_for_download()
        else:
            if self._find_gaps(start, end):
                self.prefetch([(start, max(end, start + MIN_REQUEST_BYTES))])
            for segment in self._find_overlapping(start, end):
                segment.download.result()
        return os.pread(self._file.fileno(), end - start, start)

    def close(self) -> None:
        self._is_cancelled = True
        wait([segment.download for segment in self._segments if not segment.download.cancel()])
        if self._owns_file:
            self._file.close()
        super().close()

    def _download_and_verify(self) -> None:
        self._request_all()
        for segment in self._segments:
            segment.download.result()
        if expected := self._entry.sha256:
            self._file.seek(0)
            if (actual := hashlib.file_digest(self._file, "sha256").hexdigest()) != expected:  # type: ignore[call-overload]
                self._segments.clear()
                message = f"{self._entry.location}: its sha256 is {actual}, but {expected} was expected"
                raise RetryableError(message) if self._retries else ShardError(f"{message}.")

    def _request_all(self) -> None:
        if self._entry.ranges:
            self._request_missing(0, self._size)
        elif not self._segments:
            self._segments.append(_Segment(0, self._size, self._pool.submit(self._download_range, 0, self._entry.size)))

    def _request_missing(self, start: int, end: int) -> None:
        for gap_start, gap_end in self._find_gaps(start, end):
            for offset in range(gap_start, gap_end, SEGMENT_BYTES):
                segment_end = min(gap_end, offset + SEGMENT_BYTES)
                download = self._pool.submit(self._download_range, offset, segment_end)
                insort(self._segments, _Segment(offset, segment_end, download))

    def _find_overlapping(self, start: int, end: int) -> list[_Segment]:
        first_index = bisect_right(self._segments, start, key=lambda segment: segment.end)
        return self._segments[first_index : bisect_right(self._segments, end - 1, key=lambda segment: segment.start)]

    def _find_gaps(self, start: int, end: int) -> list[Range]:
        edges = [start, *(edge for segment in self._find_overlapping(start, end) for edge in segment[:2]), end]
        return [gap for gap in zip(edges[::2], edges[1::2], strict=True) if gap[0] < gap[1]]

    def _download_range(self, start: int, end: int | None) -> None:
        position = start

        def attempt() -> None:
            nonlocal position
            attempt_start = position = position if self._entry.ranges else start
            if self._is_cancelled or (attempt_start == end and self._entry.ranges):
                return
            try:
                for data in self._backend.iter_range(self._entry, position, end):
                    if self._is_cancelled:
                        return
                    if end is not None and position + len(data) > end:
                        raise SourceChangedError(
                            f"{self._entry.location} is longer than when it was listed. Run again."
                        )
                    self._write_at(data, position)
                    position += len(data)
                if end is not None and position < end:
                    raise RetryableError(f"{self._entry.location}: the body ended at byte {position} of {end}")
            except RetryableError as error:
                error.progressed = self._entry.ranges and position > attempt_start
                raise

        call_with_retries(attempt, self._retries)
        if end is None:
            self._size = position
            os.ftruncate(self._file.fileno(), position)

    def _write_at(self, data: bytes, position: int) -> None:
        view = memoryview(data)
        with translate_write_errors(f"the download of {self._entry.location}"):
            while view:
                written = os.pwrite(self._file.fileno(), view, position)
                view, position = view[written:], position + written


def _merge_ranges(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, end in sorted(ranges):
        if merged and start - merged[-1][1] <= MAX_MERGED_GAP_BYTES:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
