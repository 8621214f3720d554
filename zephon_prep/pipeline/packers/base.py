"""The interface of a packer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import pyarrow as pa

from zephon_prep.pipeline.tokens.sequences import INPUT_IDS, LOSS_MASK, SEQ_LENGTHS, TokenSequences
from zephon_prep.pipeline.tokens.settings import Tokens


class Packer(ABC):
    """Turns the token sequences of one task into rows. The rows do not depend on how the sequences are batched.

    With `keeps_remainder`, a later stage packs the remainders of all tasks, so a packer may leave more in its own.
    """

    def __init__(self, tokens: Tokens, keeps_remainder: bool) -> None:
        self.tokens, self.keeps_remainder = tokens, keeps_remainder

    @staticmethod
    def create_schema(tokens: Tokens) -> pa.Schema:
        """Return the schema of the rows. The first column holds the ids."""
        types = {INPUT_IDS: tokens.dtype, SEQ_LENGTHS: "int32"} | ({LOSS_MASK: "uint8"} if tokens.is_chat else {})
        return pa.schema({name: pa.list_(pa.type_for_alias(alias)) for name, alias in types.items()})

    @abstractmethod
    def pack_sequences(self, sequences: TokenSequences) -> Iterable[pa.RecordBatch]:
        """Return the rows that are complete after `sequences`."""

    def flush(self) -> Iterable[pa.RecordBatch]:
        """Return the last rows."""
        return ()

    def get_remainder(self) -> TokenSequences | None:
        """Return the tokens that are in no row after `flush`, if there are any."""
        return None
