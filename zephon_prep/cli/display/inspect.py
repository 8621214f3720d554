"""Format the summary of `inspect`."""

import json
from collections.abc import Callable, Iterator

from zephon_prep.cli.display.common import Fields, format_removals, format_size
from zephon_prep.errors import format_count, format_list, quote_name
from zephon_prep.formats.litdata.config import TokenizerInfo

BAR_WIDTH = 32
MAX_VALUE_LENGTH = 200
MAX_FIELDS = 60
MAX_SHARDS = 10


def format_inspect(summary: Fields) -> Iterator[str]:
    version = f", version {summary['version']}" if summary["version"] else ""
    yield f"{_format_line(summary['path'])}: {summary['format']}{version}"
    if summary["row"]:
        yield from _format_row(summary["row"], summary["rows"])
        return
    if summary["removed_samples"] is not None:
        yield from (*_format_accounting(summary), *_format_removed_samples(summary["removed_samples"]))
        return
    noun = "chunk" if summary["format"] in ("litdata", "splits") else "shard"
    prefixes = {name: "about " * (name in summary["estimated"]) for name in ("rows", "inflated_bytes")}
    rows = format_count(summary["rows"], "block" if summary["block_size"] else "row")
    yield f"{prefixes['rows']}{rows} in {format_count(summary['shards'], noun)}, {format_size(summary['shard_bytes'])}"
    yield from _format_accounting(summary)
    for split in summary["splits"].values():
        yield from ("", *format_inspect(split))
    if summary["splits"]:
        return
    if tokenizer := summary["tokenizer"]:
        yield f"Tokenizer: {_format_line(str(TokenizerInfo(**tokenizer)))}; end token id {tokenizer['eos_token_id']}"
    if summary["compression_ratio"]:
        decoded_size = prefixes["inflated_bytes"] + format_size(summary["inflated_bytes"])
        codecs = ", ".join(summary["compression"])
        yield f"Compression: {codecs}; ratio {summary['compression_ratio']} ({decoded_size} decompressed)"
    if groups := summary["row_groups"]:
        sizes = f"{groups['min_rows']:,} to {groups['max_rows']:,} rows (median {groups['median_rows']:,})"
        yield f"Row groups: {groups['count']:,} in {format_count(groups['shards'], 'shard')}, of {sizes}"
    if summary["schema"]:
        yield from ("", "Schema", *_format_fields(summary["schema"]))
    yield from _format_histogram(f"{noun.capitalize()} sizes", summary["shard_sizes"], format_size)
    title = f"Lengths of {quote_name(summary['text_field'] or 'text')} in characters ({summary['sampled_rows']:,} rows)"
    yield from _format_histogram(title, summary["text_lengths"], "{:,}".format)
    for number, row in enumerate(summary["head"]):
        yield from ("", f"Row {number}", *_format_values(row))


def _format_accounting(summary: Fields) -> Iterator[str]:
    if summary["rows_read"] is None:
        return
    terms = [
        ("+", summary["rows_added"], "added"),
        ("-", summary["rows_rejected"], "rejected"),
        ("-", summary["rows_merged"], "merged"),
        ("-", sum(summary["rows_removed"].values()), "removed"),
        ("-", summary["rows_in_other_splits"], "in other splits"),
    ]
    if changes := "".join(f" {sign} {count:,} {label}" for sign, count, label in terms if count):
        yield f"Rows: {summary['rows_read']:,} read{changes} = {summary['rows_written']:,} written"
    yield from format_removals(summary["rows_read"], summary["rows_removed"])


def _format_removed_samples(samples_by_reason: dict[str, list[Fields]]) -> Iterator[str]:
    if not samples_by_reason:
        yield "No samples of removed rows are stored."
    for reason, samples in samples_by_reason.items():
        for sample in samples:
            yield from ("", f"Removed ({_format_line(reason)}), from {_format_line(sample['row']['shard'])}")
            yield from _format_values(sample["row"]["values"])
            if match := sample.get("match"):
                yield from (f"It matches this row of {_format_line(match['shard'])}", *_format_values(match["values"]))


def _format_row(row: Fields, row_count: int) -> Iterator[str]:
    yield f"Row {row['index']:,} of {row_count:,}, in {_format_line(row['chunk'])}"
    shards = [shard.replace("\n", "\\n") for shard in row["shards"]]
    heading = f"From one or more of these ({row['uncertainty']}):" if row["uncertainty"] else "From:"
    yield heading + format_list(shards, MAX_SHARDS) if shards else f"Its shards are unknown: {row['uncertainty']}."
    if row["documents"] is None:
        for name, value in (row["value"] if isinstance(row["value"], dict) else {"value": row["value"]}).items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield from ("", _format_line(name), *_quote_lines(text))
        return
    for number, document in enumerate(row["documents"], 1):
        yield from ("", f"Document {number} of {len(row['documents'])}: {format_count(document['tokens'], 'token')}")
        has_mask = any(span["masked"] for span in document["spans"])
        for span in document["spans"]:
            yield from _quote_lines(span["text"], ("masked  " if span["masked"] else "trained ") * has_mask)


def _quote_lines(text: str, label: str = "") -> Iterator[str]:
    """Yield all lines of `text` behind a bar, so that none can be mistaken for the command's own output."""
    return (f"  {label}| {line}" for line in text.split("\n"))


def _format_values(row: object) -> Iterator[str]:
    members = row if isinstance(row, dict) else {"": row}
    return _format_fields({name: json.dumps(value, ensure_ascii=False) for name, value in members.items()})


def _format_fields(texts: dict[str, str]) -> Iterator[str]:
    shown = [(_format_line(name), _format_line(text)) for name, text in list(texts.items())[:MAX_FIELDS]]
    width = min(30, max((len(name) for name, _ in shown), default=0))
    for name, text in shown:
        yield f"  {name:{width}}  {text}"
    if len(texts) > MAX_FIELDS:
        yield f"  ... and {len(texts) - MAX_FIELDS:,} more (see --json)"


def _format_line(text: str) -> str:
    """Truncate `text` and escape its line breaks, which could forge output. `main` escapes other control characters."""
    return text[:MAX_VALUE_LENGTH].replace("\n", "\\n") + "..." * (len(text) > MAX_VALUE_LENGTH)


def _format_histogram(title: str, bins: list[dict[str, int]], format_bound: Callable[[int], str]) -> Iterator[str]:
    if not bins:
        return
    yield from ("", title)
    max_count = max(bin["count"] for bin in bins)
    labels = [" to ".join(dict.fromkeys([format_bound(bin["from"]), format_bound(bin["to"])])) for bin in bins]
    for text, bin in zip(labels, bins, strict=True):
        bar = "#" * -(-BAR_WIDTH * bin["count"] // max_count)
        yield f"  {text:>{max(map(len, labels))}}  {bar:{BAR_WIDTH}}  {bin['count']:,}"
