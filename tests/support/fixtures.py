"""Read the stored datasets in tests/fixtures/, and serve their sources."""

import json
from itertools import chain

import numpy as np

from zephon_prep.reader import Dataset, Loader


def to_builtins(batches):
    return json.loads(json.dumps(list(batches), default=np.ndarray.tolist))


def read_rows(path):
    loader = Loader(Dataset.from_path("rows", path), global_batch_size=4, shuffle=False, drop_last=False)
    return list(chain(*to_builtins(loader)))


def get_ids(batches):
    return [[row["id"] for row in batch] for batch in batches]


def upload_sources(s3_server, directory):
    """Reset the bucket named as `directory` to its sources, and return a function that adds an object to it."""
    client, bucket = s3_server.client(), directory.name
    if bucket not in [existing["Name"] for existing in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket=bucket)
    for stale in client.list_objects_v2(Bucket=bucket).get("Contents", []):
        client.delete_object(Bucket=bucket, Key=stale["Key"])

    def put_object(key, content):
        client.put_object(Bucket=bucket, Key=key, Body=content)

    for path in (directory / "sources").rglob("*.*"):
        put_object(str(path.relative_to(directory / "sources")), path.read_bytes())
    return put_object
