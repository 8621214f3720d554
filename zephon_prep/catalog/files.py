"""Store and read the content-addressed files that receipts and versions name."""

from collections.abc import Buffer
from contextlib import suppress

from xxhash import xxh3_128

from zephon_prep.catalog.directory import FILES, DatasetDirectory
from zephon_prep.catalog.records import StoredFile
from zephon_prep.errors import NotFoundError, PrepError, StalePlanError

TOKENIZER = "tokenizer"  # the kind of a zstd-compressed tokenizer.json

type Subdirectory = tuple[str, ...]


def describe_file(kind: str, *parts: Buffer, rows: int = 0) -> StoredFile:
    digest = xxh3_128()
    for part in parts:
        digest.update(memoryview(part))
    return StoredFile(f"{digest.hexdigest()}.{kind}", sum(memoryview(part).nbytes for part in parts), rows)


def store_file(
    directory: DatasetDirectory, kind: str, *parts: Buffer, rows: int = 0, subdirectory: Subdirectory = FILES
) -> StoredFile:
    """Store the concatenation of `parts`. `kind` is a word of lowercase letters."""
    file = describe_file(kind, *parts, rows=rows)
    views = (memoryview(part).cast("B") for part in parts if memoryview(part).nbytes)
    directory.storage.put(directory.get_path(*subdirectory, file.filename), *views)
    return file


def read_intact_file(directory: DatasetDirectory, file: StoredFile, subdirectory: Subdirectory = FILES) -> bytes | None:
    """Return the content of `file`, or None if it is missing or corrupt."""
    with suppress(NotFoundError):
        data = directory.storage.read(directory.get_path(*subdirectory, file.filename))
        if describe_file(file.kind, data).filename == file.filename:
            return data
    return None


def read_task_input(directory: DatasetDirectory, file: StoredFile, subdirectory: Subdirectory = FILES) -> bytes:
    """Return the content of `file`, or delete it and raise StalePlanError, so that its task runs again."""
    if (data := read_intact_file(directory, file, subdirectory)) is not None:
        return data
    with suppress(PrepError):
        directory.storage.delete(directory.get_path(*subdirectory, file.filename))
    raise StalePlanError(f"{'/'.join([str(directory), *subdirectory, file.filename])} is missing or corrupt.")
