import gzip
import json
import shutil
import tarfile
from compression import zstd

import pyarrow as pa
import pyarrow.feather
import pytest

from tests.support.datasets import encode_jsonl, make_documents, read_stored_rows, write_shard
from zephon_prep import PrepError, UsageError, build, inspect, reindex
from zephon_prep.catalog.records import Rules
from zephon_prep.sources import content
from zephon_prep.sources.listing import list_shards
from zephon_prep.sources.shards import DEFAULT_RULES
from zephon_prep.storage import Storage

ROWS = make_documents(2)


def list_names(*sources):
    return [shard.name for shard in list_shards(list(map(str, sources)), Storage(), rules=DEFAULT_RULES).shards]


def write_parquet(path, rows=ROWS):
    write_shard(path.parent / "temporary.parquet", rows).rename(path)


def test_shards_are_recognized_by_content_and_codec_suffix(data, out):
    rows = make_documents(9)
    for index, name in enumerate(["0_athena", "1-part.c000", "2.parquet.gzip", "3.parquet.snappy"]):
        write_parquet(data / name, [rows[index]])
    write_shard(data / "4_wiki.en.gz", gzip.compress(encode_jsonl(rows[4:5])))
    write_shard(data / "5_RC_2020.01.zst", zstd.compress(encode_jsonl(rows[5:6])))
    write_shard(data / "6.jsonl.lz4", pa.compress(encode_jsonl(rows[6:7]), "lz4", asbytes=True))
    write_shard(data / "7_array", json.dumps(rows[7:], indent=1).encode())
    others = {"Makefile": b"all:\n", "empty": b"", "log.gz": gzip.compress(b"done"), "manifest": b'{"entries": []}'}
    for name, text in others.items():
        write_shard(data / name, text)
    assert set(build(data, out).skipped) == {f"{data}/{name}" for name in others}
    assert read_stored_rows(out) == rows and not reindex(out).published
    assert inspect(data).shards == 8


def test_a_truncated_shard_without_a_suffix_is_an_error(data, out):
    write_shard(data / "a.jsonl", ROWS)
    write_shard(data / "b.gz", gzip.compress(encode_jsonl(ROWS))[:40])
    with pytest.raises(PrepError, match=r"b.gz is truncated"):
        build(data, out)


def test_content_is_read_only_where_needed_and_for_a_sample(data, monkeypatch):
    calls = []
    monkeypatch.setattr(content, "_detect_format", lambda entry, *_: calls.append(entry) or "jsonl")
    for name in ("a.jsonl", "b.json", "c.parquet", "notes.txt", "README.md", "LICENSE"):
        write_shard(data / name, b"{}")
    assert len(list_names(data)) == 3 and [entry.url for entry in calls] == [str(data / "b.json")]
    (data / "b.json").unlink()
    calls.clear()
    for index in range(200):
        write_shard(data / f"part-{index}", b"{}")
    assert len(list_names(data)) == 202 and len(calls) <= content.MAX_SAMPLED_FILES


@pytest.mark.parametrize("shard", ["a.parquet", "a.json"])
@pytest.mark.parametrize("sidecar", ["metadata.json", "00_stats.json", "manifest.csv", "manifest.jsonl"])
def test_sidecars_are_not_rows(data, shard, sidecar):
    write_shard(data / sidecar, [{"num_rows": 2}])
    assert list_names(data) == [sidecar]
    write_shard(data / shard, ROWS)
    assert list_names(data) == list_names(*data.iterdir()) == [shard]


@pytest.mark.parametrize("name", ["stats.jsonl", "attributes/quality/a.jsonl", "meta/b.parquet"])
def test_different_tables_are_an_error(data, out, name):
    write_shard(data / "a.jsonl", ROWS)
    write_shard(data / name, [{"id": 1, "scores": [0.25, 0.5]}])
    with pytest.raises(PrepError, match=r"(?s)different tables.*--columns") as error:
        build(data, out)
    assert f'{name} has "scores"' in str(error.value) and '/a.jsonl has "text"' in str(error.value)
    assert build(data, out, columns=["id"]).rows == 3


def test_only_new_shards_cause_a_comparison_of_fields(data, out, monkeypatch):
    for index in range(20):
        write_shard(data / f"{index}/a.parquet", [{"text": "a long text", f"extra_{index % 2}": 1}])
    build(data, out)
    with monkeypatch.context() as patch:
        patch.delattr("zephon_prep.sources.field_check._measure_fields")
        assert not reindex(out).published
    write_shard(data / "7b/a.parquet", [{"action": [0.5]}])
    with pytest.raises(PrepError, match="different tables"):
        reindex(out)


@pytest.mark.parametrize("name", ["train.jsonl", "train.json"])
def test_one_path_in_two_formats_is_an_error(data, out, name):
    write_shard(data / name, ROWS)
    write_shard(data / "train.parquet", ROWS)
    for sources in (data, sorted(data.iterdir())):
        with pytest.raises(PrepError, match=rf"(?s)--format.*{name} and .*train.parquet"):
            build(sources, out)
        for format_name in ("parquet", "jsonl"):
            summary = build(sources, out, format=[format_name], rebuild=True, allow_removed=True)
            assert (summary.rows, list(summary.skipped.values())) == (2, ["not selected by --format"])


def test_an_unknown_format_name_has_a_suggestion(data, out):
    with pytest.raises(UsageError, match='Did you mean "parquet"'):
        build(data, out, format=["parqet"])


def test_an_update_reports_a_new_format_and_does_not_read_it(data, out):
    write_shard(data / "a.jsonl", ROWS)
    build(data, out)
    write_shard(data / "b.parquet", ROWS)
    summary = reindex(out)
    assert not summary.published and "--format" in summary.warnings[0] and "b.parquet" in summary.warnings[0]
    assert build(data, out, format=["jsonl", "parquet"]).rows == 4


def test_the_rules_of_format_1_report_other_files(data, out, monkeypatch):
    write_shard(data / "lang=de/a.jsonl", ROWS)
    write_shard(data / "b.csv", b"id,text\n1,a\n")
    with monkeypatch.context() as patch:
        patch.setattr("zephon_prep.pipeline.published_versions.CURRENT_RULES", Rules())
        build(data, out)
    assert "b.csv" in reindex(out).warnings[0] and read_stored_rows(out) == ROWS
    with pytest.raises(PrepError, match="--rebuild"):
        build(data, out, format=["csv"])


def test_an_unsupported_format_that_holds_rows_is_an_error(data, out):
    write_shard(data / "a.jsonl", ROWS)
    write_shard(data / "b.avro", b"Obj\x01")
    with pytest.raises(PrepError, match=r"(?s)--reader.*b.avro"):
        build(data, out)
    assert list(build(data, out, format=["jsonl"]).skipped) == [f"{data}/b.avro"]


@pytest.mark.parametrize(
    ("log", "shard", "title"),
    [
        ("_delta_log/0.json", "day=1/a.parquet", "Delta Lake"),
        (".hoodie/hoodie.properties", "day=1/a.parquet", "Hudi"),
        ("metadata/00001-0a1b.metadata.json", "data/day=1/a.parquet", "Iceberg"),
    ],
)
def test_tables_are_errors_unless_their_files_are_listed(data, log, shard, title):
    write_shard(data / "table" / log, b"{}")
    path = write_shard(data / "table" / shard, ROWS)
    write_shard(data / "other.parquet", ROWS)
    for source in (data, data / "table", path.parent, path.parent.parent, data / "**/*.parquet", path.parent / "*"):
        with pytest.raises(PrepError, match=f"/table is an? {title} table.*@list.txt"):
            list_names(source)
    with pytest.raises(PrepError, match=title):
        list_names(path, write_shard(path.with_name("b.parquet"), ROWS))
    assert list_names(data / "*.parquet") == ["other.parquet"]
    assert list_names(f"@{write_shard(data / 'list.txt', str(path).encode())}") == ["a.parquet"]


def test_the_rules_apply_in_a_bucket(data, out, bucket):
    storage = Storage()
    write_parquet(data / "part")
    for name in ("hive/n=1/part", "hive/_temporary/n=2/part", "delta/a.parquet", "iceberg/data/a.parquet"):
        storage.put(f"{bucket}/{name}", (data / "part").read_bytes())
    for name in ("hive/stats.json", "delta/_delta_log/0.json", "iceberg/metadata/v1.metadata.json"):
        storage.put(f"{bucket}/{name}", b"{}")
    build(f"{bucket}/hive", out)
    assert read_stored_rows(out) == [row | {"n": 1} for row in ROWS]
    for name, title in (("delta", "Delta Lake"), ("iceberg/data", "Iceberg")):
        with pytest.raises(PrepError, match=title):
            list_names(f"{bucket}/{name}")


def test_a_built_dataset_inside_a_source_is_not_read(data, out, tmp_path):
    write_shard(data / "a.jsonl", ROWS)
    build(data, out)
    shutil.copytree(out, data / "built")
    summary = build(data, tmp_path / "second")
    assert (summary.rows, summary.skipped[f"{data}/built/"]) == (2, "a built dataset")


def test_a_dataset_is_not_its_own_source(data, out):
    write_shard(data / "train.jsonl", ROWS)
    write_shard(data / "test.jsonl", ROWS)
    build(data, out)
    for source in (out, out / "train"):
        with pytest.raises(UsageError, match="Choose another directory for --out"):
            build(source, out)


@pytest.mark.parametrize(("shard", "stray"), [("part-0.json", "run_arguments.json"), ("part-0.jsonl", "DONE")])
def test_a_stray_object_beside_json_shards_is_an_error(data, out, shard, stray):
    write_shard(data / shard, ROWS)
    write_shard(data / stray, [{"seed": 1}])
    for sources in (data, sorted(data.iterdir())):
        with pytest.raises(PrepError, match=f"(?s)(different tables|one JSON object).*{stray}"):
            build(sources, out)


def test_files_have_partitions_and_splits_and_exclude_a_built_dataset(data, out):
    build(write_shard(data.parent / "a.jsonl", ROWS), data / "built")
    for name in ("train/label=0/1-of-3.png", "test/label=1/b.png"):
        write_shard(data / name, b"image")
    build(data, out, format=["files"])
    assert read_stored_rows(out / "test") == [{"path": "test/label=1/b.png", "bytes": b"image", "label": 1}]
    build(data / "test/label=1/b.png", out.parent / "named", format=["files"])
    assert read_stored_rows(out.parent / "named") == [{"path": "b.png", "bytes": b"image"}]


def test_a_reader_takes_every_file_but_metadata(data):
    for name in ("n=1/a.avro", "n=1/b.txt", "README.md", "_SUCCESS", "stats.json"):
        write_shard(data / name, b"content")
    rules = DEFAULT_RULES._replace(has_reader=True)
    for sources in ([data], [data / "n=1/a.avro", data / "n=1/b.txt"]):
        shards = list_shards(list(map(str, sources)), Storage(), rules=rules).shards
        assert [shard.format for shard in shards] == ["reader", "reader"]


def test_an_archive_beside_shards_is_an_error(data, out):
    with tarfile.open(data / "backup.tar.gz", "w:gz") as archive:
        archive.add(write_shard(data / "a.jsonl", ROWS), "a.jsonl")
    with pytest.raises(PrepError, match=r"(?s)different tables.*--format"):
        build(data, out)


def test_cache_files_of_datasets_are_not_shards(data):
    for name in ("squad-train.arrow", "cache-0123456789abcdef.arrow", "cache-0123456789abcdef_00000_of_00002.arrow"):
        pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), data / name)
    assert list_names(data) == list_names(data / "*.arrow") == list_names(*data.iterdir()) == ["squad-train.arrow"]


def test_format_selects_a_shard_that_has_the_name_of_a_sidecar(data, out):
    write_shard(data / "player_stats.jsonl", ROWS)
    write_shard(data / "stats.json", [{"rows": 2}])
    write_shard(data / "a.parquet", make_documents(1))
    assert build(data, out, format=["jsonl"]).rows == 2


def test_a_sidecar_beside_a_saved_dataset_is_skipped(data, out):
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk(data)
    write_shard(data / "stats.json", [{"rows": 2}])
    assert build(data, out).rows == 2


def test_built_datasets_below_a_source_are_all_read(data, out, tmp_path):
    build(write_shard(tmp_path / "a.jsonl", ROWS), data / "n=1")
    shutil.copytree(data / "n=1", data / "n=2")
    write_shard(data / "report.html", b"<html>")
    build(data, out)
    assert read_stored_rows(out) == [row | {"n": number} for number in (1, 2) for row in ROWS]
    shutil.copytree(data / "n=1", data / "other/train")
    with pytest.raises(PrepError, match="other/train is a built dataset 2 directories below"):
        reindex(out)


@pytest.mark.parametrize("shard_name", ["part-0.jsonl", "part-0.json", "part-0.parquet"])
def test_a_single_object_beside_shards_is_an_error(data, out, shard_name):
    paths = [write_shard(data / shard_name, ROWS), write_shard(data / "counts.json", [{"id": 2}])]
    for sources, options in ((data, {}), (paths, {}), (data, {"columns": ["id"]})):
        with pytest.raises(PrepError, match=r"one JSON object beside other shards(?s:.*)counts\.json"):
            build(sources, out, **options)


@pytest.mark.parametrize(("names", "first_rows"), [(("part-0", "part-1"), ROWS), (("alpha", "beta"), ROWS[:1])])
def test_a_single_object_is_a_row_in_a_series_or_among_others(data, out, names, first_rows):
    write_shard(data / f"{names[0]}.json", first_rows)
    write_shard(data / f"{names[1]}.json", ROWS[1:])
    build(data, out)
    assert read_stored_rows(out) == first_rows + ROWS[1:]
