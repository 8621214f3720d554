"""The rules by which a build lists its sources, and what a dataset records of them."""

from collections.abc import Collection

from msgspec.structs import replace

from zephon_prep.catalog.records import Rules, Version
from zephon_prep.errors import PrepError, UsageError, quote_name, suggest_name
from zephon_prep.formats.registry import SOURCE_FORMATS
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.state import BuildContext
from zephon_prep.sources.partitions import infer_partition_columns
from zephon_prep.sources.shards import ListingRules, SourceListing


def get_listing_rules(options: BuildOptions, rules: Rules) -> ListingRules:
    known = [name for name in SOURCE_FORMATS if name != "reader"]
    for name in options.format or ():
        if name not in known:
            hint = suggest_name(name, known)
            raise UsageError(f"--format {quote_name(name)} is unknown.{hint} The formats are {', '.join(known)}.")
    formats, has_reader = options.format or rules.formats, options.reader is not None
    if not rules.detect_layouts and (options.format or options.config or has_reader):
        raise PrepError(
            "this dataset keeps the directory rules of version 0.1, which have no --format, --config or --reader. "
            "Run `build` with --rebuild."
        )
    return ListingRules(formats, bool(options.format), options.config, rules.detect_layouts, has_reader)


def record_listing(context: BuildContext, listing: SourceListing, published: Collection[Version]) -> Rules:
    """Return `context.rules` with the formats and partition columns of `listing`.

    Raises PrepError if the sources would change the partition columns of the `published` versions.
    """
    rules, options = context.rules, context.options
    if not rules.detect_layouts or not listing.shards:
        return rules
    published = () if options.rebuild else published
    recorded = rules.partition_columns if published else {}
    columns = infer_partition_columns(listing.shards, context.create_recipe("").columns_read, recorded)
    if columns.keys() == recorded.keys():
        columns = recorded  # their order is part of the recipe
    elif any(version.recipe == context.create_recipe(version.split).compute_digest() for version in published):
        raise PrepError(
            f"the dataset has the partition columns [{', '.join(recorded)}], but the sources now have "
            f"[{', '.join(columns)}]. If that is intended, run `build` with --rebuild."
        )
    formats = rules.formats if rules.formats and not options.format else tuple(sorted(listing.formats))
    return replace(rules, formats=formats, partition_columns=columns)
