"""Tell a whole table, written as one JSON object on one line, from a JSONL file with one row."""

from typing import Any

from zephon_prep.errors import DataError, quote_name
from zephon_prep.formats.jsonl.rows import parse_line


def reject_table_document(line: bytes, location: str) -> None:
    """Raise DataError if `line`, the only one in its file, may hold many rows."""
    try:
        document = parse_line(line)
    except ValueError:
        return  # the decoder reports it
    if path := _find_row_list(document):
        selector = "".join(f".{quote_name(key)}" for key in path)
        remedy = f"If its rows are the items of {selector}, extract them with `jq -c '{selector}[]'`."
    elif document and all(key.isdecimal() or isinstance(value, dict | list) for key, value in document.items()):
        remedy = 'If it is a table, write one row a line, as pandas\' to_json(orient="records", lines=True) does.'
    else:
        return
    raise DataError(
        f"{location} is one JSON document that has the shape of a table. {remedy} "
        "If it is a single row, give the file the suffix .jsonl."
    )


def _find_row_list(document: dict[str, Any]) -> tuple[str, ...] | None:
    """Return the keys that lead to the shallowest list of objects or of lists."""
    objects: list[tuple[tuple[str, ...], dict[str, Any]]] = [((), document)]
    for path, members in objects:
        for key, value in members.items():
            if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
                return (*path, key)
            if isinstance(value, dict):
                objects.append(((*path, key), value))
    return None
