"""The Loader's memory on padded and skewed data, a small or full cache disk, and a version that gc deletes."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zephon_prep
from tests.reader.writers import count_cached_bytes, count_chunk_bytes, make_numbered_dataset, read_all_rows
from tests.support.datasets import make_documents, write_shard
from tests.support.memory import run_with_memory_cap
from tests.support.servers import wait_until
from zephon_prep import PrepError
from zephon_prep.reader import Dataset, DatasetInspector, Loader
from zephon_prep.reader.io.cache import Cache

WIDE_TABLES = {
    "embedding": lambda: pa.table({"id": [-1], "wide": pa.array([[0.5] * 1024], pa.list_(pa.float32(), 1024))}),
    "many fields": lambda: pa.table({"id": [-1], "wide": [0.5]} | {f"field{index}": [0.5] for index in range(1000)}),
}


@pytest.mark.parametrize("shape", WIDE_TABLES)
def test_null_columns_are_added_only_to_the_current_batch(data, tmp_path, shape):
    data.mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": range(1_000_000)}), data / "a.parquet")
    pq.write_table(WIDE_TABLES[shape](), data / "b.parquet")
    for name, source in {"both": data, "narrow": data / "a.parquet", "wide": data / "b.parquet"}.items():
        zephon_prep.build(source, tmp_path / name, workers=1, quiet=True)
    run_with_memory_cap(f"""
from itertools import islice
from pathlib import Path
from zephon_prep.reader import Dataset, Loader
for names in (["both"], ["narrow", "wide"], ["both", "narrow"], [{str(data)!r}]):
    datasets = [Dataset.from_path(name, Path({str(tmp_path)!r}, name)) for name in names]
    for batch_format in ("rows", "arrow", "numpy", "pandas"):
        for batch in islice(Loader(datasets, 64, batch_format=batch_format), 2):
            assert len(batch if batch_format == "rows" else batch["wide"]) == 64
            assert names != ["both"] or batch_format != "rows" or batch[0]["wide"] is None
""")


@pytest.mark.parametrize(("short_count", "long_count"), [(0, 500), (50_000, 1000)])
def test_parquet_whose_long_values_repeat_is_read_in_bounded_memory(tmp_path, short_count, long_count):
    texts = pa.DictionaryArray.from_arrays([0] * short_count + [1] * long_count, ["short", "x" * 10**6])
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", store_schema=False)
    run_with_memory_cap(f"""
from zephon_prep.reader import Dataset, Loader
dataset = Dataset.from_path("raw", {str(tmp_path / "a.parquet")!r})
rows = Loader(dataset, 20, lanes=4)
assert sum(len(row["text"]) for batch in rows for row in batch) == {5 * short_count + 10**6 * long_count}
assert sum(map(len, Loader(dataset, 20, shuffle=False, batch_format="arrow"))) == len(dataset)
""")
    shutil.rmtree(tmp_path / "default-cache")


def test_a_download_that_finishes_during_a_listing_is_counted(tmp_path, monkeypatch):
    cache, is_reserved, is_listed = Cache(tmp_path, 200), threading.Event(), threading.Event()
    cache.open("old", 100, Mock(), is_leased=False).close()
    glob = Path.glob

    def download(destination):
        is_reserved.set()
        is_listed.wait()

    def glob_and_finish_download(directory, pattern):
        paths = list(glob(directory, pattern))
        if pattern == "*":
            is_listed.set()
            wait([slow_download], timeout=0.2)  # expires if the cache defers the rename
        return paths

    with ThreadPoolExecutor() as pool:
        slow_download = pool.submit(cache.open, "slow", 100, download, is_leased=False)
        is_reserved.wait()
        monkeypatch.setattr(Path, "glob", glob_and_finish_download)
        cache.open("new", 100, Mock(), is_leased=False).close()
        slow_download.result().close()
    assert count_cached_bytes(tmp_path) == 200


def test_the_default_cache_takes_half_of_the_free_space(out, http_server, tmp_path, monkeypatch):
    expected, disk_size = read_all_rows(make_numbered_dataset(out, [40] * 30)), count_chunk_bytes(out)
    usage = shutil.disk_usage(tmp_path)._replace(free=disk_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert read_all_rows(Dataset.from_path("a", http_server.url), cache_dir=tmp_path / "cache", threads=1) == expected
    assert disk_size / 4 < count_cached_bytes(tmp_path / "cache") <= disk_size / 2


@pytest.mark.parametrize("file_quota", [5, 0])
def test_a_full_disk_causes_eviction(out, http_server, tmp_path, monkeypatch, file_quota):
    expected, truncate = read_all_rows(make_numbered_dataset(out, [40] * 30)), os.ftruncate

    def truncate_within_quota(descriptor, size):
        if len(list(tmp_path.glob("cache/*.cached"))) >= file_quota:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        truncate(descriptor, size)

    monkeypatch.setattr(os, "ftruncate", truncate_within_quota)
    dataset = Dataset.from_path("a", http_server.url)
    if file_quota:
        assert read_all_rows(dataset, cache_dir=tmp_path / "cache") == expected
    else:
        with pytest.raises(PrepError, match="has no space for a shard .* cache_dir"):
            read_all_rows(dataset, cache_dir=tmp_path / "cache")


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_version_that_gc_deleted_is_reported(data, out, http_server, is_remote):
    zephon_prep.build(
        write_shard(data / "a.jsonl", make_documents(12_000)), out, chunk_size="16kB", workers=1, quiet=True
    )
    dataset = Dataset.from_path("a", http_server.url if is_remote else out)
    batches, inspector = iter(Loader(dataset, 8, shuffle=False, threads=1)), DatasetInspector(dataset)
    next(batches), inspector[0]
    zephon_prep.build(write_shard(data / "a.jsonl", make_documents(12_000, 20_000)), out, workers=1, quiet=True)
    zephon_prep.gc(out, keep=1)
    reads = [lambda: list(batches), lambda: inspector[256], lambda: inspector[-1], lambda: list(Loader(dataset, 8))]
    for read in reads:
        with pytest.raises(PrepError, match=r"version 1 of .* was removed by `zephon-prep gc`.*--keep"):
            read()
    inspector.close()
    wait_until(
        lambda: not any("zephon-prep-open" in thread.name for thread in threading.enumerate()), "prefetching to end"
    )
