"""A quality filter for `--transform`: drops short, garbled and boilerplate documents, and adds a word count.

    zephon-prep build data/ --out dataset/ --transform jobs/quality_filter.py:keep_good

Whole columns go through Arrow's kernels, so no Python runs for each row.
"""

import pyarrow as pa
import pyarrow.compute as pc

MIN_WORD_COUNT = 20
MAX_MEAN_WORD_LENGTH = 12
BOILERPLATE = "lorem ipsum|enable javascript"


def keep_good(batch: pa.RecordBatch) -> pa.RecordBatch:
    text = batch["text"]
    word_count = pc.add(pc.count_substring(text, " "), 1)
    has_enough_words = pc.greater_equal(word_count, MIN_WORD_COUNT)
    has_short_words = pc.less_equal(pc.utf8_length(text), pc.multiply(word_count, MAX_MEAN_WORD_LENGTH))
    boilerplate = pc.match_substring_regex(text, BOILERPLATE, ignore_case=True)
    mask = pc.and_not(pc.and_(has_enough_words, has_short_words), boilerplate)
    # A row without text gives null, which `filter` drops.
    return batch.append_column("words", word_count).filter(mask)
