"""Add to a summary of `inspect` the rows that a build removed."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from zephon_prep.catalog.accounting import count_rows
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.records import Version
from zephon_prep.catalog.samples import read_samples
from zephon_prep.errors import PrepError
from zephon_prep.operations.inspect.summary import InspectSummary
from zephon_prep.reader import Dataset


def read_stored_version(dataset: Dataset) -> Version | None:
    """Return the record of the dataset's version, or None: another tool's dataset has none, and a copy may lack it."""
    if stamp := dataset.listing.stamp:
        with suppress(PrepError):
            return DatasetDirectory(dataset.url, dataset.storage).read_version(stamp.version_id)
    return None


def add_removals(
    summary: InspectSummary, versions: Mapping[str, tuple[DatasetDirectory, Version]], with_samples: bool
) -> None:
    """`versions` has one split, or all the splits of one output."""
    for name, count in msgspec.structs.asdict(count_rows([version for _, version in versions.values()])).items():
        setattr(summary, f"rows_{name}", count)
    if with_samples:
        summary.removed_samples = read_samples(versions)
