"""The `config` of a litData index, as readers need it."""

from typing import Annotated, Any

import msgspec


class TokenizerInfo(msgspec.Struct):
    """The tokenizer that made a token dataset."""

    sha256: str
    vocab_size: int
    eos_token_id: int
    name: str | None = None
    overrides_sha256: str | None = None  # of the settings outside tokenizer.json that change ids
    start_token_id: int | None = None  # precedes each document; may equal the end token

    @property
    def identity(self) -> tuple[str, str | None]:
        return self.sha256, self.overrides_sha256

    def __str__(self) -> str:
        overrides = f", overrides {self.overrides_sha256[:12]}" if self.overrides_sha256 else ""
        return f"{self.name or 'tokenizer.json'} ({self.vocab_size:,} tokens, sha256 {self.sha256[:12]}{overrides})"


class PackingInfo(msgspec.Struct):
    """How documents fill the rows of a token dataset in Arrow chunks."""

    method: str
    block_size: Annotated[int, msgspec.Meta(gt=0)] | None = None


class Layout(msgspec.Struct):
    """What a reader needs of litData's `config`."""

    item_loader: str | None = None
    data_format: list[str] | None = None
    data_spec: str | None = None
    compression: str | None = None
    compression_level: str | None = None
    compression_batch_size: Annotated[int, msgspec.Meta(gt=0)] | None = None
    ipc_compression: str | None = None
    block_size: Annotated[int, msgspec.Meta(gt=0)] | None = None
    tokenizer: TokenizerInfo | None = None
    packing: PackingInfo | None = None
    types: Any = None
    encryption: Any = None
    format: str | None = None

    @property
    def whole_file_zstd(self) -> bool:
        return bool(self.compression) and self.compression_level in (None, "chunk")
