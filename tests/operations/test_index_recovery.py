import re
import shutil

import numpy as np
import pytest

from tests.support.datasets import assert_both_read, make_documents, read_index, write_shard
from zephon_prep import PrepError, build, index
from zephon_prep.storage import Storage

ROWS = make_documents(900)


def test_a_lost_index_is_restored_to_the_last_published_version(data, out, monkeypatch):
    for number in range(2):
        write_shard(data / f"{number}.jsonl", ROWS[number * 300 :][:300])
        build(data, out)
    published = read_index(out)
    write_shard(data / "2.jsonl", ROWS[600:])

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Storage, "compare_and_swap", interrupt)
        build(data, out)
    assert not index(out).published
    (out / "index.json").unlink()
    summary = index(out)
    assert all(read_index(out)[key] == published[key] for key in ("zephon_prep", "config", "chunks"))
    assert_both_read(out, ROWS[:600])

    (out / "index.json").unlink()
    assert index(out, restore=re.search(r"(\w+): version 3", summary.warnings[0])[1]).rows == 900
    assert not build(data, out).published


def test_missing_chunks_and_records_are_named(data, out):
    write_shard(data / "a.jsonl", ROWS)
    build(data, out, chunk_size="50kB")
    chunk = read_index(out)["chunks"][1]["filename"]
    (out / "index.json").unlink()
    (out / chunk).unlink()
    with pytest.raises(PrepError, match=chunk):
        index(out)
    shutil.rmtree(out / "_prep")
    with pytest.raises(PrepError, match="_prep/versions/"):
        index(out)
    assert not (out / "index.json").exists()


def write_litdata_chunks(out, rows, **settings):
    from litdata.streaming.writer import BinaryWriter

    out.mkdir()
    writer = BinaryWriter(str(out), chunk_size=70, **settings)
    for number, row in enumerate(rows):
        writer[number] = row
    writer.done()
    writer.merge()
    published = read_index(out)
    (out / "index.json").unlink()
    return published


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_an_index_is_created_from_litdatas_arrow_chunks(out, compression):
    rows = [row | {"tags": ["a", "b"]} for row in ROWS]
    published = write_litdata_chunks(out, rows, compression=compression)
    assert index(out).rows == 900
    assert read_index(out)["chunks"] == published["chunks"]
    assert read_index(out)["config"]["ipc_compression"] == published["config"]["ipc_compression"]
    assert_both_read(out, rows)
    (out / "chunk-0-4.bin").unlink()
    with pytest.raises(PrepError, match="chunk-0-4"):
        index(out, force=True)


def test_an_index_cannot_be_created_from_other_layouts(out):
    write_litdata_chunks(out, [np.arange(5)] * 3)
    with pytest.raises(PrepError, match="data_format"):
        index(out)
