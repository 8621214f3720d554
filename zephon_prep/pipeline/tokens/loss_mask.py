"""Turn the segments of rendered conversations into a mask on their tokens. A token that overlaps a turn is trained on.

Only tokenizers 0.23 reports offsets, and slowly. So positions are measured in the lengths of the vocabulary's pieces.
For a byte-level tokenizer that keeps every byte, those are offsets in UTF-8. For any other, the position of a boundary
is the total length of the pieces that encode the text before it.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from compression import zstd
from functools import lru_cache
from itertools import accumulate, chain

import msgspec
import numpy as np
import numpy.typing as npt

from zephon_prep.pipeline.chat.base import Segments
from zephon_prep.pipeline.tokens.backends import EncodedTexts
from zephon_prep.pipeline.tokens.definition import Definition
from zephon_prep.pipeline.tokens.sequences import Integers, compute_offsets

BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


class LossMasker:
    def __init__(self, definition: Definition) -> None:
        pre_tokenizer, normalizer = definition.get("pre_tokenizer") or {}, definition.get("normalizer") or {}
        steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
        is_byte_level = definition["model"].get("byte_level") or any(step.get("type") == "ByteLevel" for step in steps)
        normalizers = {step.get("type") for step in normalizer.get("normalizers", [normalizer])} - {None}
        self._piece_lengths = _measure_pieces(definition, is_byte_level)
        self._normalizes = bool(normalizers)
        # Such a tokenizer can drop bytes but adds none. So if the total length is right, every offset is.
        self._counts_bytes = (
            is_byte_level
            and normalizers <= {"NFC"}
            and not definition["model"].get("unk_token")
            and not any(step.get("add_prefix_space") or step.get("type") == "Metaspace" for step in steps)
        )

    def compute_mask(
        self,
        conversations: Sequence[Segments],
        encoded: EncodedTexts,
        encode_texts: Callable[[list[str]], EncodedTexts],
    ) -> npt.NDArray[np.uint8]:
        """Return 1 for each token of `encoded` that overlaps a segment with an odd index, and 0 for the others."""
        positions = compute_offsets(self._piece_lengths.take(encoded.ids))  # [token + 1]
        bounds = positions[compute_offsets(encoded.lengths)].tolist()  # [conversation + 1]
        edges: list[int] = []  # the start and the end of each turn
        for segments, start, end in zip(conversations, bounds, bounds[1:], strict=False):
            if self._counts_bytes and not (self._normalizes and _needs_normalization("".join(segments))):
                sizes = [len(text) if text.isascii() else len(text.encode()) for text in segments]
                if sum(sizes) == end - start:
                    edges += list(accumulate(sizes, initial=start))[1:-1]
                    continue
            for prefix in accumulate(segments[:-1]):
                edges.append(min(start + int(self._piece_lengths.take(encode_texts([prefix]).ids).sum()), end))
        spans = np.array(edges, np.int64).reshape(-1, 2)
        starts, ends = spans[spans[:, 0] < spans[:, 1]].T
        token_spans = np.stack([positions.searchsorted(starts, "right") - 1, positions.searchsorted(ends)], axis=1)
        run_edges = np.maximum.accumulate(token_spans.ravel())  # two turns can share a token
        run_lengths = np.diff(run_edges, prepend=0, append=len(encoded.ids))
        return np.repeat((np.arange(len(run_lengths)) % 2).astype(np.uint8), run_lengths)


@lru_cache(1)
def load_masker(compressed_definition: bytes) -> LossMasker:
    return LossMasker(msgspec.json.decode(zstd.decompress(compressed_definition)))


def _needs_normalization(text: str) -> bool:
    return not unicodedata.is_normalized("NFC", text)


def _measure_pieces(definition: Definition, is_byte_level: bool) -> Integers:
    """Return the length in bytes of each token, by id."""
    model = definition["model"]
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
    prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    pieces = (
        (piece.removeprefix(prefix).removesuffix(suffix) for piece in vocabulary) if prefix or suffix else vocabulary
    )
    sizes = map(len if is_byte_level else _count_piece_bytes, pieces)
    added = {token["id"]: len(token["content"].encode()) for token in definition["added_tokens"]}
    lengths = np.zeros(max(chain(vocabulary.values(), added)) + 1, np.int64)
    lengths[list(vocabulary.values())] = list(sizes)
    lengths[list(added)] = list(added.values())
    return lengths


def _count_piece_bytes(piece: str) -> int:
    return 1 if BYTE_PIECE.fullmatch(piece) else len(piece.encode())
