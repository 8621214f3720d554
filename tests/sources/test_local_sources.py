import os
from pathlib import Path

import pytest

from tests.support.datasets import write_shard
from zephon_prep import PrepError, UsageError, build
from zephon_prep.sources.listing import list_shards
from zephon_prep.storage import Storage


def list_names(*sources, **options):
    return [shard.name for shard in list_shards(list(map(str, sources)), Storage(), **options).shards]


def write_shards(directory, *paths):
    for path in paths:
        write_shard(directory / path, b'{"a": 1}\n')


def test_directories_are_read_recursively_in_natural_order(data):
    expected = ["2/b.JSONL", "10/a.ndjson.GZ", "part-2.json", "part-10.jsonl.zstd", "part-11.Parquet"]
    write_shards(data, *reversed(expected))
    assert list_names(data) == expected


def test_a_glob_that_the_shell_expanded_skips_hidden_files(data):
    write_shards(
        data, "a.jsonl", "b/c.jsonl", "_prep/counts.json", "_temporary/0/a.jsonl", "_rejects.jsonl", "index.json"
    )
    write_shards(data, ".ipynb_checkpoints/a.jsonl", ".b.jsonl")
    assert list_names(*sorted(data.iterdir())) == ["a.jsonl", "c.jsonl"]
    assert list_names(data / "_temporary") == ["0/a.jsonl"]


def test_a_deeper_glob_that_the_shell_expanded_skips_hidden_files(data):
    write_shards(data, "b/c.jsonl", "_prep/counts.json", "_temporary/a.jsonl", ".cache/d.jsonl")
    assert list_names(data / "_prep/counts.json", data / "b/c.jsonl") == ["c.jsonl"]
    assert list_names(data / "_temporary/*.jsonl", data / "b/*.jsonl") == ["a.jsonl", "c.jsonl"]
    for hidden in ("_temporary/a.jsonl", ".cache/d.jsonl"):
        with pytest.raises(UsageError, match=r"which a pattern would skip.*in quotes"):
            list_names(data / hidden, data / "b/c.jsonl")


def test_a_glob_that_the_shell_expanded_skips_the_output_and_refuses_gaps(data):
    write_shards(data, *(f"p-0000{number}-of-00004.jsonl" for number in (0, 1, 3)))
    with pytest.raises(PrepError, match=r"(?s)--allow-missing.*p-00002-of-00004"):
        build(sorted(data.iterdir()), data / "out")
    for _ in range(2):
        assert build(sorted(data.iterdir()), data / "out", allow_missing=True).rows == 3


@pytest.mark.parametrize("pair", [("z.jsonl", "z.jsonl.gz"), ("z.jsonl.XZ", "z.jsonl.zst")])
def test_paths_that_differ_only_in_their_codec_suffix_are_refused(data, pair):
    write_shards(data, *(f"{number}.jsonl" for number in range(9)), *pair)
    with pytest.raises(PrepError, match=f"(?s)compression suffix.*{pair[0]} and .*{pair[1]}"):
        list_names(data)
    assert len(list_names(data / "[0-9].jsonl", data / pair[1])) == 10


@pytest.mark.parametrize(("link", "target"), [("latest.jsonl", "v1/a.jsonl"), ("current", "v1")])
def test_a_link_to_a_listed_shard_is_refused(data, tmp_path, link, target):
    write_shards(data, "v1/a.jsonl")
    (data / link).symlink_to(target)
    (tmp_path / "alias").symlink_to(data)
    for source in (data, tmp_path / "alias"):
        with pytest.raises(PrepError, match=f"{link}.* resolves to .*v1/a.jsonl"):
            list_names(source)


def test_a_link_to_a_listed_link_is_refused(data, tmp_path):
    (data / "a.jsonl").symlink_to(write_shard(tmp_path / "blob", b"{}"))
    (data / "latest.jsonl").symlink_to("a.jsonl")
    with pytest.raises(PrepError, match=r"latest.jsonl resolves to .*a.jsonl"):
        list_names(data)


def test_a_url_with_one_slash_is_not_a_local_directory(data, tmp_path, monkeypatch):
    write_shards(data, "a.jsonl")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="Write s3://"):
        build(data, Path("s3://bucket/web"))


def test_non_data_files_are_skipped_and_reported(data):
    non_data = [
        "index.json",
        "0.index.json",
        "README.md",
        "_SUCCESS",
        ".a.jsonl",
        "a.json",
        "dataset_info.json",
        "x.csv",
    ]
    write_shards(data, "a.parquet", "b.json", "_logs/c.jsonl", ".cache/d.jsonl", "out/e.jsonl", *non_data)
    listing = list_shards([str(data)], Storage(), output=str(data / "out"))
    assert [shard.name for shard in listing.shards] == ["a.parquet", "b.json"]
    assert set(listing.skipped) == {f"{data}/{name}" for name in [*non_data, "_logs/", ".cache/", "out/"]}


def test_shell_expanded_names_are_filtered(data):
    write_shards(data, "a.json", "a.jsonl", "index.json", "README.md", "_named.jsonl")
    assert list_names(*sorted(data.iterdir())) == ["a.jsonl"]
    assert list_names(data / "_named.jsonl") == ["_named.jsonl"]


def test_a_named_directory_without_shards_is_reported(data):
    write_shards(data, "a.jsonl")
    (data / "unmounted").mkdir()
    listing = list_shards([str(path) for path in data.iterdir()], Storage())
    assert listing.skipped == {f"{data}/unmounted/": "a directory without shards"}


def test_globs_ranges_and_lists(data):
    write_shards(data, "s_08.jsonl", "s_09.jsonl", "s_10.jsonl", "deep/er/t.jsonl", "index.json")
    assert list_names(data / "s_0*.jsonl") == ["s_08.jsonl", "s_09.jsonl"]
    assert list_names(data / "**" / "*.json*") == ["deep/er/t.jsonl", "s_08.jsonl", "s_09.jsonl", "s_10.jsonl"]
    assert list_names(data / "d*") == ["deep/er/t.jsonl"]
    assert list_names(data / "s_{09..10}.jsonl") == ["s_09.jsonl", "s_10.jsonl"]
    write_shard(data / "list.txt", b"# order matters\r\ns_10.jsonl\r\n\r\ndeep/er/t.jsonl\r\ns_08.jsonl")
    assert list_names(f"@{data}/list.txt") == ["s_10.jsonl", "deep/er/t.jsonl", "s_08.jsonl"]


def test_real_names_are_not_patterns(data):
    write_shards(data, "run [1]/{a,b}.jsonl", "run [1]/c.jsonl")
    assert list_names(data / "run [1]" / "{a,b}.jsonl") == ["{a,b}.jsonl"]
    assert list_names(data / "run [1]" / "c*") == ["c.jsonl"]


def test_links_are_followed_except_in_cycles(data, tmp_path):
    write_shards(tmp_path, "elsewhere/a.jsonl")
    (data / "linked").symlink_to(tmp_path / "elsewhere")
    (data / "twice").symlink_to(tmp_path / "elsewhere")
    (data / "loop").symlink_to(data)
    assert list_names(data) == ["linked/a.jsonl", "twice/a.jsonl"]


def test_a_dangling_link_is_an_error(data, out):
    write_shards(data, "a.jsonl")
    (data / "b.jsonl").symlink_to("unmounted/b.jsonl")
    with pytest.raises(PrepError, match=r"b\.jsonl"):
        build(data, out)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["empty"], "no shards found"),
        (["a.jsonl", "nothing.jsonl"], "nothing.jsonl does not exist"),
        (["a.jsonl", "*.parquet"], "no shard matches"),
        (["a.jsonl", "."], "more than once"),
        (["{a,b}.jsonl"], r"(?s)missing.*b\.jsonl"),
        (["{0..99999999999}.jsonl"], "the limit is"),
        (["pipe"], "pipe or a device"),
    ],
)
def test_invalid_sources_are_rejected(data, out, sources, message):
    write_shards(data, "a.jsonl", "empty/README.md")
    os.mkfifo(data / "pipe")
    with pytest.raises(PrepError, match=message):
        build([data / source for source in sources], out)
    assert not out.exists()


def test_the_output_may_be_inside_the_source_but_not_equal_it(data):
    write_shards(data, "sub/a.jsonl")
    with pytest.raises(UsageError, match="both a source and the output"):
        build(data, data)
    build(data, data / "out")
    assert not build(data, data / "out").published


def test_a_glob_in_a_name_template_gets_a_remedy_that_works(data, out):
    write_shard(data / "train" / "a.jsonl", [{"id": 1}])
    with pytest.raises(PrepError, match="write {name} in place of"):
        build(f"{data}/{{split}}/*.jsonl", out)
    assert build(f"{data}/{{split}}/{{name}}.jsonl", out).splits["train"].rows == 1
