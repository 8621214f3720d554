"""A directory that `datasets` wrote with `save_to_disk`: a Dataset, a DatasetDict, or several of them."""

import posixpath
from pathlib import PurePosixPath

import msgspec

from zephon_prep.errors import PrepError, format_list
from zephon_prep.formats.registry import parse_source_name
from zephon_prep.sources.file_filters import get_non_data_reason
from zephon_prep.sources.shards import DirectoryContents, Shard
from zephon_prep.sources.sidecars import has_sidecar_name

STATE_NAME, INFO_NAME, DICT_NAME = "state.json", "dataset_info.json", "dataset_dict.json"


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    data_files: list[_SavedFile] | None = msgspec.field(default=None, name="_data_files")
    index_files: list[_SavedFile] | None = msgspec.field(default=None, name="_indices_data_files")


class _SavedDict(msgspec.Struct):
    splits: list[str]


def resolve_saved_dataset(contents: DirectoryContents) -> list[Shard] | None:
    """Return the Arrow files that each state.json lists, in its order. A DatasetDict gives their splits."""
    rules, files = contents.rules, contents.files
    if rules.has_reader or (rules.formats and "arrow" not in rules.formats):
        return None
    names_by_directory: dict[str, list[str]] = {}
    for name in files:
        names_by_directory.setdefault(posixpath.dirname(name), []).append(name)
    splits: dict[str, str | None] = {
        directory: None
        for directory in names_by_directory
        if all(posixpath.join(directory, name) in files for name in (STATE_NAME, INFO_NAME))
    }
    if not any(name.endswith(".arrow") for directory in splits for name in names_by_directory[directory]):
        return None
    for name in (name for name in files if posixpath.basename(name) == DICT_NAME):
        parent = posixpath.dirname(name)
        listed = {posixpath.join(parent, split): split for split in _read_json(contents, name, _SavedDict).splits}
        _require_files(contents, name, [posixpath.join(directory, STATE_NAME) for directory in listed])
        # Saving over an earlier DatasetDict leaves its other splits behind.
        splits = {key: split for key, split in splits.items() if posixpath.dirname(key) != parent} | listed
    _reject_other_shards(contents)
    return [
        Shard(files[name], name, split=split)
        for directory, split in splits.items()
        for name in _list_data_files(contents, directory, names_by_directory[directory])
    ]


def _list_data_files(contents: DirectoryContents, directory: str, present_names: list[str]) -> list[str]:
    state_name = posixpath.join(directory, STATE_NAME)
    state = _read_json(contents, state_name, _SavedState)
    if state.index_files:
        raise PrepError(
            f"{contents.files[state_name].location} selects its rows through an indices file. "
            "Load the dataset with load_from_disk, and save it again with a current release of datasets."
        )
    if state.data_files is None:
        paths = map(PurePosixPath, present_names)
        return [str(path) for path in paths if path.suffix == ".arrow" and not path.name.startswith("cache-")]
    names = [posixpath.join(directory, file.filename) for file in state.data_files]
    _require_files(contents, state_name, names)
    return names


def _reject_other_shards(contents: DirectoryContents) -> None:
    """Raise PrepError for files that may hold rows but belong to no saved dataset, unless --format excludes them."""
    others, rules = [], contents.rules
    for name, entry in contents.files.items():
        directory, parsed = posixpath.dirname(name), parse_source_name(name)
        if not parsed or get_non_data_reason(name) or (has_sidecar_name(name) and parsed.format.name != "arrow"):
            continue
        is_saved = parsed.format.name == "arrow" and posixpath.join(directory, STATE_NAME) in contents.files
        if not is_saved and (not rules.is_explicit or parsed.format.name in rules.formats):
            others.append(entry.location)
    if others:
        raise PrepError(
            "these files are beside a dataset from save_to_disk, but are not part of it. "
            f"Name each source separately, or exclude other formats with --format arrow:{format_list(others)}"
        )


def _require_files(contents: DirectoryContents, listing_name: str, names: list[str]) -> None:
    if missing := [name for name in names if name not in contents.files]:
        location = contents.files[listing_name].location
        raise PrepError(f"{location} lists files that are missing. Restore them:{format_list(missing)}")


def _read_json[Model](contents: DirectoryContents, name: str, model: type[Model]) -> Model:
    entry = contents.files[name]
    try:
        return msgspec.json.decode(contents.storage.read(entry.url), type=model)
    except msgspec.DecodeError as error:
        raise PrepError(
            f"{entry.location} is not as save_to_disk writes it: {error}. Save the dataset again."
        ) from None
