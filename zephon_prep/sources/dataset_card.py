"""The `configs` in the README.md of a Hub repository, which say which files belong to which split."""

import posixpath
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from typing import Any

import msgspec

from zephon_prep.errors import PrepError, format_list, quote_name, suggest_name
from zephon_prep.storage import Entry, Storage

CARD_NAME = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?\n)---", re.S)


class SplitFiles(msgspec.Struct):
    split: str
    path: str | list[str]


class HubConfig(msgspec.Struct):
    config_name: str | int | float
    data_files: str | list[str | SplitFiles] | dict[str, str | list[str]] | None = None
    data_dir: str | None = None
    default: bool | None = False

    @property
    def name(self) -> str:
        return str(self.config_name)

    @property
    def prefix(self) -> str:
        """`data_dir` with a final slash, or "" for the repository's root."""
        return (posixpath.normpath(f"/{(self.data_dir or '').strip('/')}").rstrip("/") + "/")[1:]

    def iter_patterns(self) -> Iterator[tuple[str, str]]:
        """Yield each split with each of its globs."""
        items: Any = [self.data_files] if isinstance(self.data_files, str) else self.data_files or []
        for item in starmap(SplitFiles, items.items()) if isinstance(items, dict) else items:
            split, paths = ("train", item) if isinstance(item, str) else (item.split, item.path)
            yield from ((split, path) for path in ([paths] if isinstance(paths, str) else paths))


def read_configs(card: Entry, storage: Storage) -> list[HubConfig]:
    with ThreadPoolExecutor(1) as pool, storage.open(card, pool) as file:
        match = _FRONT_MATTER.match((file.read(file.size) or b"").decode("utf-8-sig", "replace"))
    if not match or not re.search(r"^configs\s*:", match[1], re.M):
        return []
    import yaml  # slow to import, and most sources have no configs

    try:
        configs = yaml.load(match[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))["configs"] or []
        # Older cards list only names here, which select no files.
        return [msgspec.convert(config, HubConfig) for config in configs if not isinstance(config, str)]
    except (yaml.YAMLError, ValueError, TypeError, KeyError) as error:
        raise PrepError(
            f"the configs in {card.location} are invalid ({error}). Correct them, or select the shards with a glob."
        ) from None


def choose_config(configs: list[HubConfig], name: str | None, location: str) -> HubConfig:
    """Return the config called `name`, or else the default one."""
    names = [config.name for config in configs]
    if name is None:
        chosen = [config for config in configs if len(configs) == 1 or config.default or config.name == "default"]
        problem = f"has {len(configs):,} configs and no single default."
    else:
        chosen = [config for config in configs if config.name == name]
        problem = f"has no single config {quote_name(name)}.{suggest_name(name, names)}"
    if len(chosen) != 1:
        raise PrepError(f"{location} {problem} Choose one with `build --config`:{format_list(names)}")
    return chosen[0]


def match_config(config: HubConfig, names: Collection[str], location: str) -> dict[str, str | None]:
    """Return the split of each of `names` that is in `config`. It is None if the config has no `data_files`."""
    from fsspec.utils import glob_translate

    if config.data_files is None:
        return dict.fromkeys(name for name in names if name.startswith(config.prefix))
    splits: dict[str, str | None] = {}
    subject = f"the config {quote_name(config.name)} in {location}"
    for split, pattern in config.iter_patterns():
        try:
            regex = re.compile(glob_translate(posixpath.normpath(config.prefix + pattern)))
        except ValueError as error:
            raise PrepError(f"{subject} has the invalid pattern {quote_name(pattern)}: {error}.") from None
        if not (matches := list(filter(regex.match, names))):
            raise PrepError(
                f"{subject} names {quote_name(pattern)}, which matches no file. Restore the files, choose another "
                "config with --config, or select the shards with a glob such as 'data/*.parquet'."
            )
        for name in matches:
            if splits.setdefault(name, split) != split:
                raise PrepError(
                    f"{subject} puts {name} in both {splits[name]} and {split}. Select the shards with a glob."
                )
    return splits
