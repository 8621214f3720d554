"""Files that are one row each."""

import random

import pytest

import zephon_prep
from tests.support.datasets import assert_rows, hash_chunks, write_shard
from tests.support.readers import read_with_loader
from zephon_prep.errors import PrepError

FILES = {"_a.jpg": b"\xff\xd8a", "cats/b.png": b"", "cats/c.json": b"[1]"}


def write_files(directory, files=FILES):
    for name, content in files.items():
        write_shard(directory / name, content)


def test_each_file_is_a_row(data, out):
    write_files(data, FILES | {".DS_Store": b"x", "README.md": b"x"})
    zephon_prep.build(data, out, format="files")
    assert read_with_loader(out) == [{"path": name, "bytes": content} for name, content in FILES.items()]
    write_shard(data / "d.wav", b"d")
    zephon_prep.reindex(out)
    assert read_with_loader(out)[-1] == {"path": "d.wav", "bytes": b"d"}


def test_jsonl_metadata_is_joined_without_an_option(data, out):
    write_files(data)
    values = [{"box": [1, 2]}, {"mask": "x"}, {"box": [float("inf")]}]
    metadata = [{"file_name": name, "objects": value} for name, value in zip(FILES, values, strict=True)]
    write_shard(data / "metadata.jsonl", metadata[::-1])
    zephon_prep.build(data, out)
    expected = [{"path": row["file_name"], "bytes": FILES[row["file_name"]], **row} for row in metadata]
    assert read_with_loader(out) == expected


def test_csv_metadata_in_split_directories(data, out):
    for split in ("train", "test"):
        write_files(data / split, {"a.jpg": split.encode(), "metadata.csv": b"file_name,label,code\n./a.jpg,3,007\n"})
    zephon_prep.build(data, out)
    for split in ("train", "test"):
        row = {"path": f"{split}/a.jpg", "bytes": split.encode(), "file_name": "./a.jpg", "label": 3, "code": "007"}
        assert read_with_loader(out / split) == [row]


def test_glob_keeps_the_metadata_of_its_files(data, out):
    write_files(data)
    write_shard(data / "metadata.jsonl", [{"file_name": name, "label": len(name)} for name in FILES])
    zephon_prep.build(f"{data}/cats/*.png", out / "below", format="files")
    zephon_prep.build(f"{data}/**/*.png", out / "beside", format="files")
    assert_rows(read_with_loader(out / "below"), [{"path": "b.png", "bytes": b""}])
    assert [(row["path"], row["label"]) for row in read_with_loader(out / "beside")] == [("cats/b.png", 10)]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ([{"file_name": "a.jpg"}], "has no row for 1 file"),
        ([{"file_name": name} for name in ("a.jpg", "b.jpg", "../c.jpg")], "missing for 1 metadata row"),
        ([{"file_name": name} for name in ("a.jpg", "b.jpg", "a.jpg")], "second row"),
        ([{"image": "a.jpg"}], 'no "file_name"'),
        ([{"file_name": "a.jpg", "path": "x"}], 'field "path"'),
        (b'{"file_name": "a.jpg"}\n{"file_name"\n', r"line 2\): not valid JSON"),
    ],
)
def test_metadata_must_match_the_files(data, out, metadata, message):
    write_files(data, {"a.jpg": b"a", "b.jpg": b"b", "metadata.jsonl": metadata})
    with pytest.raises(PrepError, match=message):
        zephon_prep.build(data, out)


def test_editing_a_metadata_row_converts_only_its_unit(data, out):
    files = {f"{index}.jpg": random.Random(index).randbytes(200_000) for index in range(4)}
    write_files(data, files)
    metadata = [{"file_name": name, "caption": name} for name in files]
    write_shard(data / "metadata.jsonl", metadata)
    zephon_prep.build(data, out, chunk_size="1MB")
    before, receipts = hash_chunks(out), set(out.glob("_prep/receipts/*"))
    metadata[2]["caption"] = "edited"
    write_shard(data / "metadata.jsonl", metadata)
    zephon_prep.reindex(out)
    assert len(set(out.glob("_prep/receipts/*")) - receipts) == len(set(hash_chunks(out)) - set(before)) == 1
    assert read_with_loader(out)[2]["caption"] == "edited"


def test_files_in_a_bucket(bucket, out):
    from zephon_prep.storage import Storage

    for name, content in {"a.jpg": b"a" * 300_000, "metadata.csv": b"file_name,label\na.jpg,cat\n"}.items():
        Storage().put(f"{bucket}/images/{name}", content)
    zephon_prep.build(f"{bucket}/images", out, columns="bytes,label")
    assert read_with_loader(out) == [{"bytes": b"a" * 300_000, "label": "cat"}]


def test_only_the_outermost_directory_names_a_split(data, out):
    write_files(data / "flat", {"train_station.jpg": b"a", "test_tube.jpg": b"b", "val.jpg": b"c"})
    for index, sources in enumerate([data / "flat", sorted((data / "flat").iterdir())]):
        summary = zephon_prep.build(sources, out / str(index), format="files")
        assert (summary.rows, list(summary.splits)) == (3, [])
    write_files(data / "labeled", {"train/test_tube/a.jpg": b"a", "test/train/b.jpg": b"b"})
    zephon_prep.build(data / "labeled", out / "labeled", format="files")
    assert [row["path"] for row in read_with_loader(out / "labeled/test")] == ["test/train/b.jpg"]


@pytest.mark.parametrize(("name", "options"), [("a.jpg", {"format": "files"}), ("images/a.jpg", {})])
def test_metadata_that_the_shell_expanded_is_an_error(data, out, name, options):
    write_files(data, {name: b"a", "metadata.jsonl": [{"file_name": name}]})
    with pytest.raises(PrepError, match=f"Name {data} as the source"):
        zephon_prep.build(sorted(data.iterdir()), out, **options)


def test_a_figure_and_statistics_beside_shards_are_skipped(data, out):
    write_files(data, {"figure.png": b"a", "metadata.csv": b"shard,rows\na,1\n", "data/a.jsonl": [{"id": 1}]})
    assert len(zephon_prep.build(data, out).skipped) == 2
    assert read_with_loader(out) == [{"id": 1}]
