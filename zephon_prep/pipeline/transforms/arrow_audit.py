"""Make pyarrow's public readers and writers raise an audit event: they open files in C++, which raises none."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import pyarrow as pa
from pyarrow import csv, feather, fs, json, parquet

from zephon_prep.storage import urls

EVENT = "zephon_prep.arrow_open"
_READ, _WRITE = os.O_RDONLY, os.O_WRONLY | os.O_TRUNC
# Owner, function, position and name of its path parameter, and flags. parquet.read_table uses the first two.
_FUNCTIONS = [
    (parquet.ParquetDataset, "__init__", 1, "path_or_paths", _READ),
    (parquet.ParquetFile, "__init__", 1, "source", _READ),
    (parquet.ParquetWriter, "__init__", 1, "where", _WRITE),
    (csv, "read_csv", 0, "input_file", _READ),
    (csv, "open_csv", 0, "input_file", _READ),
    (csv, "write_csv", 1, "output_file", _WRITE),
    (json, "read_json", 0, "input_file", _READ),
    (json, "open_json", 0, "input_file", _READ),
    (feather, "read_table", 0, "source", _READ),
    (feather, "write_feather", 1, "dest", _WRITE),
    (pa.ipc, "open_file", 0, "source", _READ),
    (pa.ipc, "open_stream", 0, "source", _READ),
    (pa.ipc, "new_file", 0, "sink", _WRITE),
    (pa.ipc, "new_stream", 0, "sink", _WRITE),
    (pa, "memory_map", 0, "path", _READ),
    (pa, "input_stream", 0, "source", _READ),
    (pa, "output_stream", 0, "source", _WRITE),
]


def add_audit_events() -> None:
    for owner, name, position, parameter, flags in _FUNCTIONS:
        setattr(owner, name, _wrap_function(getattr(owner, name), position, parameter, flags))


def _wrap_function(function: Callable[..., Any], position: int, parameter: str, flags: int) -> Callable[..., Any]:
    @wraps(function)
    def call_with_event(*arguments: Any, **options: Any) -> Any:
        source = arguments[position] if position < len(arguments) else options.get(parameter)
        if isinstance(options.get("filesystem"), fs.LocalFileSystem | None):
            for path in source if isinstance(source, list) else [source]:
                if isinstance(path, str | os.PathLike) and urls.get_scheme(os.fspath(path)) in ("", "file"):
                    sys.audit(EVENT, urls.make_absolute(path), flags)
        return function(*arguments, **options)

    return call_with_event
