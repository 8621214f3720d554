"""The options of `build`."""

import re
from typing import Annotated, Final, Literal

from msgspec import Meta

from zephon_prep.errors import quote_name
from zephon_prep.options.filters import FilterOptions
from zephon_prep.options.maintenance import ReleaseOption
from zephon_prep.options.models import NonEmptyStr, NonNegativeInt, Option, PositiveInt, Stored, Topic
from zephon_prep.options.values import map_location, parse_quantity
from zephon_prep.quantities import SIZE_UNITS
from zephon_prep.storage import urls

MAX_CHUNK_BYTES = 1 << 30  # with one more row, this stays below Arrow's 2 GiB for a column of text
DEFAULT_LAYOUT: Final = "arrow"
CAST_TARGETS = [
    "string",
    "json",
    "struct",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
]
_CAST_ALIASES = {"str": "string", "int": "int64", "float": "float64", "double": "float64"}


class BuildOptions(FilterOptions, kw_only=True):
    format: Annotated[
        list[str] | None,
        Stored("read only these formats; `files` makes a row of each file", "NAME[,NAME]", Topic.SOURCES),
    ] = None
    config: Annotated[NonEmptyStr | None, Stored("the config of a Hub repository", "NAME", Topic.SOURCES)] = None
    compression: Annotated[
        str | None,
        Stored("auto is zstd (level 1), but none for tokens and pytree", "zstd|zstd:N|none", Topic.CHUNKS),
    ] = "auto"
    chunk_size: Annotated[int | str, Stored("decompressed bytes in a chunk", "SIZE", Topic.CHUNKS)] = "64MB"
    columns: Annotated[list[str] | None, Stored("keep only these fields", "A,B", Topic.FIELDS)] = None
    cast: Annotated[
        dict[str, str], Stored("convert a field to string, json, struct or a numeric type", "FIELD=TYPE", Topic.FIELDS)
    ] = {}
    max_bad_rows: Annotated[NonNegativeInt, Stored("skip and list up to N bad rows", "N", Topic.FIELDS)] = 0
    decontaminate: Annotated[
        list[NonEmptyStr], Stored("remove rows that share 13 words with this evaluation set", "SOURCE", Topic.CURATION)
    ] = []
    dedup: Annotated[
        Literal["exact", "near"] | None, Stored("remove rows that match an earlier row", "exact|near", Topic.CURATION)
    ] = None
    dedup_key: Annotated[
        str | None, Stored("the field that --dedup compares (default: the text field)", "FIELD", Topic.CURATION)
    ] = None
    similarity: Annotated[
        Annotated[float, Meta(ge=0.5, le=1)] | None,
        Stored("the Jaccard similarity at which --dedup near removes a row (default: 0.8)", "J", Topic.CURATION),
    ] = None
    layout: Annotated[
        Literal["arrow", "pytree"], Stored("pytree gives numeric lists as NumPy arrays", "arrow|pytree", Topic.CHUNKS)
    ] = DEFAULT_LAYOUT
    shuffle: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None, Stored("shuffle the rows of all sources", "SEED", Topic.SPLITS)
    ] = None
    val_shards: Annotated[
        PositiveInt | None, Stored("hold out the last N shards as the val split", "N", Topic.SPLITS)
    ] = None
    val_fraction: Annotated[
        Annotated[float, Meta(gt=0, lt=1)] | None,
        Stored("hold out this fraction of rows as the val split, by a hash of one field", "F", Topic.SPLITS),
    ] = None
    val_key: Annotated[
        str | None,
        Stored("the source field that --val-fraction hashes (default: the text field)", "FIELD", Topic.SPLITS),
    ] = None
    merge_splits: Annotated[bool, Stored("merge shards named as train and test", topic=Topic.SPLITS)] = False
    release: ReleaseOption = False
    rebuild: Annotated[
        bool, Option("convert everything again, from exactly these options, as a new version", topic=Topic.UPDATES)
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_combinations()
        self.decontaminate = [map_location(source, urls.make_absolute) for source in self.decontaminate]
        if self.compression == "auto":
            from zephon_prep.formats.litdata.chunks import get_chunk_format  # imports pyarrow, which --help avoids

            chunk_format = get_chunk_format(self.layout, bool(self.tokenizer))
            self.compression = "zstd" if chunk_format.compresses_blocks else "none"
        compression = self.compression or "none"
        level = re.fullmatch(r"none|zstd(?::([1-9]|1[0-9]|2[0-2]))?", compression.lower())
        if level is None:
            raise ValueError(f"--compression must be zstd, zstd:1 to zstd:22 or none, not {quote_name(compression)}")
        self.compression = "none" if level[0] == "none" else f"zstd:{level[1] or 1}"
        self.chunk_size = int(parse_quantity(self.chunk_size, SIZE_UNITS, "chunk_size", "64MB"))
        if not 1 <= self.chunk_size <= MAX_CHUNK_BYTES:
            raise ValueError("--chunk-size must be between 1 byte and 1GiB")
        if self.columns is not None and (not self.columns or len(set(self.columns)) < len(self.columns)):
            raise ValueError("--columns must name at least one field, and each only once")
        self.cast = {name: _CAST_ALIASES.get(target, target) for name, target in self.cast.items()}
        for name, target in self.cast.items():
            if target not in CAST_TARGETS:
                raise ValueError(
                    f"cannot cast {quote_name(name)} to {quote_name(target)}: use one of {', '.join(CAST_TARGETS)}"
                )

    def _validate_combinations(self) -> None:
        if self.reader is not None and self.format:
            raise ValueError("--reader reads every file that the sources name: omit --format, and select with a glob")
        if self.format and "files" in self.format and len(set(self.format)) > 1:
            raise ValueError("--format files makes a row of every file, so it cannot be combined with another format")
        if self.tokenizer and self.layout != DEFAULT_LAYOUT:
            raise ValueError("--tokenizer writes the token layout: omit --layout")
        if self.val_shards and self.val_fraction:
            raise ValueError("choose one of --val-shards and --val-fraction")
        if self.val_key is not None and not self.val_fraction:
            raise ValueError("--val-key needs --val-fraction")
        if self.text_field != "text" and not (self.tokenizer or self.val_fraction or self.dedup or self.decontaminate):
            raise ValueError("--text-field needs --tokenizer, --val-fraction, --dedup or --decontaminate")
        if self.dedup_key is not None and not self.dedup:
            raise ValueError("--dedup-key needs --dedup")
        key = self.content_field if self.dedup_key is None else self.dedup_key
        if self.dedup and self.columns and not self.transform and key not in self.columns:
            raise ValueError(f"--dedup compares {quote_name(key)}: add it to --columns, or choose another --dedup-key")
        if self.decontaminate and self.columns and not self.transform and self.content_field not in self.columns:
            raise ValueError(f"--decontaminate checks {quote_name(self.content_field)}: add it to --columns")
        if self.similarity is not None and self.dedup != "near":
            raise ValueError("--similarity needs --dedup near")

    @property
    def split_field(self) -> str:
        """The field that --val-fraction hashes."""
        return self.content_field if self.val_key is None else self.val_key
