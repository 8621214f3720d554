"""Recognize files that are stored among shards but are not data."""

import os
import re
from collections.abc import Collection, Iterable, Iterator

from zephon_prep.errors import UsageError
from zephon_prep.formats.registry import parse_shard_name

HIDDEN = "name starts with _ or ."
NOT_INDEXABLE = "not a JSONL or Parquet name"
_CATALOG_PATH = re.compile(r"/_prep(/[^/]+\.json)?$")
_METADATA_NAME = re.compile(
    r"(.*\.)?index\.json|(readme|licen[cs]e)(\.(md|txt|rst|json))?|_success|_(common_)?metadata"
    r"|(dataset_infos?|dataset_dict|state|croissant)\.json",
    re.IGNORECASE,
)


def is_hidden(component: str) -> bool:
    return component.startswith(("_", "."))


def find_sidecars(paths: Iterable[str]) -> set[str]:
    """Return the .json files that share their stem with a shard: `a.json` or `a.parquet.json` beside `a.parquet`."""
    plain_json = {}
    shard_stems: set[str] = set()
    for path in paths:
        if shard_name := parse_shard_name(path):
            if path.lower().endswith(".json"):
                plain_json[path] = shard_name.stem
            else:
                shard_stems.update((shard_name.stem, path))
    return {path for path, stem in plain_json.items() if stem in shard_stems}


def get_exclusion_reason(name: str) -> str | None:
    """Return why `name` is skipped even as an explicit source, since a shell expands `data/*` to such names."""
    return "metadata" if _METADATA_NAME.fullmatch(name.rpartition("/")[2]) else None


def get_non_data_reason(name: str) -> str | None:
    """Return why a listed file is skipped whatever its format, or None. `name` is relative to the listed directory."""
    return HIDDEN if any(map(is_hidden, name.split("/"))) else get_exclusion_reason(name)


def get_skip_reason(name: str) -> str | None:
    """As `get_non_data_reason`, where only JSONL and Parquet are shards."""
    return get_non_data_reason(name) or (None if parse_shard_name(name) else NOT_INDEXABLE)


def find_hidden_paths(paths: Collection[str]) -> set[str]:
    """Return the local `paths` that a glob would skip, since a shell or Python may have expanded one to `paths`.

    These are hidden names, such as `_temporary`, that have visible siblings in `paths`.
    """
    candidates = [path for path in paths if ("/_" in path or "/." in path) and os.path.lexists(path)]
    if not candidates:
        return set()
    visible = {(parent, depth) for path in paths for parent, name, depth in _split_path(path) if not is_hidden(name)}
    hidden = {path for path in candidates if _CATALOG_PATH.search(path)}
    for path in candidates:
        for parent, name, depth in () if path in hidden else _split_path(path):
            if not (is_hidden(name) and (parent, depth) in visible):
                continue
            if not depth:
                hidden.add(path)
            elif os.path.isfile(path):
                raise UsageError(
                    f"{path} is in {name}/, which a pattern would skip. Pass the pattern itself, in quotes; "
                    "or, to include the file, name the sources in a list, as @list.txt."
                )
    return hidden


def _split_path(path: str) -> Iterator[tuple[str, str, int]]:
    """Yield each component's parent, name, and depth below it. The matches of one `*` differ only in name."""
    names = path.split("/")
    return (("/".join(names[:index]), names[index], len(names) - index - 1) for index in range(1, len(names)))
