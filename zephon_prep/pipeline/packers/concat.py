"""Concatenate all sequences, and cut the stream into blocks."""

import numpy as np
import pyarrow as pa

from zephon_prep.pipeline.packers.base import Packer
from zephon_prep.pipeline.tokens.sequences import INPUT_IDS, TokenSequences
from zephon_prep.pipeline.tokens.settings import Tokens
from zephon_prep.schema.values import from_numpy


class ConcatPacker(Packer):
    def __init__(self, tokens: Tokens, keeps_remainder: bool) -> None:
        super().__init__(tokens, keeps_remainder)
        assert tokens.block_size
        self._block_size = tokens.block_size
        self._remainder = np.zeros(0, tokens.dtype)

    @staticmethod
    def create_schema(tokens: Tokens) -> pa.Schema:
        return pa.schema({"tokens": pa.list_(pa.type_for_alias(tokens.dtype), tokens.block_size)})

    def pack_sequences(self, sequences: TokenSequences) -> list[pa.RecordBatch]:
        ids = np.concatenate([self._remainder, sequences.ids])
        packed, self._remainder = np.split(ids, [len(ids) - len(ids) % self._block_size])
        blocks = pa.FixedSizeListArray.from_arrays(from_numpy(packed), self._block_size)
        return [pa.RecordBatch.from_arrays([blocks], ["tokens"])]

    def get_remainder(self) -> TokenSequences | None:
        length = len(self._remainder)
        return TokenSequences(np.array([length]), {INPUT_IDS: self._remainder}) if length else None
