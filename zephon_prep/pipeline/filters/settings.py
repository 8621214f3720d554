"""The part of a recipe that describes its filters."""

from msgspec import Struct

from zephon_prep.catalog import accounting
from zephon_prep.pipeline.filters.fields import FieldPath


class Filters(Struct, frozen=True, omit_defaults=True):
    """Its field names are hashed into receipt keys."""

    drop_lists: tuple[tuple[FieldPath, str], ...] = ()  # each field, and the digest of its list
    assignments: tuple[tuple[str, str], ...] = ()  # each field of --set, and its SQL
    conditions: tuple[tuple[str, str], ...] = ()  # each reason of --where, and its SQL
    source_fields: tuple[FieldPath, ...] = ()  # that any of these reads

    @property
    def has_sql(self) -> bool:
        return bool(self.assignments or self.conditions)

    @property
    def computed_fields(self) -> set[str]:
        return {name for name, _ in self.assignments}

    def list_columns_read(self, columns: list[str]) -> list[str]:
        """Return the source fields that are needed to produce `columns`."""
        copied = (name for name in columns if name not in self.computed_fields)
        return list(dict.fromkeys([*copied, *(path[0] for path in self.source_fields)]))

    def list_reasons(self) -> list[str]:
        return [*([accounting.DROP] if self.drop_lists else ()), *(reason for reason, _ in self.conditions)]
