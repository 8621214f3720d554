"""The benchmark's transform. It keeps nearly every row, so that what it drops does not pay for it."""

import pyarrow.compute as pc


def keep(batch):
    return batch.filter(pc.greater_equal(batch["score"], 2.6))
