"""Evaluate compiled expressions on a batch, with DuckDB. Workers import this only if the recipe has SQL."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, product

import duckdb
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.errors import PrepError
from zephon_prep.pipeline.filters.database import create_cursor
from zephon_prep.pipeline.filters.expressions import Expression
from zephon_prep.pipeline.filters.operands import BatchOperands
from zephon_prep.pipeline.filters.statistics import TEXT_PASSES
from zephon_prep.schema.values import from_numpy, view_values

# For an untyped null, a function such as year() cannot choose an overload. Any type gives the same null.
_NULL_TYPES = (pa.null(), pa.timestamp("us"), pa.int64(), pa.string(), pa.list_(pa.string()))
MAX_TYPE_COMBINATIONS = len(_NULL_TYPES) ** 4
# DuckDB gives these types to `n * 0.5` and to sums of integers. The lookahead excludes the keys of a struct.
_IMPLICIT_TYPES = re.compile(r"\b(?:(?P<decimal>DECIMAL\(\d+,\s?\d+\))|HUGEINT)(?=$|[,)\[])")


class _GroupQuery:
    """Evaluates several conditions on batches of one schema. Parsing and binding a query would cost 1 ms each time."""

    def __init__(self, cursor: duckdb.DuckDBPyConnection, group: Sequence[Expression], inputs: pa.RecordBatch) -> None:
        self._stream = _ArrowStreamSource(inputs)
        # CASE evaluates a branch only for the rows that no earlier branch took.
        branches = (f"WHEN ({condition.sql}) IS NOT TRUE THEN {number}" for number, condition in enumerate(group))
        self._relation = cursor.from_arrow(self._stream).project(f"CASE {' '.join(branches)} ELSE -1 END")

    def find_failures(self, inputs: pa.RecordBatch) -> npt.NDArray[np.int32]:
        self._stream.batch = inputs
        return view_values(_fetch_column(self._relation))


@dataclass
class _ArrowStreamSource:
    """A source with Arrow's PyCapsule interface, which DuckDB opens again for each execution."""

    batch: pa.RecordBatch

    def __arrow_c_schema__(self) -> object:
        return self.batch.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.batch.__arrow_c_stream__(requested_schema)


class SqlEvaluator:
    def __init__(self, conditions: Sequence[Expression]) -> None:
        self._cursor = create_cursor()
        self._groups = _group_conditions(conditions)
        self._queries: dict[tuple[Expression, pa.Schema], _GroupQuery] = {}  # by a group's first condition

    def compute_field(self, expression: Expression, operands: BatchOperands, location: str) -> pa.Array:
        """Return the value of `expression` in each row."""
        with _translate_errors(expression, location):
            if expression.root_class == "COLUMN_REF":  # a copy keeps types that DuckDB would change
                return operands.read_operand(*expression.operands.values())
            columns = {name: operands.read_operand(operand) for name, operand in expression.operands.items()}
            inputs = _create_inputs(columns, len(operands.rows))
            relation = self._bind_expression(expression.sql, inputs)
            sql_type = stored_type = str(relation.types[0])
            if expression.root_class != "CAST" and "decimal" not in str(inputs.schema.types):
                stored_type = _IMPLICIT_TYPES.sub(lambda match: "DOUBLE" if match["decimal"] else "BIGINT", sql_type)
            values = _fetch_column(relation if stored_type == sql_type else relation.project(f"#1::{stored_type}"))
        if values.null_count == len(values) and pa.null() in inputs.schema.types:  # the type would be arbitrary
            return pa.nulls(len(values))
        return pa.ExtensionArray.from_storage(pa.json_(), values) if sql_type == "JSON" else values

    def apply_conditions(self, operands: BatchOperands, location: str) -> Iterator[tuple[str, npt.NDArray[np.intp]]]:
        """Narrow `operands.kept_indices`, and yield the name of each condition with the indices that it removed."""
        for group in self._groups:
            if not len(indices := operands.kept_indices):
                return
            failures = self._find_failures(group, operands, location)
            operands.kept_indices = indices[failures < 0]
            for number in np.flatnonzero(np.bincount(failures + 1)[1:]).tolist():
                yield group[number].name, indices[failures == number]

    def _find_failures(self, group: list[Expression], operands: BatchOperands, location: str) -> npt.NDArray[np.int32]:
        """Return for each kept row the index of the first condition that is not true, or -1."""
        columns: dict[str, pa.Array] = {}
        for condition in group:
            with _translate_errors(condition, location):
                columns |= {
                    name: operands.read_operand(operand)
                    for name, operand in condition.operands.items()
                    if name not in columns
                }
        inputs = _create_inputs(columns, len(operands.kept_indices))
        if query := self._queries.get((group[0], inputs.schema)):
            with suppress(duckdb.Error):  # the separate queries find its cause
                return query.find_failures(inputs)
        failures = np.full(len(inputs), -1, np.int32)
        for number, condition in enumerate(group):
            with _translate_errors(condition, location):
                relation = self._bind_expression(condition.sql, inputs)
                if not _is_boolean(relation, [columns[name] for name in condition.operands]):
                    raise PrepError(
                        f"the result is {relation.types[0]}, but a condition must be true or false. "
                        "In a shell, quote the whole condition, since < and > are redirections"
                    )
                is_true = view_values(_fetch_column(relation.project("(#1 IS TRUE)::TINYINT"))).astype(bool)
            failures[np.flatnonzero(failures < 0)[~is_true]] = number
            inputs = inputs.take(from_numpy(np.flatnonzero(is_true)))
        with suppress(duckdb.BinderException):  # if an untyped null needs a type
            self._queries[group[0], inputs.schema] = _GroupQuery(self._cursor, group, inputs)
        return failures

    def _bind_expression(self, sql: str, inputs: pa.RecordBatch) -> duckdb.DuckDBPyRelation:
        """Return the relation that evaluates `sql`. Columns of untyped nulls get types only if it needs them."""
        null_indices = [index for index, data_type in enumerate(inputs.schema.types) if pa.types.is_null(data_type)]
        errors = []
        for null_types in islice(product(_NULL_TYPES, repeat=len(null_indices)), MAX_TYPE_COMBINATIONS):
            for index, data_type in zip(null_indices, null_types, strict=True):
                inputs = inputs.set_column(index, inputs.schema.names[index], pa.nulls(len(inputs), data_type))
            try:
                return self._cursor.from_arrow(inputs).project(sql)
            except duckdb.BinderException as error:
                errors.append(error)
        raise errors[0]


def _group_conditions(conditions: Sequence[Expression]) -> list[list[Expression]]:
    """Start a group at each condition that needs another text pass, so that this pass skips the removed rows."""
    groups: list[list[Expression]] = []
    earlier_passes: set[object] = set()
    for condition in conditions:
        passes = {(path, TEXT_PASSES[statistic]) for path, statistic in condition.operands.values() if statistic}
        if not groups or passes - earlier_passes:
            groups.append([])
        groups[-1].append(condition)
        earlier_passes |= passes
    return groups


def _create_inputs(columns: Mapping[str, pa.Array], row_count: int) -> pa.RecordBatch:
    """Return `columns` in types that DuckDB reads. A constant needs some column, for the row count."""
    arrays = [array.cast(pa.float32()) if pa.types.is_float16(array.type) else array for array in columns.values()]
    return pa.RecordBatch.from_arrays(arrays or [pa.nulls(row_count, pa.bool_())], list(columns) or ["unused"])


def _is_boolean(relation: duckdb.DuckDBPyRelation, operands: Sequence[pa.Array]) -> bool:
    """With an untyped null among its `operands`, a null result may have any type."""
    if str(relation.types[0]) == "BOOLEAN":
        return True
    has_untyped_null = any(pa.types.is_null(operand.type) for operand in operands)
    return has_untyped_null and not len(_fetch_column(relation).drop_null())


def _fetch_column(relation: duckdb.DuckDBPyRelation) -> pa.Array:
    return relation.to_arrow_table().column(0).combine_chunks()


@contextmanager
def _translate_errors(expression: Expression, location: str) -> Iterator[None]:
    """These errors end the build, since an expression that fails on one shard is likely to fail on most."""
    try:
        yield
    except (duckdb.Error, PrepError) as error:
        hint = " TRY_CAST gives null instead." if isinstance(error, duckdb.ConversionException) else ""
        raise PrepError(
            f"{expression.label} failed on {location}: {str(error).splitlines()[0].rstrip('.')}.{hint}"
        ) from None
