"""`report`: write one self-contained page that describes a built dataset."""

import os
import time
from typing import Any

import jinja2
from markupsafe import Markup

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.output import OutputState
from zephon_prep.errors import escape_control_characters, format_count
from zephon_prep.operations.report.charts import format_share
from zephon_prep.operations.report.content import collect_content
from zephon_prep.operations.report.values import shorten_text
from zephon_prep.operations.runs import format_counts, format_duration
from zephon_prep.operations.summary import Summary
from zephon_prep.options.parsing import parse_options
from zephon_prep.options.reporting import ReportOptions
from zephon_prep.quantities import format_size
from zephon_prep.storage import urls


class ReportSummary(Summary, kw_only=True):
    operation = "report"
    path: str
    out: str
    version: int | None
    sampled_rows: int
    page_bytes: int
    seconds: float


def report(path: str | os.PathLike[str] | None = None, **options: Any) -> ReportSummary:
    """Write the page `out` for the dataset at `path`. It has rows of the dataset, and rows that were removed."""
    parsed, start_time = parse_options(ReportOptions, options, path=path), time.monotonic()
    root = DatasetDirectory(parsed.path, parsed.create_storage())
    state, warnings = OutputState.read_published(root), list[str]()
    content = collect_content(state, parsed.tokenizer, warnings)
    page = _create_environment().get_template("page.html").render(content).encode()
    root.storage.put(parsed.out, page)
    return ReportSummary(
        path=str(root),
        out=urls.redact_url(parsed.out),
        version=state.number,
        sampled_rows=content["sample"].row_count,
        page_bytes=len(page),
        seconds=round(time.monotonic() - start_time, 3),
        warnings=warnings,
    )


def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        finalize=_make_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "count_of": format_count,
        "share_of": format_share,
        "size": format_size,
        "duration": format_duration,
        "run_counts": format_counts,
        "shorten": shorten_text,
        "minute": lambda timestamp: timestamp[:16].replace("T", " "),
    }
    return environment


def _make_printable(value: object) -> object:
    """Show control characters as escapes: they are invisible, and some would reverse the text around them."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return escape_control_characters(value.replace("\r\n", "\n").replace("\t", "    "))
