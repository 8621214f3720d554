"""The options of `runs` and `report`."""

from typing import Annotated

from zephon_prep.options.maintenance import DecoderOption, DirectoryOptions
from zephon_prep.options.models import NonEmptyStr, Option, PositiveInt
from zephon_prep.options.values import parse_seconds
from zephon_prep.storage import urls


class RunsOptions(DirectoryOptions, kw_only=True):
    max_age: Annotated[
        float | str | None, Option("exit 1 if the last update failed, or if none succeeded in this time", "TIME")
    ] = None
    last: Annotated[PositiveInt, Option("list only the last N runs", "N")] = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_age is not None:
            self.max_age = parse_seconds(self.max_age, "max_age")


class ReportOptions(DirectoryOptions, kw_only=True):
    out: Annotated[NonEmptyStr, Option("the page to write: local, s3:// or gs://", "FILE.html")] = "report.html"
    tokenizer: DecoderOption = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.out = urls.make_absolute(self.out)
        if not self.out.lower().endswith((".html", ".htm")):  # so that a typo cannot replace a shard or an index
            raise ValueError(f"--out must name a file that ends with .html, not {urls.redact_url(self.out)}")
