"""The chunk formats. A chunk's format is recognized from its bytes, since one dataset may mix them."""

from zephon_prep.formats.decoding import ByteSource, ShardDecoder
from zephon_prep.formats.litdata.arrow_format import ArrowFormat
from zephon_prep.formats.litdata.chunk_format import ChunkFormat, ReadRequest
from zephon_prep.formats.litdata.pytree_format import PytreeFormat
from zephon_prep.formats.litdata.token_blocks import TokenFormat

# In the order of recognition.
CHUNK_FORMATS: dict[str, type[ChunkFormat]] = {"tokens": TokenFormat, "pytree": PytreeFormat, "arrow": ArrowFormat}


def get_chunk_format(layout: str, has_tokens: bool) -> type[ChunkFormat]:
    return TokenFormat if has_tokens else CHUNK_FORMATS[layout]


def open_chunk(source: ByteSource, request: ReadRequest) -> ShardDecoder:
    """Return the decoder of `source`, which is a chunk without any whole-file compression."""
    head = bytes(source.read(0, 8))
    decoders = (chunk_format.open_chunk(source, head, request) for chunk_format in CHUNK_FORMATS.values())
    return next(decoder for decoder in decoders if decoder is not None)
