"""Compile the expressions of --set and --where.

Each field reference and each call of a text statistic becomes a column, which the evaluator provides. So DuckDB sees
only the values that are named, and its case-insensitive names and strict struct keys do not apply to fields.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from zephon_prep.errors import UsageError, quote_name
from zephon_prep.pipeline.filters.fields import FieldPath
from zephon_prep.pipeline.filters.statistics import TEXT_PASSES
from zephon_prep.pipeline.filters.syntax import ExpressionError, Node, SqlParser, list_receiver_names

SOURCE_PATH = ("_source",)  # reads as the shard's name


class Operand(NamedTuple):
    path: FieldPath
    statistic: str | None = None  # of the text at `path`


@dataclass(frozen=True, eq=False)
class Expression:
    flag: str
    name: str  # the field of --set, or the reason of --where
    sql: str
    operands: dict[str, Operand]  # by their column in `sql`
    root_class: str  # of its syntax tree

    @property
    def label(self) -> str:
        return f"{self.flag} {quote_name(self.name)}"


class ExpressionCompiler:
    """An operand has the same column in all expressions of one compiler, so that they can share a query."""

    def __init__(self) -> None:
        self._parser = SqlParser()
        self._columns: dict[Operand, str] = {}
        self._operands: dict[str, Operand] = {}  # of the current expression

    def compile_expression(self, flag: str, name: str, sql: str) -> Expression:
        """Raises UsageError."""
        self._operands = {}
        try:
            root = self._parser.parse_expression(sql)
            self._parser.check_expression(root)
            root = self._replace_operands(root, frozenset())
        except ExpressionError as error:
            problem = str(error) if str(error).endswith((".", "?")) else f"{error}."
            raise UsageError(f"{flag} {quote_name(name)}: {problem}") from None
        except RecursionError:
            raise UsageError(f"{flag} {quote_name(name)} is nested too deeply.") from None
        return Expression(flag, name, self._parser.format_expression(root), self._operands, root["class"])

    def _replace_operands(self, value: Any, parameters: frozenset[str]) -> Any:
        """Return `value`, a part of a syntax tree, with columns for its operands. `parameters` are those of lambdas."""
        if isinstance(value, list):
            return [self._replace_operands(item, parameters) for item in value]
        if not isinstance(value, dict):
            return value
        if path := _get_path(value, parameters):
            return self._create_column(Operand(path), value["alias"])
        if value.get("class") == "LAMBDA" and value["syntax_type"] == "LAMBDA_KEYWORD":
            references = [item["expression"] for item in value["lhs"].get("arguments", ())] or [value["lhs"]]
            parameters |= {reference["column_names"][0].lower() for reference in references}
        elif value.get("class") == "FUNCTION":
            value = self._make_receiver_explicit(value)
            if (name := value["function_name"].lower()) in TEXT_PASSES:
                paths = [_get_path(argument["expression"], parameters) for argument in value["arguments"]]
                if len(paths) != 1 or not paths[0]:
                    raise ExpressionError(f"{name}() takes one field. Compute any other text with --set first")
                return self._create_column(Operand(paths[0], name), value["alias"])
        return {key: self._replace_operands(child, parameters) for key, child in value.items()}

    def _make_receiver_explicit(self, call: Node) -> Node:
        """Turn `text.lower()` into `lower(text)`."""
        if not (names := list_receiver_names(call)):
            return call
        plain = self._parser.parse_expression(f"{quote_identifier(call['function_name'])}(receiver)")
        plain["arguments"][0]["expression"]["column_names"] = names
        return plain | {"arguments": plain["arguments"] + call["arguments"], "alias": call["alias"]}

    def _create_column(self, operand: Operand, alias: str) -> Node:
        if operand not in self._columns:
            column = f"{operand.statistic}({'.'.join(operand.path)})" if operand.statistic else ".".join(operand.path)
            while column.lower() in map(str.lower, self._columns.values()):
                column += "_"
            self._columns[operand] = column
        self._operands[column := self._columns[operand]] = operand
        return {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": alias, "column_names": [column]}


def _get_path(node: Node, parameters: frozenset[str]) -> FieldPath:
    """Return the path of a reference such as `meta.year` or `meta['year']`, or () for any other node."""
    if node.get("class") == "COLUMN_REF":
        return () if node["column_names"][0].lower() in parameters else tuple(node["column_names"])
    if node.get("class") == "OPERATOR" and node["type"] in ("ARRAY_EXTRACT", "STRUCT_EXTRACT"):
        parent, key = node["children"]
        if key.get("literal", {}).get("kind") == "STRING" and (path := _get_path(parent, parameters)):
            return *path, key["literal"]["text"]
    return ()


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
