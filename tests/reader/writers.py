"""Datasets for the reader's tests, written by our encoder or by litdata itself, and functions that read them."""

import fcntl
import json
from compression import zstd
from contextlib import suppress
from itertools import accumulate, chain, islice, pairwise

import pyarrow as pa

from tests.support.datasets import make_documents, read_index, write_shard
from zephon_prep.formats.checksums import compute_hashes
from zephon_prep.formats.litdata.arrow_chunk import encode_arrow_chunk
from zephon_prep.formats.litdata.index import (
    CHECKSUM_KEY,
    FORMAT_VERSION,
    Chunk,
    IndexMetadata,
    add_checksum,
    create_arrow_config,
    encode_index,
)
from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.io.cache import USAGE_FILE_NAME
from zephon_prep.schema.kinds import encode_schema


def write_with_litdata(directory, items, **settings):
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(str(directory), **({} if "chunk_bytes" in settings else {"chunk_size": 300}) | settings)
    for number, item in enumerate(items):
        writer[number] = item
    writer.done()
    writer.merge()
    return directory


def write_litdata_tokens(directory, documents, block_size, **settings):
    """Write tokens with the block size and the checksums that our own token datasets record."""
    from litdata.streaming.item_loader import TokensLoader

    index = read_index(write_with_litdata(directory, documents, item_loader=TokensLoader(), **settings))
    index["config"]["block_size"] = block_size
    for chunk in index["chunks"]:
        data = (directory / chunk["filename"]).read_bytes()
        if settings.get("compression"):
            data = zstd.decompress(data)
        chunk["hashes"] = compute_hashes([data])
    rewrite_index(directory, index)
    return directory


def write_tables(directory, tables, zstd_level=1):
    """Write our Arrow layout with exactly one chunk for each table; `build` would split by size."""
    chunks = []
    for number, table in enumerate(tables):
        data = b"".join(encode_arrow_chunk(table, zstd_level))
        hashes = compute_hashes([data])
        path = write_shard(directory / f"chunk-{number}-{hashes['sha256'][:8]}.bin", data)
        chunks.append(Chunk(path.name, len(table), len(data), table.nbytes, hashes))
    metadata = IndexMetadata(FORMAT_VERSION, 1, "", sum(map(len, tables)), encode_schema(tables[0].schema))
    write_shard(
        directory / "index.json",
        encode_index(chunks, create_arrow_config(tables[0].schema.names, 1 << 26, True), metadata, 1),
    )
    return directory


def rewrite_index(directory, index):
    """Store `index`, with a new checksum if it had one."""
    contents = json.dumps({key: value for key, value in index.items() if key != CHECKSUM_KEY}, separators=(",", ":"))
    (directory / "index.json").write_bytes(
        add_checksum(contents.encode()) if CHECKSUM_KEY in index else contents.encode()
    )


def write_synthetic_index(directory, chunk_count, table):
    """Write a huge index whose chunks are all links to one file."""
    index = read_index(write_tables(directory, [table]))
    [template] = index["chunks"]
    index["chunks"] = [template | {"filename": f"chunk-{number:032x}.bin"} for number in range(chunk_count)]
    index["zephon_prep"]["rows"] = chunk_count * len(table)
    rewrite_index(directory, index)
    for chunk in index["chunks"]:
        (directory / chunk["filename"]).symlink_to(template["filename"])
    return directory


def make_numbered_dataset(directory, sizes, length=8):
    """Write chunks with `sizes` rows. `id` counts through all of them, and `label` is the chunk's index."""
    tables, start = [], 0
    for label, size in enumerate(sizes):
        rows = make_documents(size, start, length)
        tables.append(pa.Table.from_pylist([row | {"label": label} for row in rows]))
        start += size
    return Dataset.from_path("numbered", write_tables(directory, tables))


def make_memory_dataset(sizes, name="memory"):
    starts = [0, *accumulate(sizes)]
    shards = {
        offset: [{"id": number, "from": name} for number in range(*edges)]
        for offset, edges in enumerate(pairwise(starts))
    }
    return Dataset.from_dict(name, shards)


def get_ids(batches):
    return [[row["id"] for row in batch] for batch in batches]


def make_rank_loaders(datasets, batch, world_size, **settings):
    return [Loader(datasets, batch, rank=rank, world_size=world_size, **settings) for rank in range(world_size)]


def join_batches(loaders, steps=None):
    """Return the global batches. Raises unless all ranks take the same number of steps."""
    return [list(chain(*parts)) for parts in zip(*(list(islice(loader, steps)) for loader in loaders), strict=True)]


def read_all_rows(dataset, **settings):
    return list(chain(*Loader(dataset, 97, shuffle=False, drop_last=False, **settings)))


def count_chunk_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("*.bin"))


def count_cached_bytes(directory):
    """Holds the cache's lock. Otherwise an evicted file and the download that replaces it could both be counted."""
    total = 0
    with suppress(FileNotFoundError), (directory / USAGE_FILE_NAME).open("rb") as usage_file:
        fcntl.flock(usage_file, fcntl.LOCK_EX)
        for path in directory.iterdir():
            with suppress(FileNotFoundError):  # a lock file was removed
                total += path.stat().st_size * (path.name != USAGE_FILE_NAME)
    return total
