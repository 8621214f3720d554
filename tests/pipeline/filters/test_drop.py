import gzip
import uuid
from compression import zstd

import pyarrow as pa
import pytest

from tests.support.datasets import hash_chunks, make_documents, read_stored_rows, run_cli, snapshot_files, write_shard
from tests.support.http_server import FileServer
from zephon_prep import PrepError, build, gc, reindex, rollback
from zephon_prep.pipeline.filters import drop_list
from zephon_prep.pipeline.filters.drop_list import DropList
from zephon_prep.pipeline.filters.value_sets import find_members
from zephon_prep.storage import Storage

VALUES = ["<urn:1>", "Müller, J.", "https://a.example/#top", "12"]
PLAIN = "\n".join(VALUES) + "\n"


def open_list(path, content):
    return DropList("id", str(write_shard(path, content)), Storage())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", PLAIN.encode()),
        ("a.txt", PLAIN.strip().replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", PLAIN.replace("\n", "\r").encode()),
        ("a.txt", PLAIN.encode("utf-16")),
        ("a.txt", PLAIN.replace("\n", " \u00a0\n\n \ufeff").encode()),
        ("a.txt", ("# takedowns\n" + PLAIN.replace("\n", "  # ticket 7\n")).encode()),
        ("a.txt", PLAIN.replace("ü", "u\u0308").encode()),
        ("a.txt.gz", gzip.compress(PLAIN.encode())),
        ("a.csv", "".join(f'"{value}"\n' for value in VALUES).encode()),
        ("a.csv", ("Title\nreason;ID\n" + "".join(f"spam;{value}\n" for value in VALUES)).encode()),
        ("a.txt", ("id,reason\n" + "".join(f'"{value}",spam\n' for value in VALUES)).encode()),
    ],
)
def test_lists_as_people_save_them(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(drop_list, "BLOCK_BYTES", 40)
    value_set = open_list(tmp_path / name, content).encode_values()
    assert find_members(value_set, VALUES).all()
    assert not find_members(value_set, ["", "1", "Müller", "spam", "https://a.example/"]).any()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"<!DOCTYPE html><p>Log in", "HTML, JSON or a binary file"),
        ("a.json", b'["a", "b"]', "HTML, JSON or a binary file"),
        ("a.jsonl", [{"id": 1}], "HTML, JSON or a binary file"),
        ("a.parquet", [{"id": 1}], "HTML, JSON or a binary file"),
        ("a.csv", b"1,spam\n", 'no header names one "id"'),
        ("a.txt", b"1\tspam\n", 'no header names one "id"'),
        ("a.txt", "Müller\n".encode("latin-1"), "utf-8 text is invalid"),
        ("a.txt", b"1\n" * 11, "limit of 10 lines"),
    ],
)
def test_invalid_lists(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(drop_list, "MAX_LINES", 10)
    with pytest.raises(PrepError, match=message):
        open_list(tmp_path / name, content)


def test_a_list_that_changes_after_its_digest_is_an_error(tmp_path):
    opened = open_list(tmp_path / "a.txt", b"")
    assert not find_members(opened.encode_values(), ["", "1"]).any()
    (tmp_path / "a.txt").write_text("1\n")
    with pytest.raises(PrepError, match="changed during the build"):
        opened.encode_values()


def test_values_of_any_type_and_depth_match_by_their_text(data, out, tmp_path):
    identifier = uuid.UUID(int=7)
    rows = [
        {"id": 2**60 + 1},
        {"id": 5},
        {"authors": [{"name": "Ann"}, {"name": "Bo"}]},
        {"mixed": 12},
        {"mixed": "twelve"},
        {"id": 2**60, "authors": [{"name": "Ann"}], "mixed": "012"},
    ]
    write_shard(data / "a.jsonl", [row | {"index": index} for index, row in enumerate(rows)])
    write_shard(data / "b.parquet", pa.table({"index": [6, 7], "key": pa.array([identifier.bytes, None], pa.uuid())}))
    path = write_shard(tmp_path / "list.txt", f"{2**60 + 1}\n5.0\nBo\n12\ntwelve\n{identifier}\n".encode())
    drop = dict.fromkeys(["id", "authors.name", "mixed", "key"], f"@{path}")
    assert build(data, out, drop=drop, columns="index").rows_removed == {"drop": 6}
    assert read_stored_rows(out) == [{"index": 5}, {"index": 7}]
    with pytest.raises(PrepError, match="holds objects"):
        build(data, tmp_path / "other", drop={"authors": f"@{path}"})
    with pytest.raises(PrepError, match='--drop names "ids", but no row has that field. Did you mean "id"'):
        build(data, tmp_path / "other", drop={"ids": f"@{path}"})


@pytest.mark.parametrize("options", [{}, {"dedup": "exact", "shuffle": 0, "val_fraction": 0.2}])
def test_no_file_holds_a_dropped_row_after_gc(data, out, tmp_path, options):
    pytest.importorskip("duckdb")
    rows = [row | {"id": f"row-{row['id']:04}", "score": row["id"]} for row in make_documents(60)]
    rows[3]["text"] = rows[2]["text"]
    write_shard(data / "a.jsonl", rows[:30])
    write_shard(data / "b.parquet", rows[30:])
    path = write_shard(tmp_path / "list.txt", b"")
    options = options | {"drop": {"id": f"@{path}"}, "where": "score > 0", "compression": "none"}

    def find_stored(values):
        files = [(path.suffix, content) for path, (_, content) in snapshot_files(out).items()]
        contents = b"".join(zstd.decompress(content) if suffix == ".zst" else content for suffix, content in files)
        return [value for value in values if value.encode() in contents]

    build(data, out, **options)
    dropped = [rows[index] for index in (0, 2, 3, 40)]  # a sample of --where, a duplicate with its match, a stored row
    values = [row[name] for row in dropped for name in ("id", "text")]
    assert find_stored(values) == values
    path.write_text("\n".join(row["id"] for row in dropped))
    assert reindex(out).rows_removed["drop"] == 4
    gc(out, keep=1)
    assert find_stored(values) == []
    build(data, tmp_path / "new", **options)
    split = "train" if "val_fraction" in options else ""
    assert hash_chunks(out / split) == hash_chunks(tmp_path / "new" / split)


def test_an_unchanged_list_is_not_hashed_again(data, out, tmp_path, monkeypatch):
    write_shard(data / "a.jsonl", make_documents(5))
    build(data, out, drop={"id": f"@{write_shard(tmp_path / 'list.txt', b'1')}"})
    monkeypatch.setattr(DropList, "encode_values", lambda self: pytest.fail("the list was hashed"))
    assert not reindex(out).published


def test_a_remote_list_is_stored_without_its_secret(data, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(5))
    write_shard(tmp_path / "lists" / "ids.txt", b"1\n3\n")
    with FileServer(tmp_path / "lists") as server:
        summary = build(data, out, drop={"id": f"@{server.url}/ids.txt?token=very-secret"})
        with pytest.raises(PrepError, match="cannot read the list") as error:
            build(data, out, drop={"id": f"@{server.url}/absent.txt?token=very-secret"})
    assert [row["id"] for row in read_stored_rows(out)] == [0, 2, 4]
    files = [(path.suffix, content) for path, (_, content) in snapshot_files(out).items()]
    stored = [zstd.decompress(content) if suffix == ".zst" else content for suffix, content in files]
    assert "very-secret" not in repr([summary, error.value, stored])


def test_a_second_list_for_one_field_is_an_error(data, out):
    result = run_cli("build", data, "--out", out, "--drop", "id=@a.txt", "--drop", "id=@b.txt")
    assert result.returncode == 2 and '--drop names "id" twice' in result.stderr


def test_omitting_one_of_two_lists_or_a_redaction_needs_rebuild(data, out, tmp_path):
    pytest.importorskip("duckdb")
    write_shard(data / "a.jsonl", make_documents(5))
    drop = dict.fromkeys(["id", "text"], f"@{write_shard(tmp_path / 'list.txt', b'1')}")
    redaction = {"text": "left(text, 3)"}
    build(data, out, drop=drop, set=redaction)
    with pytest.raises(PrepError, match=r"was built with --drop id=@\S+list\.txt\. .*--rebuild"):
        build(data, out, drop={"text": drop["text"]}, set=redaction)
    with pytest.raises(PrepError, match=r"was built with --set 'text=left\(text, 3\)'\. .*--rebuild"):
        build(data, out, drop=drop)


def test_an_emptied_list_does_not_restore_rows_by_default(data, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(5))
    build(data, out, drop={"id": f"@{write_shard(tmp_path / 'list.txt', b'1')}"})
    (tmp_path / "list.txt").write_text("")
    with pytest.raises(PrepError, match="is an empty file, but version 1 dropped rows"):
        reindex(out)
    assert reindex(out, allow_removed=True).rows == 5


def test_a_rollback_past_a_changed_list_gives_a_warning(data, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(5))
    build(data, out, drop={"id": f"@{write_shard(tmp_path / 'list.txt', b'1')}"})
    (tmp_path / "list.txt").write_text("1\n2\n")
    reindex(out)
    [warning] = rollback(out, 1).warnings
    assert "reindex --release" in warning
    assert reindex(out, release=True).rows == 3
    assert not rollback(out, 2).warnings
