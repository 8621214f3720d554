"""`causal_lm` batches, beside litdata with an equivalent collate function: python -m tests.benchmarks.training_batches

Each figure is one shuffled epoch in a new process, timed from after the imports.
"""

import json
import statistics
import subprocess
import sys
import time

from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    ROUNDS,
    Timing,
    format_verdict,
    print_table_header,
    print_table_row,
    time_process,
    warm_page_cache,
)
from tests.support.download_models import download_model

BATCH_SIZE, BLOCK_SIZE, EOS_TOKEN_ID = 32, 2048, 50_256
MIN_TOKENS_PER_SECOND, MIN_SPEEDUP = 100e6, 2
PACKINGS = ["concat", "best-fit"]
RESULT_PREFIX = "tokens per second: "


def get_dataset_directory(packing):
    def write_dataset(directory):
        options = ["--tokenizer", download_model("gpt2"), "--block-size", str(BLOCK_SIZE), "--packing", packing]
        command = [*OURS, "build", inputs.get_prose("parquet"), "--out", directory, "--quiet", *options]
        subprocess.run(command, check=True, capture_output=True)

    return inputs.get_or_create(f"causal-lm-{packing}", write_dataset)


def prepare():
    for packing in PACKINGS:
        get_dataset_directory(packing)


def make_batch(input_ids, is_start, is_padding=None):
    """The peer uses NumPy, which is faster here than torch's `cummax` and `masked_fill`."""
    import numpy as np
    import torch

    starts = np.flatnonzero(is_start)
    position_ids = np.arange(input_ids.size) - np.repeat(starts, np.diff(starts, append=input_ids.size))
    labels = input_ids.copy()
    labels[is_start if is_padding is None else is_start | is_padding] = -100
    arrays = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids.reshape(input_ids.shape)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()} | {"use_cache": False}


def collate_blocks(blocks):
    import numpy as np

    input_ids = np.stack(blocks, dtype=np.int64)
    is_start = np.ones(input_ids.shape, bool)
    is_start[:, 1:] = input_ids[:, :-1] == EOS_TOKEN_ID
    return make_batch(input_ids, is_start)


def collate_packed_rows(rows):
    import numpy as np

    input_ids = np.full((len(rows), BLOCK_SIZE), EOS_TOKEN_ID)
    is_start, is_padding = np.zeros((len(rows), BLOCK_SIZE + 1), bool), np.zeros(input_ids.shape, bool)
    for index, row in enumerate(rows):
        length = len(row["input_ids"])
        input_ids[index, :length], is_padding[index, length:] = row["input_ids"], True
        is_start[index, np.cumsum([0, *row["seq_lengths"]])] = True
    return make_batch(input_ids, is_start[:, :-1], is_padding)


def make_reader(reader, packing):
    """Import what `reader` needs, and return a function from a directory to its batches."""
    import torch  # noqa: F401

    if reader == "ours":
        import pyarrow.compute  # noqa: F401

        from zephon_prep.reader import Dataset, Loader

        return lambda path: Loader(Dataset.from_path("tokens", path), BATCH_SIZE, batch_format="causal_lm")
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    def open_batches(path):
        options = {"item_loader": TokensLoader(BLOCK_SIZE)} if packing == "concat" else {}
        collate = collate_blocks if packing == "concat" else collate_packed_rows
        dataset = StreamingDataset(path, shuffle=True, **options)
        return StreamingDataLoader(dataset, batch_size=BATCH_SIZE, collate_fn=collate)

    return open_batches


def time_epoch(reader, packing, path):
    open_batches = make_reader(reader, packing)
    start_time = time.perf_counter()
    token_count = sum(batch["input_ids"].numel() for batch in open_batches(path))
    print(RESULT_PREFIX + json.dumps(token_count / (time.perf_counter() - start_time)))


def measure_rates(packing):
    """Return the median tokens per second of our reader and of litdata."""
    rates = {"ours": [], "litdata": []}
    for _ in range(ROUNDS):
        for reader, runs in rates.items():
            command = [sys.executable, "-m", __spec__.name, reader, packing, get_dataset_directory(packing)]
            warm_page_cache(command)
            runs.append(float(time_process(command, Timing()).rpartition(RESULT_PREFIX)[2].splitlines()[0]))
    return map(statistics.median, rates.values())


def main():
    print_table_header(
        f"causal_lm, {BATCH_SIZE} x {BLOCK_SIZE:,}", "zephon-prep, M tokens/s", "litdata, M tokens/s", "Ratio"
    )
    for packing in PACKINGS:
        rate, peer_rate = measure_rates(packing)
        status = "met" if rate >= MIN_TOKENS_PER_SECOND else "MISSED"
        figure = f"{rate / 1e6:,.0f} (target {MIN_TOKENS_PER_SECOND / 1e6:.0f}: {status})"
        print_table_row(packing, figure, f"{peer_rate / 1e6:,.0f}", format_verdict(rate / peer_rate, MIN_SPEEDUP))


if __name__ == "__main__":
    time_epoch(*sys.argv[1:]) if sys.argv[1:] else main()
