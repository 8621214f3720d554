"""The options of `export`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from zephon_prep.options.maintenance import DirectoryOption
from zephon_prep.options.models import EngineOptions, NonEmptyStr, Option, PositiveInt, Topic
from zephon_prep.options.values import parse_quantity
from zephon_prep.quantities import SIZE_UNITS
from zephon_prep.storage import urls


class ExportOptions(EngineOptions, kw_only=True):
    path: DirectoryOption
    to: Annotated[Literal["parquet", "jsonl", "megatron"], Option("the format to write", "parquet|jsonl|megatron")]
    out: Annotated[NonEmptyStr, Option("the directory to write: local, s3:// or gs://", "DIR")]
    version: Annotated[PositiveInt | None, Option("the version to export (default: the current one)", "N")] = None
    columns: Annotated[
        Annotated[list[NonEmptyStr], Meta(min_length=1)] | None, Option("export only these top-level fields", "A,B")
    ] = None
    file_size: Annotated[int | str, Option("decompressed bytes in a file, in whole chunks", "SIZE")] = "256MB"
    source_options: Annotated[
        dict[str, Any], Option("a storage option for the dataset only", "KEY=VALUE", Topic.STORAGE, "--source-option")
    ] = {}
    out_options: Annotated[
        dict[str, Any], Option("a storage option for the output only", "KEY=VALUE", Topic.STORAGE, "--out-option")
    ] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.path, self.out = urls.make_absolute(self.path), urls.make_absolute(self.out)
        if urls.get_scheme(self.out) not in ("", "s3", "gs"):
            raise ValueError(f"--out must be a local directory, s3:// or gs://, not {urls.redact_url(self.out)}")
        if self.columns and self.to == "megatron":
            raise ValueError("--columns does not apply to --to megatron, which holds only token ids")
        self.file_size = int(parse_quantity(self.file_size, SIZE_UNITS, "file_size", "256MB"))
