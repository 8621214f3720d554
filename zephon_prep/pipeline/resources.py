"""The code, tokenizer and lists of a build: a recipe has their digests, and a task needs them in full."""

import sys
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from zephon_prep.catalog.records import Rules
from zephon_prep.catalog.splits import TRAIN, VAL
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.broadcast import Broadcast
from zephon_prep.pipeline.filters.resolution import ResolvedFilters, resolve_filters
from zephon_prep.pipeline.recipe import Dedup, Recipe
from zephon_prep.pipeline.text.evaluation_sets import EvaluationIndex, index_evaluation_sets
from zephon_prep.pipeline.text.words import HASH_VERSION
from zephon_prep.pipeline.tokens.tokenizer import Tokenizer, find_tokenizer
from zephon_prep.pipeline.transforms.chain import TransformChain, resolve_code
from zephon_prep.pipeline.transforms.transform import Transform
from zephon_prep.schema.json_shapes import select_outermost

DEFAULT_SIMILARITY = 0.8


@dataclass(frozen=True)
class WorkerResources:
    transform: TransformChain | None = None
    tokenizer: Tokenizer | None = None
    reader: Transform | None = None
    filters: ResolvedFilters | None = None
    evaluation_index: EvaluationIndex | None = None

    @classmethod
    def resolve(cls, options: BuildOptions) -> Self:
        transform, reader = resolve_code(options.transform, options.reader, options.transform_input)
        tokenizer = find_tokenizer(options) if options.tokenizer else None
        filters = resolve_filters(options)
        evaluation_index = index_evaluation_sets(options) if options.decontaminate else None
        return cls(transform, tokenizer, reader, filters, evaluation_index)

    def list_broadcasts(self) -> list[Broadcast]:
        return [item for owner in (self.filters, self.evaluation_index) if owner for item in owner.broadcasts]

    def create_recipe(self, options: BuildOptions, rules: Rules, split: str) -> Recipe:
        level = str(options.compression).partition(":")[2]
        tokens = self.tokenizer.get_tokens(rules) if self.tokenizer else None
        chat_paths = (
            tokens.list_json_paths(options.content_field, options.cast) if tokens and rules.exact_values else []
        )
        recipe = Recipe(
            chunk_size=int(options.chunk_size),
            zstd_level=int(level) if level else None,
            columns=options.columns,
            casts=options.cast,
            transform=self.transform.digest if self.transform else None,
            transform_format=options.transform_format,
            tokens=tokens,
            text_field=sys.intern(options.content_field),  # the digest omits the default by identity
            packing=options.packer_name,
            layout=options.layout,
            shuffle=options.shuffle,
            pack_remainders=bool(self.tokenizer) and rules.pack_remainders,
            reader=self.reader.digest if self.reader else None,
            partition_columns=rules.partition_columns,
            exact_values=rules.exact_values,
            json_fields=select_outermost([*rules.json_fields, *chat_paths]) if chat_paths else rules.json_fields,
            filters=self.filters.settings if self.filters else None,
            batch_rows=options.batch_rows,
            decontamination=self.evaluation_index.digest if self.evaluation_index else None,
            dedup=get_dedup(options),
        )
        if not options.val_fraction or split not in ("", TRAIN, VAL):  # the sources' own test split is not divided
            return recipe
        # Where the stored text equals the source's key, the recipe and so the receipt keys are those of format 1.
        key = options.split_field
        is_changed = recipe.transform or recipe.filters
        is_stored_text = not is_changed and key == recipe.text_field and key in (recipe.columns or [key])
        val_key = key if rules.split_source_rows and not is_stored_text else None
        return replace(recipe, val_fraction=options.val_fraction, is_val=split == VAL, val_key=val_key)


def get_dedup(options: BuildOptions) -> Dedup | None:
    if not options.dedup:
        return None
    key = options.content_field if options.dedup_key is None else options.dedup_key
    if options.dedup == "exact":
        return Dedup(options.dedup, key)
    return Dedup(options.dedup, key, options.similarity or DEFAULT_SIMILARITY, HASH_VERSION)
