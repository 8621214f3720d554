import pytest
import yaml

from tests.support.datasets import make_documents, read_stored_rows, write_shard
from tests.support.hub_server import HubServer
from zephon_prep import PrepError, build, reindex

OVERLAPPING = [
    {"config_name": "default", "data_files": [{"split": "train", "path": "data/*/*"}]},
    {"config_name": "small", "data_files": [{"split": "train", "path": "s/a*"}, {"split": "extra", "path": ["s/b*"]}]},
]
OVERLAPPING_NAMES = "data/x/0.jsonl data/y/0.jsonl s/a.jsonl s/b.jsonl"


def write_repository(directory, names, configs=None):
    for index, name in enumerate(names.split()):
        write_shard(directory / name, make_documents(1, index))
    header = yaml.safe_dump({"license": "mit"} | ({"configs": configs} if configs else {}))
    write_shard(directory / "README.md", f"---\n{header}---\n# About\n".encode())


def read_splits(out, summary):
    directories = {name: out / name for name in summary.splits} or {"train": out}
    return {name: sorted(row["id"] for row in read_stored_rows(path)) for name, path in directories.items()}


@pytest.mark.parametrize(
    ("names", "configs", "config"),
    [
        ("data/train-00000-of-00001.parquet data/test_sft-00000-of-00001-0a1b2c3d.parquet x/y.parquet", None, None),
        ("data/train-00000-of-00001.parquet", None, None),
        ("train.jsonl test.jsonl dev.jsonl", None, None),
        ("en/c4-train.0.jsonl en/c4-validation.0.jsonl", None, None),
        ("train/test_1.jsonl train/b.jsonl my_val/a.jsonl", None, None),
        ("constraint.jsonl contest.jsonl", None, None),
        (OVERLAPPING_NAMES, OVERLAPPING, None),
        (OVERLAPPING_NAMES, OVERLAPPING, "small"),
        ("a/train.jsonl a/test.jsonl b/train.jsonl", [{"config_name": "a", "data_dir": "a"}], None),
        (
            "a/1.jsonl b/1.jsonl b/c/2.jsonl",
            [
                {"config_name": "a", "data_files": "a/*.jsonl"},
                {"config_name": "b", "data_dir": "b", "data_files": ["**/*.jsonl"], "default": True},
            ],
            None,
        ),
    ],
)
def test_splits_equal_those_of_load_dataset(data, out, tmp_path, names, configs, config):
    import datasets

    write_repository(data, names, configs)
    expected = datasets.load_dataset(str(data), config, cache_dir=str(tmp_path / "cache"), streaming=True)
    summary = build(data, out, config=config)
    assert read_splits(out, summary) == {name: sorted(row["id"] for row in rows) for name, rows in expected.items()}
    assert bool(summary.splits) == (len(expected) > 1)
    assert summary.sources + len(summary.skipped) == len(names.split()) + 1
    assert not reindex(out).published


def test_configs_are_read_over_hf(data, out, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    write_repository(data / ("a" * 40), OVERLAPPING_NAMES, OVERLAPPING)
    with HubServer(data, {"main": "a" * 40}) as hub:
        summary = build("hf://datasets/owner/name", out, config="small", source_options={"endpoint": hub.url})
    assert read_splits(out, summary) == {"train": [2], "extra": [3]}


@pytest.mark.parametrize(
    ("configs", "config", "message"),
    [
        ([{"config_name": "a"}, {"config_name": "b"}], None, r"(?s)no single default.*--config.*a\n  b"),
        (OVERLAPPING, "smal", 'Did you mean "small"'),
        (None, "small", "--config needs"),
        ([{"config_name": "a", "data_files": "absent/*"}], None, "matches no file"),
        ([{"config_name": "a", "data_files": {"train": "s/*", "test": "s/b*"}}], None, "in both test and train"),
        ([{"config_name": "a", "data_files": 7}], None, "are invalid"),
    ],
)
def test_ambiguous_configs_are_errors(data, out, configs, config, message):
    write_repository(data, OVERLAPPING_NAMES, configs)
    with pytest.raises(PrepError, match=message):
        build(data, out, config=config)


def test_a_repository_that_the_shell_expanded_is_an_error(data, out):
    write_repository(data, OVERLAPPING_NAMES, OVERLAPPING)
    with pytest.raises(PrepError, match="--config"):
        build(sorted(data.iterdir()), out)
    assert build(data / "*", out).rows == 2


def test_a_shard_outside_the_splits_is_an_error(data, out):
    write_repository(data, "train.jsonl test.jsonl other.jsonl")
    with pytest.raises(PrepError, match=r"other.jsonl belongs to no split"):
        build(data, out)
    assert build(data, out, merge_splits=True).rows == 3


def test_an_update_never_merges_splits(data, out, tmp_path):
    write_repository(data, "train.jsonl")
    build(data, tmp_path / "whole")
    write_repository(data, "train.jsonl test.jsonl")
    with pytest.raises(PrepError, match="without splits"):
        reindex(tmp_path / "whole")
    assert list(build(sorted(data.iterdir()), tmp_path / "expanded").splits) == ["train", "test"]
    build(data, out)
    (data / "test.jsonl").unlink()
    assert list(reindex(out, allow_removed=True).splits) == ["train"]


@pytest.mark.parametrize("name", ["test.jsonl", "val/a.jsonl", "data/validation-00000-of-00001.jsonl"])
def test_a_held_out_split_is_never_merged_with_unnamed_shards(data, out, name):
    write_shard(data / "part-0.jsonl", make_documents(1))
    build(data, out)
    write_shard(data / name, make_documents(1, 1))
    with pytest.raises(PrepError, match=r"part-0.jsonl belongs to no split"):
        reindex(out)
    assert build(data, out, merge_splits=True).rows == 2


@pytest.mark.parametrize(
    "names",
    ["wiki.jsonl test_docs.jsonl", "valid.jsonl invalid.jsonl", "topic=a_train/0.jsonl topic=unit_test_code/0.jsonl"],
)
def test_split_words_in_other_names_are_not_splits(data, out, names):
    write_repository(data, names)
    assert not build(data, out).splits
