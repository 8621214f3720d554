"""--packing none: a row for each sequence."""

import numpy as np
import pyarrow as pa

from zephon_prep.pipeline.packers.base import Packer
from zephon_prep.pipeline.tokens.sequences import TokenSequences


class IdentityPacker(Packer):
    def pack_sequences(self, sequences: TokenSequences) -> list[pa.RecordBatch]:
        return [sequences.to_packed_rows(np.ones(len(sequences), np.int64))]
