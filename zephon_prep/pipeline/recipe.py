"""The recipe: everything that affects the bytes that a build writes."""

from msgspec import Struct

from zephon_prep.catalog import accounting
from zephon_prep.catalog.records import compute_digest
from zephon_prep.formats.litdata.chunk_format import ChunkFormat
from zephon_prep.formats.litdata.chunks import get_chunk_format
from zephon_prep.pipeline.filters.settings import Filters
from zephon_prep.pipeline.tokens.settings import Tokens
from zephon_prep.schema.casts import Selection

KEY_FORMAT = 1  # hashed into every receipt key, so changing it converts every dataset again


class Dedup(Struct, frozen=True, omit_defaults=True):
    method: str
    key: str
    similarity: float = 1.0
    hash_version: int = 0  # of the MinHash

    @property
    def reason(self) -> str:
        return accounting.NEAR_DUPLICATE if self.method == "near" else accounting.EXACT_DUPLICATE


class Recipe(Struct, frozen=True, omit_defaults=True):
    """Its field names are hashed into receipt keys. Defaults are omitted, so a new field converts nothing again."""

    chunk_size: int
    zstd_level: int | None
    columns: list[str] | None = None
    casts: dict[str, str] = {}
    transform: str | None = None  # a digest of its code
    transform_format: str = "arrow"
    tokens: Tokens | None = None
    text_field: str = "text"
    layout: str = "arrow"
    shuffle: int | None = None
    val_fraction: float | None = None
    is_val: bool = False  # which side of `val_fraction` is kept
    val_key: str | None = None  # hashed before any column is dropped or transformed; without it, `text_field` is after
    packing: str = "concat"
    pack_remainders: bool = False
    reader: str | None = None  # a digest of its code
    partition_columns: dict[str, str] = {}
    exact_values: bool = False
    json_fields: tuple[tuple[str | int, ...], ...] = ()
    filters: Filters | None = None
    batch_rows: int | None = None
    decontamination: str | None = None  # a digest of the evaluation sets' index
    dedup: Dedup | None = None

    @property
    def token_fields(self) -> list[str]:
        return self.tokens.list_input_fields(self.text_field) if self.tokens else []

    @property
    def columns_read(self) -> list[str] | None:
        """Tokens need few fields, so the others are neither decoded nor allowed to conflict."""
        columns = self.columns
        if not columns and self.tokens and not (self.transform or self.casts):
            columns = [*self.token_fields, *([self.dedup.key] if self.dedup else ())]
        if columns and self.filters:
            columns = self.filters.list_columns_read(columns)
        return columns and list(dict.fromkeys([*columns, *(() if self.val_key is None else [self.val_key])]))

    def create_selection(self) -> Selection:
        is_required = (
            self.exact_values and self.tokens and not (self.transform or (self.filters and self.filters.has_sql))
        )
        required = self.token_fields[0] if is_required else None
        chat_fields = self.token_fields if self.tokens and self.tokens.is_chat else ()
        template_fields = [path for path in self.json_fields if path[0] in chat_fields]
        return Selection(self.columns_read, self.casts, self.exact_values, self.json_fields, required, template_fields)

    def describe_producer(self, name: str | None = None) -> str:
        """Return what computes the top-level field `name`, or any field. The result is empty for a source's field."""
        computed = self.filters.computed_fields if self.filters else set()
        is_computed = bool(computed) if name is None else name in computed
        return " or ".join(["--set"] * is_computed + ["the transform"] * bool(self.transform))

    def list_reasons(self) -> list[str]:
        """Return the reasons for which rows may be removed, in the order in which they apply."""
        is_enabled = {
            accounting.TRANSFORM: self.transform,
            accounting.CONTAMINATED: self.decontamination,
            accounting.EXACT_DUPLICATE: self.dedup and self.dedup.method == "exact",
            accounting.NEAR_DUPLICATE: self.dedup and self.dedup.method == "near",
            accounting.OVERLONG: self.tokens and self.tokens.overlong,
        }
        return [*(self.filters.list_reasons() if self.filters else ()), *filter(is_enabled.get, is_enabled)]

    def compute_digest(self) -> str:
        return compute_digest(KEY_FORMAT, self)

    def create_chunk_format(self) -> ChunkFormat:
        return get_chunk_format(self.layout, bool(self.tokens) and self.packing == "concat")()
