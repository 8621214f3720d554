"""Check stored chunks against their index entries."""

import hashlib
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.errors import ShardError
from zephon_prep.formats.compression import DECOMPRESSION_ERRORS, open_decompressed
from zephon_prep.formats.litdata.index import Chunk, get_decompressed_name
from zephon_prep.storage import Entry, ShardFile


class ChunkProblem(msgspec.Struct):
    chunk: str
    problem: str
    split: str = ""


@dataclass(frozen=True)
class ChecksumTask:
    """Check each chunk against its files: none, one, or a whole-file zstd chunk and its decompressed copy."""

    directory: DatasetDirectory
    chunks: Sequence[tuple[Chunk, Sequence[Entry]]]

    def __call__(self, report_progress: Callable[[int, int], None]) -> list[ChunkProblem]:
        failures = []
        with ThreadPoolExecutor(self.directory.storage.connections) as pool:
            for chunk, entries in self.chunks:
                problems = (self._check_file(chunk, entry, pool) for entry in entries)
                if problem := next(filter(None, problems), None) if entries else "missing":
                    failures.append(ChunkProblem(chunk.filename, problem))
        return failures

    def _check_file(self, chunk: Chunk, entry: Entry, pool: Executor) -> str | None:
        name = entry.url.rpartition("/")[2]
        if entry.size != (size := chunk.get_file_sizes()[name]):
            return f"wrong size: {entry.size:,} bytes, not {size:,}"
        try:
            with self.directory.storage.open(entry, pool) as file:
                file.prefetch([(0, file.size)])
                is_compressed = name != get_decompressed_name(name)
                return _check_content(open_decompressed(cast(Any, file), "zstd") if is_compressed else file, chunk)
        except (ShardError, *DECOMPRESSION_ERRORS) as error:
            return f"unreadable: {error}"


def _check_content(file: ShardFile, chunk: Chunk) -> str | None:
    header = file.read(4) or b""
    checksum = hashlib.file_digest(file, lambda: hashlib.sha256(header)).hexdigest()
    if checksum != chunk.hashes["sha256"]:
        return f"wrong checksum: sha256 {checksum}, not {chunk.hashes['sha256']}"
    [rows] = struct.unpack("<I", header.ljust(4, b"\0"))
    return None if rows == chunk.chunk_size else f"wrong row count: {rows:,}, not {chunk.chunk_size:,}"
