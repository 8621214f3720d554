"""Give every worker one large value, which the driver builds once and only if a task runs."""

from collections.abc import Buffer, Callable

from cachetools import LRUCache

from zephon_prep.catalog.directory import SCRATCH, DatasetDirectory
from zephon_prep.catalog.files import read_task_input, store_file
from zephon_prep.catalog.records import StoredFile

_loaded: LRUCache[StoredFile, bytes] = LRUCache(8)  # in a worker


class Broadcast:
    """The value travels as a scratch file. A pickled instance holds only that file's name."""

    def __init__(self, create_data: Callable[[], Buffer]) -> None:
        self._create_data = create_data
        self._data: Buffer | None = None
        self._file: StoredFile | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"_file": self._file, "_data": None}

    def store(self, directory: DatasetDirectory) -> None:
        self._file = store_file(directory, "broadcast", self._get_data(), subdirectory=SCRATCH)

    def load(self, directory: DatasetDirectory) -> Buffer:
        """Return the value. A worker reads it once."""
        if hasattr(self, "_create_data"):  # in the driver
            return self._get_data()
        assert self._file
        if self._file not in _loaded:
            _loaded[self._file] = read_task_input(directory, self._file, SCRATCH)
        return _loaded[self._file]

    def _get_data(self) -> Buffer:
        if self._data is None:
            self._data = self._create_data()
        return self._data
