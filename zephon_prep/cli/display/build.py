"""Format the summary of `build`."""

from collections.abc import Iterator

from zephon_prep.cli.display.common import Fields, format_removals, format_size, format_skipped
from zephon_prep.errors import format_count, format_list, quote_name


def format_build(summary: Fields) -> Iterator[str]:
    out, version = summary["out"], summary["version"]
    sources = f"{format_count(summary['sources'], 'source')}, {format_size(summary['source_bytes'])}"
    if summary["dry_run"]:
        yield f"Plan for {out}: {sources}, in {format_count(summary['units'], 'unit')}."
        units = format_count(summary["units_converted"], "unit")
        yield f"Would convert {units} on the {summary['engine']} engine." + format_list(summary["plan"])
        if shares := summary["estimated_removals"]:
            sample = format_count(summary["rows_sampled"], "row")
            yield f"The filters would remove about {sum(shares.values()):.1%}, by a sample of {sample}:"
            yield from (f"  {share:6.1%}  {' '.join(reason.split())}" for reason, share in shares.items())
    else:
        state = f"Published version {version} of {out}"
        if not summary["published"]:
            state = f"{out} is up to date at version {version}"
        noun = "row" if summary["tokens"] is None else "block"
        yield f"{state}: {_format_contents(summary, noun)}, {format_size(summary['chunk_bytes'])}."
        for name, split in summary["splits"].items():
            dropped = "" if split["tokens"] is None else f"; {format_count(split['tokens_dropped'], 'token')} dropped"
            yield f"  {name}: version {split['version']}, {_format_contents(split, noun)}{dropped}"
        work = f"{summary['sources_converted']:,} converted, {summary['sources_reused']:,} reused"
        yield f"{sources}: {work}, in {summary['seconds']:.1f} s."
        yield from format_removals(summary["rows_read"], summary["rows_removed"])
        if summary["rows_added"]:
            yield f"The transform added {format_count(summary['rows_added'], 'row')}."
        if summary["rows_merged"]:
            yield f"The transform merged {format_count(summary['rows_merged'], 'row')} into others."
        if summary["tokens"] is not None:
            tokens = f"{format_count(summary['tokens'], 'token')} from {format_count(summary['documents'], 'document')}"
            cause = "in partial blocks"
            if summary["documents_truncated"]:
                cause = f"by truncating {format_count(summary['documents_truncated'], 'document')}"
            dropped_count = summary["tokens_dropped"]
            yield f"{tokens}; {dropped_count:,} more were dropped {cause}." if dropped_count else f"{tokens}."
        if names := summary["json_fields"]:
            listed = ", ".join(map(quote_name, names[:20])) + (f" and {len(names) - 20:,} more" if names[20:] else "")
            yield f"Stored as JSON: {listed}. Our reader decodes them; litdata and Zephon return them as text."
        if summary["rows_rejected"]:
            reject_paths = [split["rejects"] for split in summary["splits"].values() if split["rejects"]]
            listed = " and ".join(reject_paths) or summary["rejects"]
            yield f"Rejected {format_count(summary['rows_rejected'], 'bad row')}, listed in {listed}"
    yield from format_skipped(summary)


def _format_contents(counts: Fields, noun: str) -> str:
    return f"{format_count(counts['rows'], noun)} in {format_count(counts['chunks'], 'chunk')}"
