"""Recognize the names of splits in the paths of shards."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from zephon_prep.formats.registry import parse_source_name
from zephon_prep.sources.partitions import is_partition
from zephon_prep.sources.shards import Shard

_SPLIT_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z])")
_SERIAL = re.compile(r"(?<![a-z0-9])[0-9a-f]{8,}(?![a-z0-9])|[0-9]+")

# The rules of `datasets.load_dataset`.
_HUB_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_KEYWORD_PATTERNS = {split: re.compile(rf"(?:^|[-._ 0-9/])(?:{words})[-._ 0-9/]") for split, words in _KEYWORDS.items()}
_HELD_OUT_PATTERNS = {  # a whole component, apart from its numbers and suffixes
    split: re.compile(rf"(?:^|/)(?:{words})(?:[-_. ]?[0-9][0-9a-f]*+|-of)*+(?:/|(?:\.\w+)*$)")
    for split, words in {"validation": "validation|val", "test": "test|eval"}.items()  # valid and dev are too vague
}


def find_hub_splits(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each name such as data/train-00000-of-00001.parquet."""
    return {name: match[1] for name in names if (match := _HUB_SHARD.fullmatch(name))}


def infer_splits(shards: Iterable[Shard], prefix: str = "") -> dict[str, str]:
    """Return the splits that standard names give, by shard name. `prefix` is a directory that does not count."""
    paths = {shard.name: _get_split_path(shard, prefix) for shard in shards}
    splits = _infer_path_splits(set(paths.values()))
    return {name: splits[path] for name, path in paths.items() if path in splits}


def find_held_out_names(shards: Sequence[Shard]) -> dict[str, str]:
    """Return the split of each shard that has a held-out split's exact name, as test-01.jsonl and val/a.jsonl do."""
    paths = {shard.name: _get_split_path(shard) for shard in shards}
    splits = {
        name: split for split, regex in _HELD_OUT_PATTERNS.items() for name, path in paths.items() if regex.search(path)
    }
    # A pair has its own error, which names both shards.
    return {} if splits and find_train_test_pair(shard.entry.location for shard in shards) else splits


def _get_split_path(shard: Shard, prefix: str = "") -> str:
    """Return the part of a shard's name that can name a split. Partition values and class labels cannot."""
    *directories, basename = shard.name.removeprefix(prefix).split("/")
    path = ""
    for directory in directories:
        path += "" if is_partition(directory) else directory + "/"
        if shard.format == "files" and any(pattern.search(path) for pattern in _KEYWORD_PATTERNS.values()):
            break
    return path if shard.format == "files" else path + basename


def _infer_path_splits(names: Collection[str]) -> dict[str, str]:
    """Return the splits that standard names give: the Hub's layout, else directories, else file names.

    A name with no split or several is absent from the result. A single split counts only if it covers all `names`.
    """
    splits = find_hub_splits(names)
    if not splits:
        matches = _match_keywords({name: name[: name.rfind("/") + 1] for name in names})
        matches = matches or _match_keywords({name: name.rpartition("/")[2] for name in names})
        splits = {name: found[0] for name, found in matches.items() if len(found) == 1}
    if len(set(splits.values())) == 1 and (len(splits) < len(names) or find_train_test_pair(names)):
        return {}
    return splits


def _match_keywords(texts: dict[str, str]) -> dict[str, list[str]]:
    by_text = {
        text: [split for split, pattern in _KEYWORD_PATTERNS.items() if pattern.search(text)]
        for text in set(texts.values())
    }
    return {name: by_text[text] for name, text in texts.items() if by_text[text]}


def find_train_test_pair(locations: Iterable[str]) -> tuple[str, str] | None:
    """Return a train path and a test path that first differ at a split word, or None.

    The text after the word must be equal, or empty in one name: train_times.jsonl and test_scores.jsonl are no pair.
    """
    by_prefix: dict[tuple[str, bool], dict[str, str]] = {}
    for location in locations:
        for prefix, is_train, suffix in _find_split_words(location):
            by_prefix.setdefault((prefix, is_train), {}).setdefault(suffix, location)
            others = by_prefix.get((prefix, not is_train), {})
            if other := (others.get(suffix) or others.get("")) if suffix else next(iter(others.values()), None):
                return (location, other) if is_train else (other, location)
    return None


def _find_split_words(location: str) -> Iterator[tuple[str, bool, str]]:
    """Yield (prefix, is_train, suffix) for each split word in `location`, with numbers removed."""
    shard_name = parse_source_name(location)
    stem = (shard_name.stem if shard_name else location).lower()
    for word in _SPLIT_WORD.finditer(stem):
        prefix, suffix = (
            re.sub(r"-of-|[-_. ]", "", _SERIAL.sub("", text))
            for text in (stem[: word.start()], stem[word.end() :].partition("/")[0])
        )
        yield prefix, word[0].startswith("train"), suffix
