"""Reject Delta Lake, Iceberg and Hudi tables, whose directories also hold deleted and replaced rows."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from zephon_prep.errors import PrepError
from zephon_prep.sources.partitions import is_partition
from zephon_prep.storage import Storage, urls

_LOG_DIRECTORIES = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi", "metadata": "an Iceberg"}
_ICEBERG_METADATA = re.compile(r"(^|/)metadata/(v[0-9]+|[0-9]+-[0-9a-f-]+)(\.gz)?\.metadata\.json(\.gz)?$")
_LIVE_FILES = {
    "_delta_log": "deltalake.DeltaTable(path).file_uris()",
    ".hoodie": "a Hudi snapshot query",
    "metadata": "pyiceberg's table.scan().plan_files()",
}


def reject_tables(
    base: str, names: Collection[str], directories: Iterable[str], selected: Collection[str], storage: Storage
) -> None:
    """Raise PrepError if a `selected` file is in a table. `names` and `directories` are all that were listed."""
    parents = {name.rpartition("/")[0] for name in names}
    logs = {name.rpartition("/")[0] for name in names if _ICEBERG_METADATA.search(name)}
    for directory in {*directories, *parents}:
        root, _, leaf = directory.rpartition("/")
        is_unlisted = leaf == "metadata" and directory not in parents  # a glob did not descend into it
        if leaf in ("_delta_log", ".hoodie") or (is_unlisted and _has_log(urls.join(base, root), leaf, storage)):
            logs.add(directory)
    for root, separator, log in (directory.rpartition("/") for directory in sorted(logs)):
        if any(name.startswith(root + separator) for name in selected):
            raise _create_table_error(urls.join(base, root).rstrip("/"), log)
    if selected:
        reject_enclosing_table(base, storage, is_listed=True)


def reject_enclosing_table(directory: str, storage: Storage, is_listed: bool = False) -> None:
    """Raise PrepError if `directory` is a table's root, its data directory or one of its partitions."""
    root = directory
    while is_partition(root.rpartition("/")[2]):
        root = urls.get_parent(root)
    candidates = [] if is_listed and root == directory else [(root, "_delta_log"), (root, ".hoodie")]
    if root.endswith("/data") and not root.endswith("://data"):
        candidates.append((urls.get_parent(root), "metadata"))
    for table, log in candidates:
        if _has_log(table, log, storage):
            raise _create_table_error(table, log)


def _has_log(table: str, log: str, storage: Storage) -> bool:
    with suppress(PrepError):  # the credentials may cover only the source
        entries = storage.list_files(urls.join(table, log))
        return any(log != "metadata" or _ICEBERG_METADATA.search(entry.url) for entry in entries)
    return False


def _create_table_error(table: str, log: str) -> PrepError:
    return PrepError(
        f"{urls.redact_url(table)} is {_LOG_DIRECTORIES[log]} table, whose files also hold deleted and replaced rows. "
        f"Export it to Parquet. Or, if it has no row-level deletes, write the paths of its live files, from "
        f"{_LIVE_FILES[log]}, to a list and pass that as @list.txt."
    )
