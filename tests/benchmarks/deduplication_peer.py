"""Daft's deduplication, from Parquet to zstd Parquet: python deduplication_peer.py exact|near SOURCE OUT

It runs in an environment of its own. Unlike ours, it hashes to 64 bits and verifies no candidates.
"""

import sys

import daft
from daft import col, functions

BAND_COUNT, BAND_SIZE = 16, 8


def hash_exact_keys(rows):
    return rows.select("row_id", col("text").hash().alias("key"))


def hash_bands(rows):
    text = functions.normalize(col("text"), remove_punct=True, lowercase=True, white_space=True)
    signature = functions.minhash(text, num_hashes=BAND_COUNT * BAND_SIZE, ngram_size=5, hash_function="xxhash")
    signatures = rows.select("row_id", signature.alias("signature"))
    bands = [col("signature").slice(band * BAND_SIZE, (band + 1) * BAND_SIZE).hash() for band in range(BAND_COUNT)]
    return signatures.select("row_id", functions.to_list(*bands).alias("key")).explode("key")


def main(method, source, output_directory):
    rows = daft.read_parquet(f"{source}/*.parquet").with_column("row_id", col("id").hash())
    keys = {"exact": hash_exact_keys, "near": hash_bands}[method](rows).collect()
    buckets = keys.groupby("key").agg(col("row_id").min().alias("kept_id"), col("row_id").count().alias("size"))
    pairs = keys.join(buckets.where(col("size") > 1), on="key")
    duplicates = pairs.where(col("row_id") != col("kept_id")).select("row_id").distinct().collect()
    rows.join(duplicates, on="row_id", how="anti").exclude("row_id").write_parquet(output_directory, compression="zstd")


if __name__ == "__main__":
    main(*sys.argv[1:])
