"""Byte sources and memory mappings for local and remote files, and detection of changes to them."""

import os
from collections.abc import Callable
from typing import BinaryIO

import pyarrow as pa

from zephon_prep.errors import SourceChangedError, create_corruption_error
from zephon_prep.formats.checksums import compute_hashes
from zephon_prep.formats.decoding import ByteSource
from zephon_prep.storage import ShardFile
from zephon_prep.storage.download import RemoteFile
from zephon_prep.storage.local import LocalFile, translate_read_errors


def make_byte_source(file: ShardFile | BinaryIO, location: str) -> ByteSource:
    def fill(buffer: memoryview, offset: int) -> None:
        while buffer:
            if isinstance(file, RemoteFile):
                file.prefetch([(offset, offset + len(buffer))])
                file.seek(offset)
                count = file.readinto(buffer)
            else:
                with translate_read_errors(location):
                    count = os.preadv(file.fileno(), [buffer], offset)
            if not count:
                raise create_corruption_error(location, f"it ends at byte {offset:,}")
            buffer, offset = buffer[count:], offset + count

    return ByteSource(file.size if isinstance(file, ShardFile) else os.fstat(file.fileno()).st_size, fill)


def get_file_identity(file: ShardFile | BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size


def compute_crc32(file: ShardFile | BinaryIO, location: str) -> str:
    return compute_hashes(make_byte_source(file, location).iter_parts(), ["crc32"])["crc32"]


def require_unmodified(file: ShardFile) -> None:
    """Raise SourceChangedError unless `file` is still the version that its entry describes."""
    file.confirm_unchanged()
    if isinstance(file, LocalFile) and os.fstat(file.fileno()).st_ctime_ns != file.entry.ctime_ns:
        raise make_changed_error(file.entry.location)


def make_changed_error(location: str) -> SourceChangedError:
    return SourceChangedError(f"{location} changed while it was being read. Open the dataset again.")


def map_file(file: ShardFile | BinaryIO) -> memoryview:
    """Map `file` and keep no descriptor: with `mmap`, a thousand mappings would exhaust the default limit."""
    with pa.memory_map(f"/dev/fd/{file.fileno()}") as mapping:
        return memoryview(mapping.read_buffer()).cast("B")


def make_mapped_source(file: LocalFile, verify_again: Callable[[ByteSource], None] | None) -> ByteSource | None:
    """Map `file`, or return None on a mount that cannot.

    The result's `check_mapping` calls `verify_again` once the file's times have changed, and raises if its size has.
    """
    path, verified = file.entry.url, os.fstat(file.fileno())
    try:
        source = ByteSource.from_buffer(map_file(file))
    except OSError:
        return None

    def check_mapping() -> None:
        nonlocal verified
        try:
            status = os.stat(path)
        except OSError:
            return  # a mapping outlives its file's name
        if status.st_ino != verified.st_ino:
            return
        if status.st_size != verified.st_size:
            raise make_changed_error(path)
        if verify_again and (status.st_ctime_ns != verified.st_ctime_ns or status.st_mtime_ns != verified.st_mtime_ns):
            verify_again(source)
            verified = status

    return source._replace(check_mapping=check_mapping)
