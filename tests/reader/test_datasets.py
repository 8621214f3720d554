"""Opening built datasets, their versions, and directories of raw shards."""

import gzip
import json
import pickle
import shutil
import subprocess
import sys
from datetime import datetime
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reader.writers import join_batches, make_numbered_dataset, make_rank_loaders, read_all_rows, rewrite_index
from tests.support.datasets import (
    encode_jsonl,
    make_documents,
    read_index,
    read_with_zephon,
    run_json,
    snapshot_files,
    write_shard,
)
from zephon_prep import PrepError, build
from zephon_prep.reader import Dataset, DatasetInspector, Loader
from zephon_prep.reader.io import parquet
from zephon_prep.reader.order import pieces


@pytest.mark.parametrize("name", ["late.jsonl", "late.parquet", "more/b.jsonl", "more/deeper/b.parquet"])
def test_an_index_that_omits_a_shard_is_rejected(data, name):
    write_shard(data / "a.jsonl", make_documents(3))
    run_json("index", data)
    write_shard(data / name, make_documents(3))
    with pytest.raises(PrepError, match=f"(?s){name}.*allow_unlisted=True"):
        Dataset.from_path("raw", data)
    assert len(Dataset.from_path("raw", data, allow_unlisted=True)) == 3


def test_metadata_hidden_files_and_an_excluded_format_are_not_omitted_shards(data):
    for name in ("a.jsonl", "a.parquet", "config.json", "notes/stats.json", "_temporary/b.jsonl"):
        write_shard(data / name, make_documents(3) if name == "a.parquet" else encode_jsonl(make_documents(3)))
    run_json("index", data, "--format", "jsonl")
    assert len(Dataset.from_path("raw", data, "jsonl")) == 3


def test_a_scan_rejects_shards_in_subdirectories(data):
    write_shard(data / "a.jsonl", make_documents(3))
    write_shard(data / "more" / "b.jsonl", make_documents(3))
    with pytest.raises(PrepError, match=r"(?s)more.*allow_unlisted=True"):
        Dataset.from_path("raw", data)
    assert len(Dataset.from_path("raw", data, allow_unlisted=True)) == 3


def test_an_evaluation_starts_at_the_first_row_even_after_a_peek():
    loader = Loader(Dataset.from_dict("val", {0: make_documents(5)}), 2, shuffle=False, drop_last=False)
    next(iter(loader))
    assert list(chain(*loader)) == make_documents(5)


def test_a_built_dataset_conforms_to_its_union_schema_even_as_a_bare_copy(data, out):
    write_shard(data / "a.jsonl", [{"id": number, "meta": {"a": 1}} for number in range(600)])
    write_shard(data / "b.parquet", [{"id": 0.5, "meta": {"b": "x"}, "new": [1]}] * 600)
    build(data, out, chunk_size="4kB", cast={"meta": "struct"}, workers=1, quiet=True)
    shutil.rmtree(out / "_prep")
    before, dataset = snapshot_files(out), Dataset.from_path("mixed", out)
    assert (len(dataset), dataset.schema.names, dataset.version) == (1200, ["id", "meta", "new"], 1)
    assert dataset.counts().tolist() == [chunk["chunk_size"] for chunk in read_index(out)["chunks"]]
    rows = read_all_rows(dataset)
    assert rows[7] == {"id": 7.0, "meta": {"a": 1, "b": None}, "new": None}
    assert rows[-1] == {"id": 0.5, "meta": {"a": None, "b": "x"}, "new": [1]}
    assert {batch.schema for batch in Loader(dataset, 50, batch_format="arrow")} == {dataset.schema}
    assert read_all_rows(dataset, columns=["new"]) == [{"new": row["new"]} for row in rows]
    assert snapshot_files(out) == before


def test_versions_are_pinned_named_and_reopened(data, out):
    write_shard(data / "a.jsonl", make_documents(50))
    build(data, out, workers=1, quiet=True)
    first = Dataset.from_path("web", out)
    old_files = [path for path in snapshot_files(out) if path.suffix in (".bin", ".zst")]
    write_shard(data / "a.jsonl", make_documents(60, 100))
    build(data, out, workers=1, quiet=True)
    assert read_all_rows(pickle.loads(pickle.dumps(first))) == make_documents(50)
    state = Loader(first, 10).state_dict()
    with pytest.raises(PrepError, match=r'was version 1, .* is now version 2, .*from_path\("web", path, version=1\)'):
        Loader(Dataset.from_path("web", out), 10).load_state_dict(state)
    reopened = Dataset.from_path("web", out, version=1)
    assert Loader(reopened, 10).state_dict() == state and read_all_rows(reopened) == make_documents(50)
    with pytest.raises(PrepError, match="no version 3; its latest is 2"):
        Dataset.from_path("web", out, version=3)
    for path in sorted(old_files, key=lambda path: path.suffix):  # the chunks first, then the version's record
        path.unlink()
        with pytest.raises(PrepError, match=r"version 1 .* was removed by `zephon-prep gc`"):
            Dataset.from_path("web", out, version=1)


def test_the_index_alone_describes_a_dataset(out):
    make_numbered_dataset(out, [3, 4])
    for chunk in out.glob("*.bin"):
        chunk.unlink()
    dataset = Dataset.from_path("bare", out / "index.json")
    assert (len(dataset), dataset.ids().tolist(), dataset.schema.names) == (7, [0, 1], ["id", "text", "label"])


def test_a_directory_without_a_dataset_reports_its_contents(out):
    with pytest.raises(PrepError, match="there is no dataset at"):
        Dataset.from_path("none", out)
    for split in ("train", "val"):
        make_numbered_dataset(out / split, [2])
    with pytest.raises(PrepError, match="holds the splits train, val"):
        Dataset.from_path("splits", out)
    with pytest.raises(PrepError, match="lists litdata shards"):
        Dataset.from_path("wrong", out / "val", fmt="parquet")
    (out / "val" / "index.json").unlink()
    with pytest.raises(PrepError, match=r"chunks but no index.json"):
        Dataset.from_path("lost", out / "val")


def index_raw_shards(directory, format_name, indexer):
    if indexer == "zephon":
        subprocess.run(
            [sys.executable, "-m", "zephon.build_index", format_name, directory], check=True, capture_output=True
        )
    elif indexer == "litdata":  # as index_parquet_dataset writes it
        sizes = {
            path.name: (path.stat().st_size, pq.read_metadata(path).num_rows) for path in sorted(directory.iterdir())
        }
        chunks = [{"filename": name, "chunk_bytes": size, "chunk_size": rows} for name, (size, rows) in sizes.items()]
        rewrite_index(
            directory, {"chunks": chunks, "config": {"item_loader": "ParquetLoader", "data_format": ["int64"]}}
        )


@pytest.mark.parametrize(
    ("format_name", "indexer"),
    [("parquet", "zephon"), ("parquet", "litdata"), ("parquet", "scan"), ("jsonl", "zephon"), ("jsonl", "scan")],
)
def test_raw_directories(data, caplog, format_name, indexer):
    rows = make_documents(2400)
    write_shard(data / f"part-10.{format_name}", rows[:1100])
    if format_name == "jsonl":
        write_shard(
            data / "part-11.jsonl.gz",
            gzip.compress(encode_jsonl(rows[1100:1200]) + b"\n \n" + encode_jsonl(rows[1200:1300])[:-1]),
        )
    else:
        write_shard(data / "part-11.parquet", rows[1100:1300])
    write_shard(data / f"part-9.{format_name}", rows[1300:])
    index_raw_shards(data, format_name, indexer)
    before, dataset = snapshot_files(data), Dataset.from_path("raw", data)
    assert ("zephon-prep index" in caplog.text) == (indexer == "scan")
    assert (dataset.format, dataset.counts().tolist(), dataset.schema.names) == (
        format_name,
        [1100, 200, 1100],
        ["id", "text"],
    )
    assert read_all_rows(dataset) == rows
    shuffled = join_batches(make_rank_loaders(dataset, 24, 3, columns=["id"]))
    assert shuffled == join_batches(make_rank_loaders(dataset, 24, 1, columns=["id"]))
    assert sorted(row["id"] for row in chain(*shuffled)) == list(range(2400))
    assert DatasetInspector(dataset).read_many(2, [1099, 0, 600]) == [rows[2399], rows[1300], rows[1900]]
    assert snapshot_files(data) == before
    assert indexer == "litdata" or read_with_zephon(data) == rows


def test_jsonl_rows_are_exactly_their_lines(data):
    lines = [b'{"big": 123456789012345678901234567890, "when": "2020-01-01"}', b'{"x": Infinity}', b'{"x": "\\u2028"}']
    shard = write_shard(data / "a.jsonl", b"\n".join([*lines, b"", b"[1]"]))
    with DatasetInspector(Dataset.from_path("one", shard)) as inspector:
        assert inspector.read_many(0, range(3)) == list(map(json.loads, lines))
        with pytest.raises(PrepError, match=r"a.jsonl \(line 5\): the line holds a list"):
            inspector[3]


def test_int96_timestamps_beyond_nanoseconds_keep_their_value(data):
    table = pa.table({"when": [datetime(9999, 12, 31), datetime(1500, 1, 1)]})
    pq.write_table(table, data / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_all_rows(Dataset.from_path("spark", data)) == table.to_pylist()


def test_a_large_row_group_is_decoded_once(data, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_UNSPLIT_GROUP_BYTES", 1000)
    decoded, decode = [], parquet._ParquetReader._decode_group
    monkeypatch.setattr(parquet._ParquetReader, "_decode_group", lambda *args: decoded.append(args[1]) or decode(*args))
    table = pa.table({"id": range(30_000), "kind": pa.array(["a", "b", "c"] * 10_000).dictionary_encode()})
    pq.write_table(table, data / "a.parquet", row_group_size=15_000)
    rows = list(chain(*Loader(Dataset.from_path("large", data), 100)))
    assert sorted(rows, key=lambda row: row["id"]) == table.to_pylist()
    assert sorted(decoded) == [0, 1]


@pytest.mark.parametrize("columns", [None, ["text"], ["label", "text"], ["id"]])
def test_the_inspector_reads_any_row(out, columns):
    dataset = make_numbered_dataset(out, [600, 1, 300], length=100)
    rows = read_all_rows(dataset, columns=columns)
    for index in (0, 255, 256, 599, 600, 900):
        with DatasetInspector(dataset, columns=columns) as inspector:
            assert inspector[index] == inspector[index] == inspector[index - 901] == rows[index]
    with DatasetInspector(dataset, columns=columns) as inspector:
        assert list(inspector) == rows
        assert inspector.read(shard_id=2, sample_index=5) == rows[606]
        assert inspector.read_many(0, [599, 3, 3]) == [rows[599], rows[3], rows[3]]
        for shard, index in ((3, 0), (1, 1), (1, -1)):
            with pytest.raises(IndexError, match="there is no"):
                inspector.read(shard, index)


def test_single_rows_with_nulls_nesting_and_empty_text(data, out):
    rows = [
        {"none": None, "meta": {"tags": ["t"] * (n % 3)}, "text": "x" * (n % 2 * n), "gaps": None if n % 3 else "g" * n}
        for n in range(700)
    ]
    build(write_shard(data / "a.jsonl", rows), out, workers=1, quiet=True)
    for columns in (["none", "meta", "text"], ["gaps"], None):
        for index in (0, 1, 300, 699):
            row = DatasetInspector(Dataset.from_path("a", out), columns=columns)[index]
            assert row == {name: rows[index][name] for name in columns or rows[0]}


def test_from_dict_keeps_shard_ids_and_returns_copies():
    dataset = Dataset.from_dict("small", {7: [{"a": [1]}], 3: [{"a": [2]}, {"a": [3]}]})
    assert (dataset.ids().tolist(), dataset.counts().tolist()) == ([3, 7], [2, 1])
    with DatasetInspector(dataset) as inspector:
        inspector.read(7, 0)["a"].clear()
        assert inspector[2] == {"a": [1]}


def test_a_raw_shard_that_is_rewritten_is_not_served(data):
    write_shard(data / "a.jsonl", [{"label": 1}])
    run_json("index", data)
    dataset = Dataset.from_path("raw", data)
    write_shard(data / "a.jsonl", [{"label": 2}])
    with pytest.raises(PrepError, match="changed"):
        list(Loader(dataset, 1))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_columns_of_raw_shards_are_searched_for_beyond_the_first(data, suffix):
    write_shard(data / f"0.{suffix}", [{"id": 0}])
    write_shard(data / f"1.{suffix}", [{"id": 1, "late": "x"}])
    dataset = Dataset.from_path("raw", data)
    assert list(Loader(dataset, 2, shuffle=False, columns=["late"])) == [[{"late": None}, {"late": "x"}]]
    with pytest.raises(PrepError, match='Did you mean "late"'):
        Loader(dataset, 2, columns=["latte"])


def test_an_unknown_column_is_rejected_in_rows_without_a_schema(data):
    dataset = Dataset.from_path("raw", write_shard(data / "a.jsonl", [{"label": 1}, {"label": "one"}]))
    with pytest.raises(PrepError, match='Did you mean "label"'):
        Loader(dataset, 2, columns=["lable"])


def test_searching_for_columns_uses_the_loaders_own_cache(data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))
    dataset = Dataset.from_path("raw", write_shard(data / "a.jsonl.gz", gzip.compress(encode_jsonl(make_documents(2)))))
    Loader(dataset, 2, columns=["id"], cache_dir=tmp_path / "own")
    assert list((tmp_path / "own").glob("*.cached")) and not (tmp_path / "default").exists()
