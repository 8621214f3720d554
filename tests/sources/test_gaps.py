"""Name templates, missing shards and conflicting writes."""

import pytest

import zephon_prep
from tests.support.datasets import make_documents, run_cli, write_shard
from tests.support.http_server import FileServer
from zephon_prep.errors import PrepError
from zephon_prep.sources.listing import list_shards
from zephon_prep.storage import Storage

TEMPLATE = "{split}/shard-{idx:05d}-of-{total:05d}.jsonl"


def format_names(split, numbers, total):
    return [TEMPLATE.format(split=split, idx=number, total=total) for number in numbers]


def write_shards(data, names):
    for index, name in enumerate(names):
        write_shard(data / name, make_documents(1, index))


def list_with_gaps(data, pattern=""):
    listing = list_shards([f"{data}/{pattern}".rstrip("/")], Storage())
    gaps = {kind: sorted(name.removeprefix(f"{data}/") for name in names) for kind, names in vars(listing.gaps).items()}
    return listing, {kind: names for kind, names in gaps.items() if names}


def test_a_template_matches_only_what_it_renders(data):
    expected = [*format_names("test", [0], 1), *format_names("train", [0, 1], 2)]
    write_shards(
        data, [*expected, "train/shard-1-of-2.jsonl", "train/shard-000001-of-00002.jsonl", "train/old/" + expected[0]]
    )
    listing, gaps = list_with_gaps(data, TEMPLATE)
    assert [(shard.name, shard.split) for shard in listing.shards] == [(name, name.split("/")[0]) for name in expected]
    assert not gaps


def test_a_field_used_twice_must_agree(data):
    write_shards(data, ["a/a-0.jsonl", "a/b-1.jsonl"])
    assert [shard.name for shard in list_with_gaps(data, "{split}/{split}-{idx}.jsonl")[0].shards] == ["a/a-0.jsonl"]


@pytest.mark.parametrize("pattern", ["", TEMPLATE, "*/*.jsonl"])
def test_missing_shards_are_found_for_each_directory(data, pattern):
    write_shards(data, [*format_names("train", [0, 1, 3], 5), *format_names("test", [0, 1], 2)])
    assert list_with_gaps(data, pattern)[1] == {"missing": format_names("train", [2, 4], 5)}


@pytest.mark.parametrize("command", [zephon_prep.build, zephon_prep.fetch])
@pytest.mark.parametrize("pattern", ["", TEMPLATE])
def test_two_totals_are_an_error_that_lists_both(data, out, command, pattern):
    write_shards(data, [*format_names("train", [1], 8), *format_names("train", [0, 1], 2)])
    with pytest.raises(PrepError, match=r"(?s)more than one write.*00000-of-00002.*00001-of-00008"):
        command(f"{data}/{pattern}", out, allow_missing=True)
    assert not out.exists()


@pytest.mark.parametrize(
    "names", [format_names("a", [0, 1, 7], 2), ["t-0-of-1-0a1b2c3d4e.jsonl", "t-0-of-1-ffeeddccbb.jsonl"]]
)
def test_a_number_that_repeats_or_exceeds_the_total_is_a_conflict(data, names):
    write_shards(data, names)
    assert names[-1] in list_with_gaps(data)[1]["conflicts"][0]


@pytest.mark.parametrize("form", ["paths", "list", "globs", "http", "http list", "s3"])
def test_a_series_is_checked_however_its_shards_are_named(data, form, request):
    names = format_names("a", [0, 1, 3], 4)
    write_shards(data, names)
    with FileServer(data) as server:
        base = request.getfixturevalue("bucket") if form == "s3" else server.url if "http" in form else data
        for name in names if form == "s3" else ():
            Storage().put(f"{base}/{name}", b"{}")

        def find_missing(selected):
            write_shard(data / "list.txt", "\n".join(selected).encode())
            sources = [f"{base}/{name}" + "*" * (form == "globs") for name in selected]
            return list_shards([f"@{base}/list.txt"] if "list" in form else sources, Storage()).gaps.missing

        assert find_missing(names) == [f"{base}/{format_names('a', [2], 4)[0]}"]
        assert form == "globs" or not find_missing(names[:2])


def test_a_range_or_a_limit_may_select_a_subset_over_http(data):
    write_shards(data, format_names("a", range(4), 4))
    with FileServer(data) as server:
        for last, limit, request_count in [(1, None, 3), (3, 2, 2)]:
            server.requests.clear()
            source = f"{server.url}/a/shard-{{00000..0000{last}}}-of-00004.jsonl?sig=secret"
            assert not list_shards([source], Storage(), limit=limit).gaps.missing
            assert len(server.requests) == request_count
            assert all(request.target.endswith("?sig=secret") for request in server.requests)


def test_a_literal_total_in_a_template_is_checked(data):
    write_shards(data, format_names("a", [0, 2], 4))
    assert list_with_gaps(data, "a/shard-{idx:05d}-of-00004.jsonl")[1] == {"missing": format_names("a", [1, 3], 4)}


@pytest.mark.parametrize(
    ("names", "gaps"),
    [
        (format_names("a", [1, 2, 3], 3), {}),
        (format_names("a", [1, 3], 3), {"missing": format_names("a", [2], 3)}),
        (format_names("a", [0, 1, 2], 2), {}),
        (["a-0-of-2.jsonl", "a-1-of-2.jsonl.gz"], {}),
        (["train-0-of-1.jsonl", "test-0-of-2.jsonl", "test-1-of-2.jsonl"], {}),
        (["t-0-of-2-0a1b2c3d4e.jsonl", "t-1-of-2-ffeeddccbb.jsonl"], {}),
        (["shard_00416.parquet", "shard_00418.parquet"], {}),
        (["seed-1.jsonl", "seed-42.jsonl", "seed-1234.jsonl"], {}),
    ],
)
def test_numbering_conventions(data, names, gaps):
    write_shards(data, names)
    assert list_with_gaps(data)[1] == gaps


def test_a_glob_may_select_a_subset(data):
    write_shards(data, [*format_names("a", range(3), 3), *format_names("a", [0], 9)])
    assert not list_with_gaps(data, "a/shard-0000[01]-of-00003.jsonl")[1]


def test_missing_shards_of_a_huge_total_are_summarized(data):
    write_shards(data, ["a-0-of-999999999999.jsonl"])
    assert len(list_with_gaps(data)[1]["missing"]) == 101


@pytest.mark.parametrize("dry_run", [False, True])
def test_build_refuses_gaps_unless_allowed_and_two_totals_always(data, out, dry_run):
    write_shards(data, format_names("train", [0, 2], 3))
    with pytest.raises(PrepError, match=r"(?s)--allow-missing.*shard-00001-of-00003"):
        zephon_prep.build(data, out, dry_run=dry_run)
    assert not out.exists()
    assert "shard-00001-of-00003" in zephon_prep.build(data, out, allow_missing=True, dry_run=dry_run).warnings[0]
    write_shards(data, format_names("train", [0], 9))
    with pytest.raises(PrepError, match=r"(?s)more than one write.*shard-00000-of-00009"):
        zephon_prep.build(data, out, allow_missing=True, dry_run=dry_run)


def test_a_template_reports_a_gap_in_plain_numbering(data, out):
    write_shards(data, ["train/shard_00416.jsonl", "train/shard_00418.jsonl"])
    (data / "test").mkdir()
    assert not list_with_gaps(data)[1]
    report = run_cli("build", f"{data}/{{split}}/shard_{{idx:05d}}.jsonl", "--out", out, "--dry-run").stderr
    assert "train/shard_00417.jsonl" in report
    assert "shard_00000" not in report
    assert f"no shards:\n  {data}/test" in report


def test_gaps_in_a_bucket(bucket):
    for name in [*format_names("train", [0, 2], 3), "test/_SUCCESS"]:
        Storage().put(f"{bucket}/{name}", b"{}")
    gaps = list_shards([f"{bucket}/{TEMPLATE}"], Storage()).gaps
    assert (gaps.missing, gaps.empty_splits) == ([f"{bucket}/{format_names('train', [1], 3)[0]}"], [f"{bucket}/test"])
