"""--decontaminate: remove the rows that overlap an evaluation set."""

from collections import Counter
from collections.abc import Collection, Sequence

from zephon_prep.catalog.accounting import CONTAMINATED
from zephon_prep.catalog.records import PartRecord
from zephon_prep.errors import PrepError, format_list, quote_name, suggest_name
from zephon_prep.pipeline.operators.base import Batch, Operator, TaskContext
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.text.extraction import can_hold_strings, extract_text
from zephon_prep.pipeline.text.overlap import SequenceIndex
from zephon_prep.schema.observations import format_cast_flag
from zephon_prep.schema.values import get_validity


class RemoveContaminatedRows(Operator):
    """Checks the text field. Its errors are fatal, because a wrong --text-field is wrong for every shard."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        assert context.resources.evaluation_index
        [broadcast] = context.resources.evaluation_index.broadcasts
        self._index = SequenceIndex(broadcast.load(context.directory))

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.decontamination)

    def apply(self, batch: Batch) -> list[Batch]:
        rows, name, shard = batch.rows, self.recipe.text_field, batch.origin.shard
        record = self.context.records[shard]
        if name not in rows.schema.names or rows.column(name).null_count == len(rows):
            record.without_text += len(rows)
            return [batch]
        if not can_hold_strings((values := rows.column(name)).type):
            is_computed = self.recipe.describe_producer(name)
            remedy = "" if is_computed else f", or convert it with {format_cast_flag((name,), 'string')}"
            raise PrepError(
                f"--decontaminate checks the field {quote_name(name)}, which is {values.type} in {shard}, not text. "
                f"Name another with --text-field{remedy}."
            )
        texts = extract_text(values)
        record.without_text += texts.null_count
        is_kept = ~(self._index.match_texts(texts) & get_validity(texts))
        return [batch._replace(rows=self.context.removals.remove_rows(rows, is_kept, CONTAMINATED, shard))]


def check_shard_texts(parts: Sequence[PartRecord], text_field: str, field_names: Collection[str]) -> None:
    """Raise PrepError for shards that have rows but no text, which may be under another name and so go unchecked."""
    text_counts: Counter[str] = Counter()
    for part in parts:
        row_count = part.output_rows + part.in_other_split + part.removed.get(CONTAMINATED, 0)
        text_counts[part.location] += row_count - part.without_text
    if locations := sorted({part.location for part in parts if part.without_text and not text_counts[part.location]}):
        hint = "" if text_field in field_names else suggest_name(text_field, field_names)
        raise PrepError(
            f"--decontaminate checks the field {quote_name(text_field)}, but no row of these shards has text there."
            f"{hint} Name the text with --text-field, or remove such rows with --where:{format_list(locations)}"
        )
