"""Resolve the filters once, on the driver."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from zephon_prep.catalog.accounting import BUILT_IN_REASONS, DROP, count_rows
from zephon_prep.catalog.records import Version
from zephon_prep.errors import PrepError, UsageError, quote_name
from zephon_prep.options.build import BuildOptions
from zephon_prep.options.filters import parse_condition, parse_field_path
from zephon_prep.pipeline.broadcast import Broadcast
from zephon_prep.pipeline.filters.drop_list import DropList
from zephon_prep.pipeline.filters.expressions import SOURCE_PATH, Expression, ExpressionCompiler
from zephon_prep.pipeline.filters.fields import FieldPath
from zephon_prep.pipeline.filters.settings import Filters

log = logging.getLogger("zephon_prep")


@dataclass(frozen=True)
class ResolvedFilters:
    settings: Filters
    broadcasts: list[Broadcast]  # the values of each of `settings.drop_lists`
    assignments: list[Expression]
    conditions: list[Expression]
    empty_lists: list[str]  # the fields whose --drop list is an empty file

    def check_empty_lists(self, published: Iterable[Version], options: BuildOptions) -> None:
        """Raise PrepError if a list is empty, as a failed export leaves it, and dropped rows might return."""
        if not self.empty_lists or options.allow_removed or options.rebuild:
            return
        for version in published:
            if count_rows([version]).removed.get(DROP) and not set(self.empty_lists).isdisjoint(version.job["drop"]):
                raise PrepError(
                    f"the list of --drop {quote_name(self.empty_lists[0])} is an empty file, but version "
                    f"{version.note.number} dropped rows, which could return. Restore it, or pass --allow-removed."
                )


def resolve_filters(options: BuildOptions) -> ResolvedFilters | None:
    """Raises UsageError for invalid SQL, and PrepError for a list that cannot be read."""
    if not (options.where or options.set or options.drop):
        return None
    assignments, conditions = _compile_expressions(options)
    storage = options.create_source_storage()
    lists = {
        parse_field_path(field): DropList(field, location.removeprefix("@"), storage)
        for field, location in sorted(options.drop.items())
    }
    settings = Filters(
        tuple((path, drop_list.digest) for path, drop_list in lists.items()),
        tuple(options.set.items()),
        tuple(map(parse_condition, options.where)),
        tuple(dict.fromkeys([*lists, *_list_source_fields(assignments, conditions)])),
    )
    _check_computed_fields(options, settings, [*assignments, *conditions])
    broadcasts = [Broadcast(drop_list.encode_values) for drop_list in lists.values()]
    empty_lists = [field for field in options.drop if lists[parse_field_path(field)].is_empty]
    return ResolvedFilters(settings, broadcasts, assignments, conditions, empty_lists)


def _compile_expressions(options: BuildOptions) -> tuple[list[Expression], list[Expression]]:
    if not (options.where or options.set):
        return [], []
    compiler = ExpressionCompiler()
    assignments = [compiler.compile_expression("--set", name, sql) for name, sql in options.set.items()]
    conditions = [compiler.compile_expression("--where", *parse_condition(text)) for text in options.where]
    for condition in (condition for condition in conditions if condition.name in BUILT_IN_REASONS):
        raise UsageError(f"{condition.label} has the name of a built-in reason. Give it another, as NAME:SQL.")
    return assignments, conditions


def _list_source_fields(assignments: Sequence[Expression], conditions: Sequence[Expression]) -> list[FieldPath]:
    """Return the paths that the expressions read before any --set replaces their field."""
    paths: list[FieldPath] = []
    for index, expression in enumerate([*assignments, *conditions]):
        computed = {assignment.name for assignment in assignments[:index]}
        paths += (path for path, _ in expression.operands.values() if path != SOURCE_PATH and path[0] not in computed)
    return paths


def _check_computed_fields(options: BuildOptions, settings: Filters, expressions: Sequence[Expression]) -> None:
    if SOURCE_PATH[0] in options.set:
        raise UsageError(f"--set cannot compute {SOURCE_PATH[0]}, which is the shard's name. Choose another field.")
    used = {path[0] for expression in expressions for path, _ in expression.operands.values()}
    for name in options.set:
        if name in options.cast and all(path[0] != name for path in settings.source_fields):
            raise UsageError(f"--cast applies before --set computes {quote_name(name)}. Use CAST in its SQL.")
        if options.columns and name not in {*options.columns, *used}:
            log.warning("--set computes %s, which is not stored unless --columns names it.", quote_name(name))
