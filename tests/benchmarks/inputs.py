"""The benchmarks' inputs, made once. All text comes from the prose corpus: see docs/performance.md."""

import gzip
import random
import shutil
from itertools import islice

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks.corpus import write_corpus
from tests.benchmarks.harness import WORK


def get_or_create(name, write):
    directory = WORK / name
    if not directory.exists():
        partial = WORK / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(directory)
    return directory


def get_prose(kind):
    """1 GB in 8 shards, as "jsonl" or "parquet"."""
    return get_or_create("prose", write_corpus) / kind


def get_distinct_prose(kind):
    """As `prose`, but the shards share almost no word 5-grams."""
    return get_or_create("distinct", lambda directory: write_corpus(directory, is_distinct=True)) / kind


def get_gzipped_prose():
    def write(directory):
        for shard in sorted(get_prose("jsonl").iterdir())[:4]:
            (directory / f"{shard.stem}.json.gz").write_bytes(gzip.compress(shard.read_bytes(), 6))

    return get_or_create("gzipped", write)


def get_nested_rows():
    def write(directory):
        rng = random.Random(0)
        words = sorted(set(next(_iter_documents())["text"].split()) | {f"word{number}" for number in range(5000)})
        for shard in range(4):
            rows = (
                {
                    "id": shard * 250_000 + number,
                    "text": " ".join(rng.choices(words, k=rng.randint(4, 14))),
                    "tags": rng.choices(["news", "code", "forum", "wiki", "books"], k=rng.randint(0, 3)),
                    "meta": {
                        "lang": rng.choice(["en", "de", "fr"]),
                        "score": round(rng.random(), 4),
                        "source": {"site": rng.randrange(10**5), "year": rng.randint(2000, 2025)},
                    },
                }
                for number in range(250_000)
            )
            (directory / f"part-{shard}.jsonl").write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))

    return get_or_create("nested", write)


def get_small_files(kind):
    def write(directory):
        documents = _iter_documents()
        for number in range(5000):
            rows = list(islice(documents, 6))
            if kind == "parquet":
                pq.write_table(pa.Table.from_pylist(rows), directory / f"doc-{number}.parquet")
            else:
                (directory / f"doc-{number}.jsonl").write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))

    return get_or_create(f"small-{kind}", write)


def get_binary_values():
    def write(directory):
        rng = random.Random(0)
        for shard in range(4):
            table = pa.table(
                {"id": range(shard * 1200, (shard + 1) * 1200), "image": [rng.randbytes(100_000) for _ in range(1200)]}
            )
            pq.write_table(table, directory / f"part-{shard}.parquet", row_group_size=100)

    return get_or_create("binary", write)


def _iter_documents():
    for shard in sorted(get_prose("jsonl").iterdir()):
        with shard.open("rb") as lines:
            yield from map(orjson.loads, lines)
