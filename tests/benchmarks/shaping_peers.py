"""What shaping is timed against: python -m tests.benchmarks.shaping_peers PEER SOURCES OUT [TOKENIZER]"""

import sys
from functools import cache, partial
from pathlib import Path

WORKERS = 2
BLOCK_SIZE = 2048
END = "<|endoftext|>"


@cache
def compile_tokenizer(file):
    import tokenizers

    tokenizers.set_max_threads(1)
    return tokenizers.Tokenizer.from_file(file).compile()


def tokens_of(path, file):
    """In batches, and with no Python object for each token."""
    import numpy as np
    import pyarrow.parquet as pq

    end = np.array([compile_tokenizer(file).token_to_id(END)])
    for batch in pq.ParquetFile(path).iter_batches(1024, columns=["text"]):
        texts = batch["text"].to_pylist()
        for encoding in compile_tokenizer(file).encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True
        ):
            yield np.concatenate([np.from_dlpack(encoding.ids_dlpack), end]).astype(np.uint16)


def count_tokens(path, file):
    return sum(map(len, tokens_of(path, file)))


def tokenizer_alone(paths, out, file):
    import multiprocessing

    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        pool.starmap(count_tokens, [(path, file) for path in paths])


def arrays_of(path):
    import pyarrow.parquet as pq

    for batch in pq.ParquetFile(path).iter_batches(1024):
        vectors = batch["embedding"].flatten().to_numpy().reshape(len(batch), -1)
        for row, vector in zip(batch.drop_columns("embedding").to_pylist(), vectors, strict=True):
            yield row | {"embedding": vector}


def litdata_tokens(paths, out, file):
    import litdata

    settings = {"chunk_bytes": "64MB", "compression": None, "num_workers": WORKERS}
    litdata.optimize(partial(tokens_of, file=file), paths, out, item_loader=litdata.TokensLoader(), **settings)


def litdata_pytree(paths, out):
    import litdata

    litdata.optimize(arrays_of, paths, out, chunk_bytes="64MB", compression=None, num_workers=WORKERS)


def ray_shuffle(paths, out):
    import ray

    ray.init(num_cpus=WORKERS, include_dashboard=False)
    ray.data.read_parquet(paths).random_shuffle(seed=0).write_parquet(out, compression="zstd")


if __name__ == "__main__":
    peer, sources, *rest = sys.argv[1:]
    peers = {"tokens": litdata_tokens, "tokenizer": tokenizer_alone, "pytree": litdata_pytree, "shuffle": ray_shuffle}
    peers[peer](sorted(map(str, Path(sources).iterdir())), *rest)
