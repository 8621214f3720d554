"""Drop the fields that were read only for a filter or a split."""

from zephon_prep.pipeline.operators.base import Batch, Operator
from zephon_prep.pipeline.recipe import Recipe


class SelectColumns(Operator):
    changes_schema = True

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.columns and (recipe.filters or recipe.val_key is not None))

    def apply(self, batch: Batch) -> list[Batch]:
        names = [name for name in batch.rows.schema.names if name in (self.recipe.columns or ())]
        return [batch._replace(rows=batch.rows.select(names))]
