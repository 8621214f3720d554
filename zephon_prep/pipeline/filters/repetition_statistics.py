"""Measure how much of a text repeats its earlier lines and paragraphs."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

REPETITION_STATISTICS = (
    "duplicate_line_fraction",
    "duplicate_line_character_fraction",
    "duplicate_paragraph_fraction",
    "duplicate_paragraph_character_fraction",
)


def compute_repetition_statistics(texts: pa.StringArray) -> dict[str, npt.NDArray[Any]]:
    """Return each of REPETITION_STATISTICS for each of `texts`, which has at least one element and no nulls."""
    fractions = np.array([_measure_text(text) for text in texts.to_pylist()], np.float64)
    return dict(zip(REPETITION_STATISTICS, fractions.T, strict=True))


def _measure_text(text: str) -> tuple[float, ...]:
    unix_text = text.replace("\r\n", "\n") if "\r" in text else text
    paragraphs = [paragraph.lstrip("\n") for paragraph in unix_text.strip().split("\n\n")]
    return *_measure_duplicates(unix_text.split("\n"), len(text)), *_measure_duplicates(paragraphs, len(text))


def _measure_duplicates(parts: list[str], text_length: int) -> tuple[float, float]:
    """Return the fraction of the non-empty `parts` that equal an earlier one, and their share of `text_length`."""
    parts = list(filter(None, parts))
    if len(distinct := set(parts)) == len(parts):
        return 0.0, 0.0
    return (len(parts) - len(distinct)) / len(parts), (len("".join(parts)) - len("".join(distinct))) / text_length
