"""1 GB of real prose with FineWeb-Edu's columns, cut from Debian's documentation packages (needs apt-get)."""

import gzip
import html
import random
import re
import subprocess
import tempfile
from itertools import chain
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

PACKAGES = ["dict-gcide", "dict-foldoc", "linux-doc-6.1", "python3.11-doc", "debian-handbook", "postgresql-doc-15"]
SHARDS, SHARD_TEXT_BYTES = 8, 128_000_000


def write_corpus(directory, is_distinct=False):
    """With `is_distinct`, each shard has its words in another order, so that only a tenth of the rows are repeats."""
    rng = random.Random(0)
    pool = sorted({piece for text in _iter_texts() for piece in _iter_documents(text, rng)})
    for kind in ("jsonl", "parquet"):
        (directory / kind).mkdir()
    for number in range(SHARDS):
        # Each shard is a new shuffle of the pool, so that nothing repeats within a zstd window.
        texts, size = [], 0
        while size < SHARD_TEXT_BYTES:
            for text in rng.sample(pool, len(pool)):
                if size < SHARD_TEXT_BYTES:
                    texts.append(text)
                    size += len(text.encode())
        rows = [_create_row(reorder_words(text, number + 1) if is_distinct else text, rng) for text in texts]
        name = f"shard_{number:05d}"
        pq.write_table(pa.Table.from_pylist(rows), directory / "parquet" / f"{name}.parquet", 1024, compression="zstd")
        (directory / "jsonl" / f"{name}.jsonl").write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))


def reorder_words(text, stride):
    """Return every `stride`th word, from each start in turn."""
    words = text.split(" ")
    return " ".join(chain.from_iterable(words[start::stride] for start in range(stride)))


def _iter_texts():
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=scratch, check=True)
        for package in sorted(Path(scratch).glob("*.deb")):
            subprocess.run(["dpkg", "-x", package, "root"], cwd=scratch, check=True)
        for path in sorted(path for path in Path(scratch).rglob("*") if path.is_file() and not path.is_symlink()):
            if path.name.endswith(".dict.dz"):
                yield gzip.decompress(path.read_bytes()).decode(errors="replace")
            elif path.name.endswith(".rst.txt"):
                yield path.read_text(errors="replace")
            elif path.suffix == ".html" and re.search("handbook|postgresql", str(path)):
                yield html.unescape(re.sub("<[^>]+>", "", path.read_text(errors="replace")))


def _iter_documents(text, rng):
    text, start = re.sub(r"[ \t]+", " ", text), 0
    while start < len(text):
        yield text[start : (start := start + 200 + int(rng.lognormvariate(8.0, 0.95)))]


def _create_row(text, rng):
    score = rng.uniform(2.5, 5)
    return {
        "text": text,
        "id": f"<urn:uuid:{rng.getrandbits(128):032x}>",
        "dump": f"CC-MAIN-20{rng.randint(13, 24)}-{rng.randint(10, 51)}",
        "url": f"https://site{rng.randrange(10**6)}.example/{rng.getrandbits(64):x}",
        "language": "en",
        "language_score": rng.uniform(0.65, 1),
        "token_count": len(text) // 4,
        "score": score,
        "int_score": round(score),
    }
