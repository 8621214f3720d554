"""Write four small JSONL and Parquet shards for the manual's examples: python make_sample_shards.py DIR

The texts are random words. About 10% are duplicates, near duplicates, hashtags or numbers, for a build to remove.
"""

import gzip
import json
import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

WORDS = ["river", "stone", "light", "the", "of", "a", "morning", "crosses", "under", "old", "bridge", "quiet", "and"]
SHARD_COUNT, SHARD_ROWS = 4, 5000


def create_row(row_id: int, rng: random.Random) -> dict:
    return {
        "id": row_id,
        "text": " ".join(rng.choices(WORDS, k=int(rng.lognormvariate(4, 0.8)) + 1)),
        "meta": {"year": rng.randint(1990, 2025), "score": round(rng.random(), 3)},
    }


def add_defects(rows: list[dict], rng: random.Random) -> None:
    """Replace the text of every tenth row."""
    for index in range(9, len(rows), 10):
        earlier_text, words = rows[rng.randrange(index)]["text"], rows[index]["text"].split()
        duplicate, near_duplicate = earlier_text, f"{earlier_text} (reposted)"
        hashtags = " ".join(f"#{word}" for word in words)
        numbers = " ".join(str(rng.randrange(100, 10_000)) for _ in words)
        rows[index]["text"] = rng.choices([duplicate, near_duplicate, hashtags, numbers], weights=[3, 3, 2, 1])[0]


def main(directory: Path) -> None:
    rng = random.Random(0)
    rows = [create_row(row_id, rng) for row_id in range(SHARD_COUNT * SHARD_ROWS)]
    add_defects(rows, rng)
    directory.mkdir(parents=True, exist_ok=True)
    for shard in range(SHARD_COUNT):
        shard_rows = rows[shard * SHARD_ROWS : (shard + 1) * SHARD_ROWS]
        if shard % 2:
            pq.write_table(pa.Table.from_pylist(shard_rows), directory / f"shard_{shard:05d}.parquet")
        else:
            lines = "".join(json.dumps(row) + "\n" for row in shard_rows)
            (directory / f"shard_{shard:05d}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), compresslevel=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
