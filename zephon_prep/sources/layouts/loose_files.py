"""Files that are one row each, joined with the rows of a metadata.jsonl or metadata.csv as in `datasets`."""

import json
import posixpath
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple

from zephon_prep.errors import NotFoundError, PrepError, RowLocation, format_count, format_list, quote_name
from zephon_prep.formats.registry import open_shard, parse_source_name
from zephon_prep.sources import file_filters, patterns
from zephon_prep.sources.shards import DirectoryContents, ListingRules, Shard
from zephon_prep.sources.sidecars import has_sidecar_name
from zephon_prep.storage import Entry, Storage, urls

FORMAT = "files"
_METADATA_NAMES = ("metadata.jsonl", "metadata.csv")
_JOIN_FIELD, _OWN_FIELDS = "file_name", ("path", "bytes")
_IGNORED_NAME = re.compile(r"\..*|readme(\.md)?|licen[cs]e(\.(md|txt))?|_success|dataset_infos?\.json", re.I | re.S)
_MEDIA_NAME = re.compile(
    r".*\.(jpe?g|png|gif|bmp|webp|avif|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4|mov|mkv|webm|pdf)", re.I
)
_ALTERNATIVE = "To read only the tables, choose their format with --format."


class _MetadataRow(NamedTuple):
    origin: RowLocation
    fields: dict[str, Any]
    text: str  # JSON, on one line


def resolve_loose_files(contents: DirectoryContents) -> list[Shard] | None:
    """Return a shard for each file, with `--format files` or if a metadata file describes the files beside it."""
    rules = contents.rules
    if rules.formats and FORMAT not in rules.formats:
        return None
    tables = {name: entry for name, entry in contents.files.items() if name.rpartition("/")[2] in _METADATA_NAMES}
    if not rules.is_explicit and not any(_describes_files(contents, name) for name in tables):
        return None
    if contents.pattern:
        tables |= _find_unmatched_tables(contents)
    metadata = _join_metadata(contents, tables)
    names = [
        name
        for name in contents.files
        if name in metadata or not (name in tables or _IGNORED_NAME.fullmatch(name.rpartition("/")[2]))
    ]
    if tables and (unlisted := [contents.files[name].location for name in names if name not in metadata]):
        raise PrepError(
            f"the metadata of {urls.redact_url(contents.url)} has no row for {format_count(len(unlisted), 'file')}. "
            f"Add the rows, or move the files. {_ALTERNATIVE}{format_list(unlisted, 10)}"
        )
    shards = []
    for name in names:
        parameters = {"path": name, "metadata": metadata[name]} if metadata else {"path": name}
        shards.append(Shard(contents.files[name], name, format=FORMAT, parameters=parameters))
    return shards


def reject_expanded_metadata(paths: Sequence[str], rules: ListingRules, storage: Storage) -> None:
    """Raise PrepError if the local `paths` hold a metadata file and its files, which would not be joined."""
    if rules.has_reader or (rules.formats and FORMAT not in rules.formats):
        return
    for table in (path for path in paths if posixpath.basename(path) in _METADATA_NAMES):
        file_name = (entry := storage.stat(table)) and _read_first_file_name(entry, storage)
        described = _resolve_name(table, file_name) if file_name else ""
        is_named = any((described + "/").startswith(path + "/") for path in paths)
        if is_named and (rules.is_explicit or not parse_source_name(described)):
            raise PrepError(
                f"{table} describes other sources, but is joined only with the files of a directory or a quoted glob. "
                f"Name {urls.get_parent(table)} as the source."
            )


def _describes_files(contents: DirectoryContents, table_name: str) -> bool:
    """Return whether the table's first row names a file that is no shard, or the table belongs to media files."""
    prefix = table_name[: table_name.rfind("/") + 1]
    file_name = _read_first_file_name(contents.files[table_name], contents.storage)
    described = _resolve_name(table_name, file_name) if file_name else ""
    if described in contents.files and not parse_source_name(described):
        return True
    names = [name for name in contents.files if name.startswith(prefix) and not file_filters.get_non_data_reason(name)]
    has_shards = any(parse_source_name(name) and not has_sidecar_name(name) for name in names)
    return any(map(_MEDIA_NAME.fullmatch, names)) and (bool(file_name) or not has_shards)


def _read_first_file_name(table: Entry, storage: Storage) -> str | None:
    with closing(_read_metadata(table, storage)) as rows:
        try:
            file_name = next((row.fields.get(_JOIN_FIELD) for row in rows), None)
        except PrepError:  # the error is reported when the table is joined or converted
            return None
    return file_name if isinstance(file_name, str) else None


def _find_unmatched_tables(contents: DirectoryContents) -> dict[str, Entry]:
    """Return the metadata files beside or above the matched files, which a pattern such as `*.jpg` excludes."""
    directories = {""}
    for directory in {name.rpartition("/")[0] for name in contents.files}:
        while directory and directory + "/" not in directories:
            directories.add(directory + "/")
            directory = directory.rpartition("/")[0]
    names = [directory + name for directory in sorted(directories) for name in _METADATA_NAMES]
    results = contents.storage.stat_many([urls.join(contents.url, name) for name in names])
    for result in results:
        if isinstance(result, PrepError) and not isinstance(result, NotFoundError):
            raise result
    return {name: result for name, result in zip(names, results, strict=True) if isinstance(result, Entry)}


def _join_metadata(contents: DirectoryContents, tables: dict[str, Entry]) -> dict[str, str]:
    """Return the text of each file's row, by the file's name."""
    metadata: dict[str, str] = {}
    missing = []
    for table_name, entry in tables.items():
        for origin, fields, text in _read_metadata(entry, contents.storage):
            if not isinstance(file_name := fields.get(_JOIN_FIELD), str):
                raise PrepError(f'{origin} has no "{_JOIN_FIELD}" text that names its file. Add it. {_ALTERNATIVE}')
            if reserved := next(filter(fields.__contains__, _OWN_FIELDS), None):
                raise PrepError(f"{origin} has the field {quote_name(reserved)}, which each file has too. Rename it.")
            name = _resolve_name(table_name, file_name)
            if name in metadata:
                raise PrepError(f"{origin} is the second row for {quote_name(name)}. Keep one row for each file.")
            if name in contents.files:
                metadata[name] = text
            elif not contents.pattern or _compile_pattern(contents.pattern)(name) is not None:
                missing.append(f"{origin}: {quote_name(file_name)}")
    if missing:
        raise PrepError(
            f"the file is missing for {format_count(len(missing), 'metadata row')}. Restore the files, or remove the "
            f"rows. {_ALTERNATIVE}{format_list(missing, 10)}"
        )
    return metadata


def _resolve_name(table_name: str, file_name: str) -> str:
    return posixpath.normpath(table_name[: table_name.rfind("/") + 1] + file_name.replace("\\", "/"))


def _read_metadata(entry: Entry, storage: Storage) -> Generator[_MetadataRow]:
    # Imported here: these load pyarrow.compute, which a listing does not otherwise need.
    from zephon_prep.formats.jsonl.format import JsonlFormat
    from zephon_prep.formats.jsonl.rows import parse_line
    from zephon_prep.schema.casts import BadValueError

    with ThreadPoolExecutor(storage.connections) as pool, storage.open(entry, pool) as file:
        table = open_shard(file, entry.location)
        if isinstance(table, JsonlFormat):
            for origin, line in (pair for block in table.read_blocks() for pair in block.iter_lines()):
                try:
                    fields = parse_line(line)
                except BadValueError as error:
                    raise PrepError(f"{origin}: {error}. Correct the row.") from None
                yield _MetadataRow(origin, fields, line.decode("utf-8-sig").replace("\r", " ").strip())
        else:
            for number, fields in enumerate(table.read_rows(0, None), 1):
                yield _MetadataRow(RowLocation(entry.location, number, "row"), fields, json.dumps(fields, default=str))
        file.confirm_unchanged()


@cache
def _compile_pattern(pattern: str) -> Callable[[str], Mapping[str, Any] | None]:
    return patterns.compile_template(pattern) if patterns.is_template(pattern) else patterns.compile_glob(pattern)
