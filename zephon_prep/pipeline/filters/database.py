"""The in-memory DuckDB database of a process."""

from functools import cache
from typing import TYPE_CHECKING

from zephon_prep.errors import import_extra

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_CONFIG = {
    "threads": 1,
    "async_threads": 0,  # so that the driver still has one thread, and its workers can be forks
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}


def create_cursor() -> DuckDBPyConnection:
    """Return a cursor for the calling thread. Raises PrepError without the "sql" extra."""
    return _open_database().cursor()


@cache
def _open_database() -> DuckDBPyConnection:
    connection: DuckDBPyConnection = import_extra("duckdb", "sql").connect(config=_CONFIG)
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")  # not the machine's
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    return connection
