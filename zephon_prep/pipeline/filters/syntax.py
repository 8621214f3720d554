"""Convert between an SQL expression and the syntax tree of DuckDB's parser, and check its function calls."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from zephon_prep.errors import quote_name, suggest_name
from zephon_prep.pipeline.filters.database import create_cursor
from zephon_prep.pipeline.filters.statistics import TEXT_PASSES

type Node = dict[str, Any]

_ROW_RULE = "An expression can use only the fields of one row"
_REJECTED_CLASSES = {
    "SUBQUERY": f"subqueries are not allowed. {_ROW_RULE}",
    "WINDOW": f"window functions are not allowed. {_ROW_RULE}",
    "STAR": "* and COLUMNS are not allowed. Name each field",
    "POSITIONAL_REFERENCE": "positional references are not allowed. Name each field",
    "PARAMETER": "parameters are not allowed",
}
# The parser reads these as field names. `user` is omitted, since it is a common one.
_SESSION_KEYWORDS = {
    *(f"current_{name}" for name in ("date", "time", "timestamp", "catalog", "schema", "role", "user")),
    *("localtime", "localtimestamp", "session_user"),
}


class ExpressionError(Exception):
    """Why an expression is invalid. The caller adds the flag that gave it."""


class _Overload(NamedTuple):
    kind: str
    stability: str | None
    macro_definition: str | None


class SqlParser:
    def __init__(self) -> None:
        self._cursor = create_cursor()
        self._template = self._parse_select("NULL")["statements"][0]["node"]

    def parse_expression(self, sql: str) -> Node:
        """Raises ExpressionError unless `sql` is exactly one expression."""
        if (result := self._parse_select(sql))["error"]:
            raise ExpressionError(
                result["error_message"] if result["error_type"] == "parser" else "expected one expression"
            )
        select, *others = (statement["node"] for statement in result["statements"])
        expressions = select.get("select_list", [])
        has_clauses = select != self._template | {"select_list": expressions}
        if others or has_clauses or len(expressions) != 1 or expressions[0]["alias"]:
            raise ExpressionError("expected one expression, without an alias, a clause or another statement")
        expression: Node = expressions[0]
        return expression

    def format_expression(self, node: Node) -> str:
        tree = {"error": False, "statements": [{"node": self._template | {"select_list": [node]}}]}
        return self._call_function("json_deserialize_sql", json.dumps(tree)).removeprefix("SELECT ")

    def check_expression(self, root: Node) -> None:
        """Raise ExpressionError unless the value of `root` depends on one row alone."""
        for node in _walk_nodes(root):
            if node["class"] in _REJECTED_CLASSES:
                raise ExpressionError(_REJECTED_CLASSES[node["class"]])
            if node["class"] == "COLUMN_REF" and (name := node["column_names"][0].lower()) in _SESSION_KEYWORDS:
                if node["query_location_length"] == len(name):  # neither quoted nor followed by a key
                    raise _create_determinism_error(name)
            elif node["class"] == "FUNCTION" and not node["is_operator"]:
                self._check_call(node)

    def _check_call(self, node: Node) -> None:
        if (name := node["function_name"].lower()) in TEXT_PASSES:
            return
        if not (overloads := self._functions.get(name)):
            hint = suggest_name(name, [*self._functions, *TEXT_PASSES])
            raise ExpressionError(f"there is no function {quote_name(name)}.{hint}")
        # DuckDB marks each overload that takes a time zone as unstable, and age(t), which reads the clock, as stable.
        stabilities = {overload.stability for overload in overloads if overload.kind == "scalar"}
        argument_count = len(node["arguments"]) + len(list_receiver_names(node)[:1])
        if (stabilities and "CONSISTENT" not in stabilities) or (name == "age" and argument_count == 1):
            raise _create_determinism_error(f"{name}()")
        definitions = [overload.macro_definition for overload in overloads if overload.kind == "macro"]
        if not (stabilities or definitions):
            raise ExpressionError(f"{name}() reads or returns several rows. {_ROW_RULE}")
        for definition in () if stabilities else filter(None, definitions):
            try:
                self.check_expression(self.parse_expression(definition))
            except ExpressionError as error:
                raise ExpressionError(f"in {name}(), {error}") from None

    @cached_property
    def _functions(self) -> dict[str, list[_Overload]]:
        """DuckDB's functions by name. Listing them takes 40 ms, which a plain comparison avoids."""
        query = (
            "SELECT DISTINCT lower(function_name), function_type, stability, macro_definition FROM duckdb_functions()"
        )
        functions = defaultdict(list)
        for name, *overload in self._cursor.execute(query).fetchall():
            functions[name].append(_Overload(*overload))
        return dict(functions)

    def _parse_select(self, sql: str) -> Node:
        result: Node = json.loads(self._call_function("json_serialize_sql", f"SELECT {sql}"))
        return result

    def _call_function(self, name: str, argument: str) -> str:
        return str(self._cursor.execute(f"SELECT {name}(?)", [argument]).fetchall()[0][0])


def list_receiver_names(call: Node) -> list[str]:
    """Return the path of the field in a call such as `meta.title.lower()`, which the parser reads as a schema."""
    qualifiers: list[str] = call["qualified_name"]["path"][:-1]
    return [] if qualifiers in (["main"], ["system", "main"]) else qualifiers


def _walk_nodes(value: Any) -> Iterator[Node]:
    if isinstance(value, dict) and "class" in value:
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _walk_nodes(child)


def _create_determinism_error(name: str) -> ExpressionError:
    return ExpressionError(
        f"{name} is nondeterministic, so another run could give other rows. Use a constant or a field"
    )
