"""Remote datasets and the node's cache."""

import subprocess
import sys
import threading
from itertools import chain

import numpy as np
import pytest

from tests.reader.writers import (
    count_cached_bytes,
    count_chunk_bytes,
    get_ids,
    join_batches,
    make_numbered_dataset,
    make_rank_loaders,
    read_all_rows,
    write_litdata_tokens,
    write_with_litdata,
)
from tests.support.datasets import make_documents, write_shard
from tests.support.http_server import FileServer
from tests.support.servers import wait_until
from zephon_prep import PrepError, build
from zephon_prep.reader import Dataset, DatasetInspector, Loader
from zephon_prep.storage import retry


def read_in_process(url, cache, rank=0, world_size=1):
    script = f"""
from zephon_prep.reader import Dataset, Loader
loader = Loader(Dataset.from_path("a", {url!r}), 16, rank={rank}, world_size={world_size}, lanes=1,
                cache_dir={str(cache)!r})
print(*(row["id"] for batch in loader for row in batch))
"""
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


def test_s3_built_and_raw(data, bucket, s3_server, tmp_path):
    rows = make_documents(1200)
    for name in ("a.parquet", "a.jsonl"):
        s3_server.client().upload_file(str(write_shard(data / name, rows)), bucket[5:], f"raw/{name}")
    build(data / "a.jsonl", f"{bucket}/out/train", chunk_size="50kB", workers=1, quiet=True)
    for path, fmt in (("out/train", None), ("raw", "parquet"), ("raw", "jsonl")):
        dataset = Dataset.from_path("remote", f"{bucket}/{path}/", fmt)
        assert read_all_rows(dataset, cache_dir=tmp_path / "cache") == rows
        assert DatasetInspector(dataset)[777] == rows[777]
    with pytest.raises(PrepError, match="holds the splits train"):
        Dataset.from_path("splits", f"{bucket}/out")
    with pytest.raises(PrepError, match="both Parquet and JSONL"):
        Dataset.from_path("mixed", f"{bucket}/raw")


def test_processes_on_a_node_download_each_chunk_once(out, http_server, tmp_path):
    make_numbered_dataset(out, [64] * 12)
    readers = [read_in_process(http_server.url, tmp_path / "cache", rank, 2) for rank in range(2)]
    row_ids = [int(field) for reader in readers for field in reader.communicate()[0].split()]
    assert sorted(row_ids) == list(range(768))
    assert list(http_server.get_download_ratios().values()) == [1] * 12


def test_each_of_four_nodes_downloads_about_a_quarter(out, http_server, tmp_path):
    make_numbered_dataset(out, [20 + number % 7 for number in range(120)])
    dataset = Dataset.from_path("a", http_server.url)
    for node in range(4):
        http_server.bytes_sent.clear()
        for rank in (2 * node, 2 * node + 1):
            list(Loader(dataset, 64, rank=rank, world_size=8, cache_dir=tmp_path / f"node-{node}"))
        assert 0.2 * 120 < len(http_server.get_download_ratios()) <= 0.3 * 120
        assert set(http_server.get_download_ratios().values()) == {1}


def test_the_smallest_accepted_limit_holds_and_downloads_nothing_twice(out, http_server, tmp_path):
    local = make_numbered_dataset(out, [40] * 60, length=200)
    settings = {"datasets": Dataset.from_path("a", http_server.url), "global_batch_size": 8, "lanes": 2, "threads": 2}
    with pytest.raises(PrepError, match=r"Pass cache_size=\d+ or more") as raised:
        list(Loader(**settings, cache_size="10kB"))
    limit = int(str(raised.value).partition("cache_size=")[2].split()[0])
    assert limit < count_chunk_bytes(out) / 4 and not http_server.get_download_ratios()
    unrelated_file = write_shard(tmp_path / "cache" / "notes.txt", b"")
    batches = []
    for batch in Loader(**settings, cache_size=limit, cache_dir=tmp_path / "cache"):
        batches.append(batch)
        assert count_cached_bytes(tmp_path / "cache") <= limit
    assert batches == list(Loader(local, 8, lanes=2))
    assert list(http_server.get_download_ratios().values()) == [1] * 60
    assert unrelated_file.exists()


def test_the_cache_is_never_stale(out, http_server):
    for offset in (0, 1000):  # the same names and sizes, and no checksums
        for path in out.glob("*"):
            path.unlink()
        write_with_litdata(out, range(offset, offset + 10))
        assert read_all_rows(Dataset.from_path("a", http_server.url)) == list(range(offset, offset + 10))


def test_a_reader_killed_in_mid_download_leaves_a_usable_cache(out, http_server, tmp_path):
    local, cache, released = make_numbered_dataset(out, [64] * 4), tmp_path / "cache", threading.Event()
    http_server.modify_body = lambda name, body: (name == "index.json" or released.wait(60)) and body
    process = read_in_process(http_server.url, cache)
    wait_until(lambda: count_cached_bytes(cache), "a download to start")
    process.kill()
    process.communicate()
    released.set()
    assert read_all_rows(Dataset.from_path("a", http_server.url), cache_dir=cache) == read_all_rows(local)
    assert count_cached_bytes(cache) == count_chunk_bytes(out)


def flip_bit(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


def test_corrupt_downloads_http_errors_and_a_corrupt_cache_are_recovered_from(out, http_server, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_DELAY_SECONDS", 0.001)
    expected, dataset = read_all_rows(make_numbered_dataset(out, [300])), Dataset.from_path("a", http_server.url)
    faults = [lambda body: None, flip_bit]
    http_server.modify_body = lambda name, body: faults.pop()(body) if faults else body
    assert read_all_rows(dataset, cache_dir=tmp_path / "cache") == expected and not faults
    [copy] = (tmp_path / "cache").glob("*.cached")
    copy.write_bytes(flip_bit(copy.read_bytes()))
    assert read_all_rows(dataset, cache_dir=tmp_path / "cache") == expected
    assert list(http_server.get_download_ratios().values()) == [3]


@pytest.mark.parametrize(
    ("fault", "message"), [(flip_bit, "corrupt: its crc32"), (lambda body: None, "retries exhausted")]
)
def test_a_persistent_failure_propagates_to_the_training_loop(out, http_server, monkeypatch, fault, message):
    monkeypatch.setattr(retry, "INITIAL_DELAY_SECONDS", 0.0001)
    make_numbered_dataset(out, [50] * 6)
    http_server.modify_body = lambda name, body: fault(body) if name.startswith("chunk-4") else body
    with pytest.raises(PrepError, match=f"chunk-4-.*{message}"):
        list(Loader(Dataset.from_path("a", http_server.url), 10))


def test_the_inspector_fetches_one_block(out, http_server, tmp_path):
    rows = read_all_rows(make_numbered_dataset(out, [256 * 20], length=400))
    with DatasetInspector(Dataset.from_path("a", http_server.url)) as inspector:
        assert inspector.read_many(0, [3000, 3001]) == rows[3000:3002]
    assert max(http_server.get_download_ratios().values()) < 1.2 / 20
    assert not (tmp_path / "default-cache").exists()


def test_a_block_that_arrives_corrupt_is_fetched_again(out, http_server):
    rows, faults = read_all_rows(make_numbered_dataset(out, [600], length=400)), [flip_bit]
    with DatasetInspector(Dataset.from_path("a", http_server.url)) as inspector:
        assert inspector[0] == rows[0]
        http_server.modify_body = lambda name, body: faults.pop()(body) if faults else body
        assert inspector.read_many(0, range(256, 512)) == rows[256:512] and not faults


def test_parquet_is_fetched_by_row_group_and_column(out, http_server):
    rows = make_documents(5000, length=1000)
    dataset = Dataset.from_path("a", f"{http_server.url}/{write_shard(out / 'a.parquet', rows).name}")
    assert sorted(chain(*get_ids(Loader(dataset, 50, columns=["id"])))) == list(range(5000))
    assert http_server.get_download_ratios()["a.parquet"] < 0.1
    http_server.bytes_sent.clear()
    assert DatasetInspector(dataset)[2600] == rows[2600]
    assert http_server.get_download_ratios()["a.parquet"] < 0.15


@pytest.mark.parametrize("settings", [{}, {"compression": "zstd", "compression_level": "chunk"}])
def test_remote_tokens(out, http_server, settings):
    write_litdata_tokens(out, np.arange(6000, dtype="u2").reshape(-1, 100), 20, chunk_size=1000, **settings)
    local, remote = Dataset.from_path("a", out), Dataset.from_path("a", http_server.url)
    assert DatasetInspector(remote)[123].tolist() == list(range(2460, 2480))
    np.testing.assert_equal(
        join_batches(make_rank_loaders(remote, 10, 2)), join_batches(make_rank_loaders(local, 10, 1))
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_inspector_that_was_used_serves_other_processes(out, method):
    make_numbered_dataset(out, [600, 600])
    script = f"""
import sys, torch
from zephon_prep.reader import Dataset, DatasetInspector
samples = DatasetInspector(Dataset.from_path("a", sys.argv[1]))
samples[0]
workers = torch.utils.data.DataLoader(samples, 400, num_workers=1, multiprocessing_context={method!r}, timeout=30)
print(sum(len(batch["id"]) for batch in workers))
"""
    with FileServer(out) as server:
        assert subprocess.check_output([sys.executable, "-c", script, server.url], text=True) == "1200\n"
