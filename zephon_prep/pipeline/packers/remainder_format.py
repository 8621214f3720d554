"""The file that holds a task's remainder: bare ids for concat, and an Arrow record batch if lengths matter."""

from collections.abc import Buffer

import numpy as np
import pyarrow as pa

from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.tokens.sequences import INPUT_IDS, TokenSequences


def encode_remainder(remainder: TokenSequences, recipe: Recipe) -> Buffer:
    if recipe.packing == "concat":
        return remainder.ids.data
    batch, sink = remainder.to_batch(), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue())


def decode_remainder(content: bytes, recipe: Recipe) -> TokenSequences:
    assert recipe.tokens
    if recipe.packing == "concat":
        ids = np.frombuffer(content, recipe.tokens.dtype)
        return TokenSequences(np.array([len(ids)]), {INPUT_IDS: ids})
    return TokenSequences.from_batch(pa.ipc.open_stream(content).read_next_batch())
