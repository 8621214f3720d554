import shutil

import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from tests.support.datasets import hash_chunks, make_documents, read_stored_rows, write_shard
from zephon_prep import PrepError, build, reindex, verify
from zephon_prep.reader import Dataset, DatasetInspector


def write_partitions(data, *directories, suffix="jsonl"):
    for directory in directories:
        write_shard(data / directory / f"part.{suffix}", [{"text": directory}])


def read_column(out, name):
    return [row[name] for row in read_stored_rows(out)]


@pytest.mark.parametrize("file_format", ["parquet", "csv", "arrow"])
def test_partitions_that_pyarrow_wrote_become_columns(data, out, file_format):
    values = [("de", 0), ("a/b c=ü%", -1), (None, 7), ("en", None)]
    rows = [{"text": f"row {lang}", "lang": lang, "label": label} for lang, label in values]
    partitioning = {"partitioning": ["lang", "label"], "partitioning_flavor": "hive"}
    ds.write_dataset(pa.Table.from_pylist(rows), data, format=file_format, **partitioning)
    build(data, out)
    assert sorted(read_stored_rows(out), key=str) == sorted(rows, key=str)
    assert not reindex(out).published


@pytest.mark.parametrize("text", ["007", "1.0", "+1", "-0", str(2**63), "", "why?"])
def test_only_plain_integers_are_int64(data, out, text):
    write_partitions(data, "key=1", f"key={text}")
    build(data, out)
    assert set(read_column(out, "key")) == {"1", text}


def test_only_directories_below_the_source_count(data, tmp_path):
    write_partitions(data, "run=1/lang=de", "run=1/lang=en")
    build(data / "run=1" / "*" / "*.jsonl", tmp_path / "glob")
    assert read_stored_rows(tmp_path / "glob")[0] == {"text": "run=1/lang=de", "lang": "de"}


@pytest.mark.parametrize("pattern", ["*", "*/*", "*/*/*.jsonl"])
def test_an_expanded_pattern_gives_the_columns_below_its_common_directory(data, out, pattern):
    write_partitions(data, "run=1/lang=de/n=1", "run=1/lang=en/n=2")
    build(sorted((data / "run=1").glob(pattern)), out)
    assert read_stored_rows(out) == [
        {"text": "run=1/lang=de/n=1", "lang": "de", "n": 1},
        {"text": "run=1/lang=en/n=2", "lang": "en", "n": 2},
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"columns": ["text"]}, {"text": "day=07/n=1"}),
        ({"columns": ["n"]}, {"n": 1}),
        ({"columns": ["day", "n"], "cast": {"day": "int8", "n": "string"}}, {"day": 7, "n": "1"}),
        ({"transform": lambda batch: batch.select(["day"])}, {"day": "07"}),
    ],
)
def test_partition_columns_are_selected_cast_and_transformed(data, out, suffix, options, expected):
    write_partitions(data, "day=07/n=1", suffix=suffix)
    build(data, out, **options)
    assert read_stored_rows(out) == [expected]


def test_a_failed_cast_names_the_shard(data, out):
    write_partitions(data, "lang=de")
    with pytest.raises(PrepError, match=r"lang=de/part.jsonl.*cannot be cast to int8"):
        build(data, out, cast={"lang": "int8"})


def test_a_partition_is_a_val_key(data, out):
    for user in range(12):
        write_shard(data / f"user={user}/part.jsonl", make_documents(3, 3 * user))
    build(data, out, val_fraction=0.5, val_key="user", columns=["id"])
    train, val = ({row["id"] // 3 for row in read_stored_rows(out / split)} for split in ("train", "val"))
    assert train and val and not train & val and list(read_stored_rows(out / "val")[0]) == ["id"]


def test_a_stored_column_must_equal_the_path(data, out):
    write_shard(data / "month=01/a.parquet", [{"month": 1, "text": "a"}])
    build(data, out)
    assert read_stored_rows(out) == [{"month": 1, "text": "a"}]
    write_shard(data / "month=02/a.parquet", [{"month": 2, "text": "b"}, {"month": 3, "text": "c"}])
    with pytest.raises(PrepError, match=r'month=02/a.parquet has a column "month" with other values'):
        reindex(out)


@pytest.mark.parametrize(
    ("other", "message"), [("n=1", "does not.*--columns"), (".", "does not"), ("lang=en/lang=de", "twice")]
)
def test_shards_need_the_same_keys(data, out, other, message):
    write_partitions(data, "lang=de", other)
    with pytest.raises(PrepError, match=message):
        build(data, out)


def test_an_update_keeps_the_columns_and_their_types(data, out):
    write_partitions(data, "n=1/tag=a")
    build(data, out)
    write_partitions(data, "n=2/tag=5")
    shutil.rmtree(data / "n=1")
    reindex(out, allow_removed=True)
    assert read_column(out, "tag") == ["5"]
    write_partitions(data, "n=x/tag=5")
    with pytest.raises(PrepError, match=r"published as int64.*--rebuild"):
        reindex(out)
    build(data, out, rebuild=True)
    assert read_column(out, "n") == ["2", "x"]
    shutil.rmtree(data)
    write_partitions(data, "plain")
    with pytest.raises(PrepError, match=r"partition columns \[n, tag\].*--rebuild"):
        reindex(out, allow_removed=True)


def test_a_partitioned_chunk_is_repaired(data, out):
    write_partitions(data, "n=1", "n=2")
    build(data, out)
    chunks = hash_chunks(out)
    (out / chunks[0][0]).write_bytes(b"corrupt")
    verify(out, repair=True)
    assert hash_chunks(out) == chunks


def test_irregular_fields_survive(data, out):
    write_shard(data / "n=1/a.jsonl", [{"value": "a"}, {"value": [1]}])
    build(data, out)
    with DatasetInspector(Dataset.from_path("test", out)) as rows:
        assert [rows[0], rows[1]] == [{"value": "a", "n": 1}, {"value": [1], "n": 1}]
