"""Describe the fields of a few JSON lines as `build` would store them."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from zephon_prep.errors import RowLocation
from zephon_prep.formats.jsonl.rows import RowObserver, parse_line
from zephon_prep.schema.casts import BadValueError, Selection
from zephon_prep.schema.json_shapes import JsonShapes, select_outermost
from zephon_prep.schema.observations import Schema, SchemaError


def infer_fields(lines: Sequence[tuple[RowLocation, bytes]]) -> tuple[list[pa.Field], list[str]]:
    """Return the fields of `lines`, with the JSON type for irregular ones, and a message for each bad line."""
    shapes, selection = JsonShapes(), Selection(exact_values=True)
    for origin, line in lines:
        with suppress(BadValueError):
            observer = RowObserver(parse_line(line), line, selection, origin)
            shapes.add_all((path, kind, origin) for path, kind in observer.shapes)
    schema, problems = Schema(), []
    selection = Selection(exact_values=True, json_fields=select_outermost(shapes.irregular))
    for origin, line in lines:
        try:
            schema.add_all(RowObserver(parse_line(line), line, selection, origin).observations, origin)
        except (BadValueError, SchemaError) as error:
            problems.append(f"{origin}: {error}" if isinstance(error, BadValueError) else str(error))
    return list(schema.to_arrow()), problems
