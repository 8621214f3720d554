import sys

import pyarrow as pa
import pytest

from tests.support.datasets import (
    hash_chunks,
    make_documents,
    read_stored_batches,
    read_stored_rows,
    run_cli,
    snapshot_files,
    write_shard,
)
from tests.support.tokens import make_prose, save_tokenizer, train_tokenizer
from zephon_prep import PrepError, build, inspect, reindex, submit
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.pipeline.filters import database
from zephon_prep.pipeline.sampling import estimate, filter_fields
from zephon_prep.storage import Storage

pytest.importorskip("duckdb")

ROWS = [row | {"score": row["id"] % 10, "note": f"note {row['id']}"} for row in make_documents(200)]


@pytest.fixture
def shards(data):
    write_shard(data / "a.jsonl", ROWS[:100])
    write_shard(data / "sub" / "b.parquet", ROWS[100:])
    return data


def test_filters_use_excluded_fields_and_are_repeated_by_reindex(shards, out):
    options = {
        "set": {"twice": "score * 2", "file": "_source", "id": "id + twice"},
        "where": ["high: twice >= 10", "note NOT LIKE '%9'"],
        "columns": "id,file",
    }
    summary = build(shards, out, **options)
    assert summary.rows_removed == {"high": 100, "note NOT LIKE '%9'": 20}
    expected = [
        {"id": row["id"] + 2 * row["score"], "file": "a.jsonl" if row["id"] < 100 else "sub/b.parquet"}
        for row in ROWS
        if 5 <= row["score"] < 9
    ]
    assert read_stored_rows(out) == expected
    assert inspect(out, removed=True).removed_samples["high"][0].row.values == {"id": 0, "file": "a.jsonl"}
    write_shard(shards / "z.jsonl", [{"id": 0, "score": 7, "note": ""}, {"id": 1}])
    assert reindex(out).rows_removed["high"] == 101
    assert read_stored_rows(out) == [*expected, {"id": 14, "file": "z.jsonl"}]


def test_other_fields_are_unchanged(data, out, tmp_path):
    table = pa.table(
        {
            "id": [0, 1, 2],
            "time": pa.array([1, 2, None], pa.timestamp("ns", "Asia/Tokyo")),
            "wide": pa.array([1, 2, 3], pa.decimal256(50, 0)),
            "json": pa.array(['{"a": 1.10}', "2", None], pa.json_()),
        }
    )
    write_shard(data / "a.parquet", table)
    build(data, tmp_path / "plain")
    build(data, out, where="id != 1", set={"copy": "time"})
    [plain], [actual] = read_stored_batches(tmp_path / "plain"), read_stored_batches(out)
    assert actual.drop_columns("copy").equals(plain.take([0, 2]))
    assert actual["copy"].equals(actual["time"])


def test_a_field_may_be_absent_null_or_of_another_numeric_type_in_some_shards(data, out):
    write_shard(data / "a.jsonl", [{"other": 0}])
    write_shard(data / "b.jsonl", [{"n": None, "meta": None}, {"n": 1, "meta": {"x": 1}}])
    write_shard(data / "c.jsonl", [{"n": 1.5, "meta": {"lang": "en"}}, {"n": 9, "meta": {"lang": "de"}}])
    assignments = {"a": "n + 1", "b": "coalesce(n, 0.5)"}
    build(data, out, set=assignments, where="meta.lang IS DISTINCT FROM 'de'", columns="a,b")
    assert [tuple(row.values()) for row in read_stored_rows(out)] == [(None, 0.5), (None, 0.5), (2, 1), (2.5, 1.5)]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("scroe > 1", 'names "scroe", but no row has that field. Did you mean "score"'),
        ("SCORE IS NULL", 'names "SCORE", but no row has that field. Did you mean "score"'),
        ("meta.yaer > 1", 'names "meta.yaer", but no row has that field. Did you mean "meta.year"'),
    ],
)
def test_an_unknown_field_is_an_error_before_any_chunk_is_written(data, out, sql, message):
    for name in ("a.jsonl", "b.parquet"):
        write_shard(data / name, [{"text": "a", "score": 1, "meta": {"year": 1}}])
    with pytest.raises(PrepError, match=message):
        build(data, out, where=sql, columns="text")
    assert not list(out.rglob("*.bin"))


def test_a_field_that_the_sample_lacks_is_checked_after_the_conversion(shards, out, monkeypatch, caplog):
    write_shard(shards / "z.jsonl", [ROWS[0] | {"rare": True}])
    monkeypatch.setattr(filter_fields, "select_parts", lambda parts: parts[:1])
    with pytest.raises(PrepError, match='"notes", but no row has that field. Did you mean "note"'):
        build(shards, out, where="notes IS NULL")
    assert "no sampled row has that field" in caplog.text
    assert build(shards, out, where="rare IS NULL").rows == 200


def test_removing_every_row_is_an_error(shards, out):
    with pytest.raises(PrepError, match='all 200 rows were removed:\n  "none": 200'):
        build(shards, out, where="none: score > 10")


def test_partition_columns_can_be_filtered_and_excluded(data, out):
    for year in (2020, 2021):
        write_shard(data / f"year={year}" / "a.parquet", [{"id": year}])
    build(data, out, where="year > 2020", columns="id")
    assert read_stored_rows(out) == [{"id": 2021}]


def test_filters_move_no_row_between_splits(shards, out, tmp_path):
    build(shards, tmp_path / "plain", val_fraction=0.3)
    summary = build(shards, out, val_fraction=0.3, set={"text": "upper(text)"}, where="low: score < 5", columns="id")
    assert summary.rows_removed == {"low": 100}
    for split in ("train", "val"):
        expected = [{"id": row["id"]} for row in read_stored_rows(tmp_path / "plain" / split) if row["score"] < 5]
        assert read_stored_rows(out / split) == expected


def test_tokens_of_a_computed_text_without_its_nulls(data, out, tmp_path):
    texts = [row["text"] for row in make_prose(20)]
    options = {"tokenizer": save_tokenizer(train_tokenizer(), tmp_path / "tokenizer"), "block_size": 16}
    write_shard(data / "a.jsonl", [{"body": text} for text in [None, *texts]])
    write_shard(tmp_path / "expected" / "a.jsonl", [{"text": text.lower()} for text in texts])
    summary = build(data, out, set={"text": "lower(body)"}, where="null: text IS NOT NULL", **options)
    build(tmp_path / "expected", tmp_path / "plain", **options)
    assert summary.rows_removed == {"null": 1}
    assert [digest for _, digest in hash_chunks(out)] == [digest for _, digest in hash_chunks(tmp_path / "plain")]


def test_a_dry_run_reports_each_share_and_writes_nothing(shards, out, tmp_path):
    path = write_shard(tmp_path / "list.txt", "\n".join(map(str, range(20))).encode())
    result = run_cli("build", shards, "--out", out, "--where", "high: score > 4", "--drop", f"id=@{path}", "--dry-run")
    assert "about 55.0%, by a sample of 200 rows:\n   10.0%  drop\n   45.0%  high\n" in result.stdout
    assert snapshot_files(tmp_path).keys() == {path, *snapshot_files(shards)}


def test_a_dry_run_weights_a_bounded_sample_by_shard_size(data, out, monkeypatch):
    write_shard(data / "a.jsonl", [{"text": "a" * 1000, "meta": {f"key{index % 2}": 1}} for index in range(9000)])
    write_shard(data / "b.jsonl", [{"text": "b" * 1000}] * 1000)
    monkeypatch.setattr(estimate, "SAMPLE_BYTES", 1000)
    summary = build(data, out, where="is_a: text LIKE 'a%'", dry_run=True)
    assert 1000 < summary.rows_sampled < 5000
    assert summary.estimated_removals == {"is_a": pytest.approx(0.1, abs=0.02)}


def test_only_sql_needs_the_extra(shards, out, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    database._open_database.cache_clear()
    with pytest.raises(PrepError, match=r"zephon-prep\[sql\]"):
        build(shards, out, where="score > 1")
    assert build(shards, out, drop={"id": f"@{write_shard(tmp_path / 'list.txt', b'1')}"}).rows == 199


def test_a_submitted_job_equals_a_local_build(ray_head, shards, out, tmp_path):
    options = {
        "set": {"words": "word_count(note)", "total": "words + score"},
        "where": {"high": "total > 6"},
        "drop": {"id": f"@{write_shard(tmp_path / 'list.txt', b'7')}"},
    }
    result = submit("build", {"sources": shards, "out": out, **options}, address=ray_head.dashboard).result
    assert (result["engine"], result["rows_removed"]) == ("ray", {"drop": 1, "high": 100})
    build(shards, tmp_path / "local", **options)
    assert hash_chunks(out) == hash_chunks(tmp_path / "local")


def test_small_shards_share_a_query_but_keep_their_names_counts_and_errors(data, out):
    for index in range(6):
        write_shard(data / f"{index}.jsonl", [{"value": str(index)}] * (index + 1))
    build(data, out, where="odd: value::INT % 2 = 1", set={"file": "_source"})
    expected = [{"value": str(index), "file": f"{index}.jsonl"} for index in (1, 3, 5) for _ in range(index + 1)]
    assert read_stored_rows(out) == expected
    parts = DatasetDirectory(str(out), Storage()).read_head().version.receipts[0].parts
    assert [part.removed.get("odd", 0) for part in parts] == [1, 0, 3, 0, 5, 0]
    write_shard(data / "4.jsonl", [{"value": "four"}] * 5)
    with pytest.raises(PrepError, match="failed on .*4.jsonl"):
        reindex(out)
