"""Local file systems that are full or do not support flock."""

import errno
import fcntl
import os

import pytest

import zephon_prep
from tests.support.datasets import assert_rows, make_documents, read_with_zephon, write_shard
from zephon_prep.errors import PrepError
from zephon_prep.storage import Storage


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_build_without_flock_fails_before_conversion(data, out, monkeypatch, error_number):
    def fail_flock(file, operation):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with pytest.raises(PrepError, match="does not support flock"):
        zephon_prep.build(write_shard(data / "a.jsonl", make_documents(5)), out, workers=1)
    assert not [path for path in out.rglob("*") if path.is_file()]


def test_gc_fences_writers_and_deletes_on_full_disk(data, out, monkeypatch):
    def fsync_on_full_disk(descriptor):
        if os.fstat(descriptor).st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for rows in (make_documents(5), make_documents(9)):
        zephon_prep.build(write_shard(data / "a.jsonl", rows), out, workers=1)
    (out / ".zephon-prep.lock").unlink()
    os.utime(write_shard(out / "_prep/active/writer-othermachine-1-0", b""), (1, 1))
    index_url = str(out / "index.json")
    paused_writer_snapshot = Storage().read_snapshot(index_url)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_on_full_disk)
        assert zephon_prep.gc(out, keep=1).chunks_deleted == 1
    assert not Storage().compare_and_swap(index_url, b"{}", paused_writer_snapshot)
    assert_rows(read_with_zephon(out), rows)
