"""Divide a row of tokens into its documents and masked spans, and decode them."""

import os
from collections.abc import Callable, Sequence
from compression import zstd
from itertools import accumulate, groupby, pairwise
from typing import Any

import msgspec
import numpy as np

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.files import TOKENIZER, read_intact_file
from zephon_prep.catalog.records import Version
from zephon_prep.errors import PrepError
from zephon_prep.options.tokens import HUB_NAME
from zephon_prep.reader import Dataset
from zephon_prep.reader.document_ends import DocumentDelimiter
from zephon_prep.storage import urls

type DecodeFunction = Callable[[list[int]], str]


class TextSpan(msgspec.Struct):
    text: str  # without a tokenizer, the ids
    masked: bool  # excluded from the loss


class DecodedDocument(msgspec.Struct):
    """The part of a document or conversation that lies in one row."""

    tokens: int
    spans: list[TextSpan]


def has_tokens(dataset: Dataset) -> bool:
    return bool(dataset.block_size or dataset.tokenizer)


def load_decoder(
    dataset: Dataset, version: Version | None, tokenizer: str | None, warnings: list[str]
) -> DecodeFunction:
    """Return a decoder for `tokenizer`, or else for the stored one. Without either, add a warning and show the ids."""
    from zephon_prep.pipeline.tokens.decoding import load_token_decoder
    from zephon_prep.pipeline.tokens.files import TokenizerFiles
    from zephon_prep.pipeline.tokens.tokenizer import report_invalid_file

    if tokenizer:
        if os.path.exists(location := urls.make_absolute(tokenizer)) or not HUB_NAME.fullmatch(tokenizer):
            tokenizer = location
        source = TokenizerFiles(tokenizer, dataset.storage)
        content = source.read_main_file()
        with report_invalid_file(source.location):
            return load_token_decoder(zstd.compress(content, 1))
    directory = DatasetDirectory(dataset.url, dataset.storage)
    files = [file for file in (version.files if version else ()) if file.kind == TOKENIZER]
    reason = f"{dataset.path} stores no tokenizer. Pass it with --tokenizer."
    try:
        if files and (definition := read_intact_file(directory, files[0])):
            return load_token_decoder(definition)
    except PrepError as error:
        reason = str(error)
    warnings.append(f"tokens are shown as ids: {reason}")
    return lambda ids: "".join(f"{token_id} " for token_id in ids)


def measure_documents(row: Any, dataset: Dataset) -> list[int]:
    """Return the number of tokens that each document has in `row`. Padding follows the last one."""
    if isinstance(row, dict):
        return [int(length) for length in row["seq_lengths"] if length]
    tokenizer = dataset.tokenizer
    ends = DocumentDelimiter.from_tokenizer(tokenizer).find_block_ends(row).tolist() if tokenizer else []
    return [stop - start for start, stop in pairwise([0, *ends, len(row)]) if stop > start]


def decode_documents(
    row: Any, dataset: Dataset, decode: DecodeFunction, max_tokens: int | None = None
) -> list[DecodedDocument]:
    """Decode the first `max_tokens` tokens of `row`, or all."""
    ids, mask = (row["input_ids"], row.get("loss_mask")) if isinstance(row, dict) else (row, None)
    ids = np.asarray(ids[:max_tokens]).tolist()
    is_masked = [False] * len(ids) if mask is None else [not flag for flag in mask[:max_tokens]]
    bounds = pairwise(accumulate(measure_documents(row, dataset), initial=0))
    return [
        DecodedDocument(stop - start, _decode_spans(ids[start:stop], is_masked[start:stop], decode))
        for start, stop in bounds
        if start < len(ids)
    ]


def _decode_spans(ids: Sequence[int], is_masked: Sequence[bool], decode: DecodeFunction) -> list[TextSpan]:
    runs = groupby(zip(is_masked, ids, strict=True), key=lambda pair: pair[0])
    return [TextSpan(decode([token_id for _, token_id in pairs]), masked) for masked, pairs in runs]
