"""Turn the receipts of a split into its next version."""

import msgspec

from zephon_prep.catalog.accounting import count_rows
from zephon_prep.catalog.files import TOKENIZER, describe_file, store_file
from zephon_prep.catalog.records import Version
from zephon_prep.catalog.versions import create_note, get_history, get_rejects_path
from zephon_prep.errors import PrepError
from zephon_prep.formats.litdata.index import FORMAT_VERSION
from zephon_prep.options.parsing import get_stored_options
from zephon_prep.pipeline.packers.description import describe_tokens
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.schema.kinds import encode_schema
from zephon_prep.schema.metadata import attach_metadata


def create_version(split: SplitBuild) -> Version:
    """Raises PrepError if the receipts do not make a valid dataset."""
    context, recipe, receipts, aggregator = split.context, split.recipe, split.get_receipts(), split.aggregator
    transform, tokenizer = context.resources.transform, context.resources.tokenizer
    if tokenizer:
        schema, extra = describe_tokens(recipe, receipts, tokenizer.name, str(split.directory))
    else:
        schema, extra = aggregator.compute_schema(receipts).to_arrow(), {}
        by_observations = {bytes(receipt.type_observations): receipt for receipt in receipts}
        entries = (entry for receipt in by_observations.values() for entry in receipt.decode_metadata())
        schema = attach_metadata(schema, entries)
    writers = [receipt for receipt in receipts if receipt.chunks and not tokenizer]
    inputs = (aggregator.receipts[receipt.input_key or receipt.key] for receipt in writers)
    distinct = {bytes(receipt.type_observations): receipt for receipt in inputs if receipt.parts}
    task_schemas = (
        (receipt.parts[0].location, aggregator.compute_schema([receipt]).to_arrow()) for receipt in distinct.values()
    )
    config = recipe.create_chunk_format().create_config(
        schema, task_schemas, recipe.chunk_size, bool(recipe.zstd_level)
    )
    version = Version(
        FORMAT_VERSION,
        create_note(split.head, receipts),
        get_history(split.head),
        recipe.compute_digest(),
        get_stored_options(context.options),
        config | extra,
        encode_schema(schema),
        receipts,
        transform=transform.label if transform else None,
        reader=context.resources.reader.label if context.resources.reader else None,
        split=split.name,
        val_shards=dict(split.val_shards),
        rules=context.rules,
        generation=context.generation,
        reasons=recipe.list_reasons(),
        files=[describe_file(TOKENIZER, tokenizer.compressed_definition)] if tokenizer else [],
    )
    _check_row_counts(version, split)
    return version


def _check_row_counts(version: Version, split: SplitBuild) -> None:
    counts = count_rows([version])
    expected = counts.read + counts.added - counts.merged - counts.rejected
    expected -= sum(counts.removed.values()) + counts.in_other_splits
    if counts.written != expected:
        raise PrepError(f"{split.directory} should have {expected:,} rows, but {counts.written:,} were written.")


def store_version_files(split: SplitBuild, version: Version) -> None:
    """Store the tokenizer, so that tokens can be decoded without it, and the list of rejected rows."""
    if tokenizer := split.context.resources.tokenizer:
        store_file(split.directory, TOKENIZER, tokenizer.compressed_definition)
    if path := get_rejects_path(split.directory, version):
        rejects = split.aggregator.list_rejects(version.receipts)
        lines = (
            {"file": origin.shard, origin.counted_in: origin.number, "reason": reason} for origin, reason in rejects
        )
        split.directory.storage.put(path, msgspec.json.Encoder().encode_lines(lines))
