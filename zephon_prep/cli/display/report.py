"""Format the summary of `report`."""

from collections.abc import Iterator

from zephon_prep.cli.display.common import Fields, format_size


def format_report(summary: Fields) -> Iterator[str]:
    yield f"Wrote {summary['out']} ({format_size(summary['page_bytes'])}) for version {summary['version']}."
