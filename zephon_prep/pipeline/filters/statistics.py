"""The text statistics that SQL can call. Each comes from a pass over the text, which computes several at once."""

from collections.abc import Callable
from typing import Any

import numpy.typing as npt
import pyarrow as pa

from zephon_prep.pipeline.filters.repetition_statistics import REPETITION_STATISTICS, compute_repetition_statistics
from zephon_prep.pipeline.filters.word_statistics import WORD_STATISTICS, compute_word_statistics

type TextPass = Callable[[pa.StringArray], dict[str, npt.NDArray[Any]]]

TEXT_PASSES: dict[str, TextPass] = {  # by the name of the SQL function
    **dict.fromkeys(WORD_STATISTICS, compute_word_statistics),
    **dict.fromkeys(REPETITION_STATISTICS, compute_repetition_statistics),
}
