"""`verify`: check every chunk of a built dataset, and optionally repair the corrupt ones."""

import os
from typing import Any

import msgspec

from zephon_prep.catalog.directory import METADATA_DIRECTORY, DatasetDirectory, Head
from zephon_prep.catalog.integrity import ChunkProblem
from zephon_prep.catalog.output import get_directory
from zephon_prep.catalog.splits import list_splits
from zephon_prep.engines.scheduler import Scheduler
from zephon_prep.errors import PrepError
from zephon_prep.formats.litdata.index import INDEX_NAME, Chunk, IndexMetadata, has_valid_checksum
from zephon_prep.formats.zephon_index import read_shard_index
from zephon_prep.operations.replay import replay_build_options
from zephon_prep.operations.summary import Summary
from zephon_prep.operations.verify.repair import repair_chunks
from zephon_prep.options.maintenance import VerifyOptions
from zephon_prep.options.parsing import parse_options
from zephon_prep.pipeline.reuse import check_chunks
from zephon_prep.storage import Snapshot, urls


class VerifySummary(Summary, kw_only=True):
    operation = "verify"
    ok: bool = True
    chunks: int = 0
    rows: int = 0
    chunk_bytes: int = 0
    damage: list[ChunkProblem] = []
    repaired: list[str] = []


class _ChunkList(msgspec.Struct):
    chunks: list[Chunk]
    zephon_prep: IndexMetadata
    zephon_prep_checksum: Any = None


def verify(path: str | os.PathLike[str] | None = None, **options: Any) -> VerifySummary:
    """Check every chunk. Corruption raises no exception: the summary lists it in `damage`, and `ok` is false."""
    parsed = parse_options(VerifyOptions, options, path=path)
    summary = VerifySummary()
    root = DatasetDirectory(urls.make_absolute(parsed.path), parsed.create_output_storage())
    with Scheduler(parsed) as scheduler:
        for split in list_splits(root):
            directory = get_directory(root, split)
            chunks, index_problems = _read_chunk_list(directory)
            problems = check_chunks(directory, chunks, directory.list_files(), scheduler)
            if problems and parsed.repair and not parsed.dry_run:
                version = directory.read_published_head().version
                build_options = replay_build_options(version, parsed, directory.url)
                corrupt_names = {problem.chunk for problem in problems}
                summary.warnings += repair_chunks(directory, version, corrupt_names, build_options, scheduler)
                rewritten = [chunk for chunk in chunks if chunk.filename in corrupt_names]
                problems = check_chunks(directory, rewritten, directory.list_files(), scheduler)
                summary.repaired += sorted(corrupt_names - {problem.chunk for problem in problems})
            summary.damage += [msgspec.structs.replace(problem, split=split) for problem in index_problems + problems]
            summary.chunks += len(chunks)
            summary.rows += sum(chunk.chunk_size for chunk in chunks)
            summary.chunk_bytes += sum(chunk.stored_bytes for chunk in chunks)
    summary.ok = not summary.damage
    return summary


def _read_chunk_list(directory: DatasetDirectory) -> tuple[list[Chunk], list[ChunkProblem]]:
    """Return the index's chunks and problems. Readers use only the index, and a copy may lack `_prep/`."""
    index = directory.storage.read_snapshot(directory.get_path(INDEX_NAME))
    if index is None:
        raise PrepError(f"{directory} has no {INDEX_NAME}. If it was lost, run `zephon-prep index`.")
    try:
        chunk_list = msgspec.json.decode(index.data, type=_ChunkList)
    except msgspec.DecodeError as error:
        if read_shard_index(index.data) is not None:
            raise PrepError(
                f"{directory} has raw shards. `verify` checks built datasets; `reindex` checks fetched files."
            ) from None
        raise PrepError(
            f"the {INDEX_NAME} in {directory} is corrupt, or `zephon-prep build` did not write it: {error}."
        ) from None
    problem = ChunkProblem(INDEX_NAME, "it differs from the index that was published; `reindex` restores it")
    return chunk_list.chunks, [] if _is_index_intact(directory, index, chunk_list) else [problem]


def _is_index_intact(directory: DatasetDirectory, index: Snapshot, chunk_list: _ChunkList) -> bool:
    metadata = chunk_list.zephon_prep
    if metadata.format != 1 or chunk_list.zephon_prep_checksum is not None:
        return has_valid_checksum(index.data)
    if records := directory.list_files(METADATA_DIRECTORY, "versions"):
        has_record = f"{metadata.version_id}.json.zst" in records
        return has_record and Head(index, directory.read_version(metadata.version_id)).is_intact()
    rows, names = sum(chunk.chunk_size for chunk in chunk_list.chunks), {chunk.filename for chunk in chunk_list.chunks}
    return rows == metadata.rows and len(names) == len(chunk_list.chunks)
