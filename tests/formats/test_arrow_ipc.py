"""Arrow IPC files and streams, and directories from `save_to_disk`, as sources."""

import gzip
import json

import pyarrow as pa
import pytest

from tests.support.datasets import make_documents, read_stored_rows, write_shard
from tests.support.http_server import FileServer
from zephon_prep import PrepError, build

ROWS = make_documents(600)
TABLE = pa.Table.from_pylist(ROWS)


def encode_ipc(table, create_writer=pa.ipc.new_stream, batch_rows=250, **options):
    sink = pa.BufferOutputStream()
    with create_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, batch_rows)
    return sink.getvalue().to_pybytes()


STREAM, FILE = encode_ipc(TABLE), encode_ipc(TABLE, pa.ipc.new_file)


def write_saved_dataset(directory, shards, state=None):
    for name, rows in shards.items():
        write_shard(directory / name, encode_ipc(pa.Table.from_pylist(rows)))
    write_shard(directory / "dataset_info.json", b"{}")
    state = {"_data_files": [{"filename": name} for name in shards]} if state is None else state
    write_shard(directory / "state.json", json.dumps(state).encode())


def test_every_layout_gives_the_same_rows_locally_and_remotely(data, tmp_path):
    files = {
        "stream.arrow": STREAM,
        "file.arrow": FILE,
        "lz4.feather": encode_ipc(TABLE, pa.ipc.new_file, compression="lz4"),
        "dictionary.arrows": encode_ipc(TABLE.set_column(1, "text", TABLE["text"].dictionary_encode())),
        "gzip-stream.arrow.gz": gzip.compress(STREAM),
        "gzip-file.arrow.gz": gzip.compress(FILE),
        "bare.gz": gzip.compress(STREAM),
        "empty.arrow": encode_ipc(TABLE[:0]),
    }
    build([write_shard(data / name, content) for name, content in files.items()], tmp_path / "local")
    with FileServer(data) as server:
        build([f"{server.url}/{name}" for name in files], tmp_path / "remote")
    assert read_stored_rows(tmp_path / "local") == read_stored_rows(tmp_path / "remote") == ROWS * 7


def test_a_large_batch_is_sliced_selected_and_cast(data, out):
    table = pa.table({"id": range(70_000), "other": range(70_000)})
    path = write_shard(data / "a.arrow", encode_ipc(table, batch_rows=None))
    build(path, out, columns=["id"], cast={"id": "string"})
    assert read_stored_rows(out) == [{"id": str(index)} for index in range(70_000)]


INVALID_FILES = {
    "in-batch.arrow": (STREAM[:-100], "truncated or corrupt"),
    "between-batches.arrow": (STREAM[:-8], "no end-of-stream marker"),
    "no-footer.arrow": (FILE[:-20], "truncated or corrupt"),
    "no-footer.arrow.gz": (gzip.compress(FILE[:-20]), "footer is missing"),
    "two-streams.arrow": (STREAM * 2, "data after its Arrow stream"),
    "invalid-text.arrow": (STREAM.replace(ROWS[5]["text"][:8].encode(), b"\xff" * 8), "truncated or corrupt.*UTF8"),
    "empty.arrow": (b"", "it is empty"),
    "old.feather": (b"FEA1" + bytes(20), "Feather 1"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_an_invalid_file_fails_despite_max_bad_rows(data, out, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(PrepError, match=f"{name}.*{message}"):
        build(write_shard(data / name, content), out, max_bad_rows=1000)


def test_a_saved_dataset_follows_its_state(data, out):
    write_saved_dataset(data, {"b.arrow": ROWS[:2], "a.arrow": ROWS[2:4]})
    for name in ("cache-0123.arrow", "data-00000-of-00003.arrow"):
        write_shard(data / name, STREAM)
    build(data, out)
    assert read_stored_rows(out) == ROWS[:4]
    (data / "a.arrow").unlink()
    with pytest.raises(PrepError, match=r"state.json lists files that are missing(.|\n)*a.arrow"):
        build(data, out)


def test_nested_saved_datasets_with_an_empty_state_omit_caches(data, out):
    for name, rows in (("a", ROWS[:2]), ("b", ROWS[2:4])):
        write_saved_dataset(data / name, {"data-00000-of-00001.arrow": rows, "cache-0123.arrow": ROWS}, state={})
    build(data, out)
    assert read_stored_rows(out) == ROWS[:4]


def test_other_shards_beside_a_saved_dataset_need_a_choice(data, out):
    write_saved_dataset(data, {"a.arrow": ROWS[:2]})
    write_shard(data / "export.jsonl", ROWS)
    with pytest.raises(PrepError, match=r"--format arrow:\n.*export.jsonl"):
        build(data, out)
    build(data, out, format=["arrow"])
    assert read_stored_rows(out) == ROWS[:2]


def test_a_dataset_dict_gives_splits(data, out):
    datasets = pytest.importorskip("datasets")
    splits = {"train": ROWS[:10], "holdout": ROWS[10:14]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    saved.save_to_disk(data, num_shards={"train": 3, "holdout": 1})
    datasets.load_from_disk(data).map(lambda row: {"id": -1})  # writes cache files
    build(data, out)
    assert {name: read_stored_rows(out / name) for name in splits} == splits
