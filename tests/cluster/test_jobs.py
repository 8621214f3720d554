"""Run each job file, with only its hosts and buckets replaced by local ones."""

import gzip
from pathlib import Path

from tests.support.datasets import assert_both_read, encode_jsonl, make_documents, run_json, write_shard
from tests.support.http_server import FileServer

JOBS = Path(__file__).parents[2] / "jobs"


def write_local_job(name, directory, real_url, local_url):
    text = (JOBS / name).read_text()
    assert real_url in text
    return write_shard(directory / name, text.replace(real_url, local_url).encode())


def test_fineweb_edu(data, out, tmp_path):
    rows = make_documents(20)
    for number in range(2):
        shard = data / f"datasets/karpathy/fineweb-edu-100b-shuffle/resolve/main/shard_0000{number}.parquet"
        write_shard(shard, rows[number * 10 :][:10])
    with FileServer(data) as hub:
        job = write_local_job("fineweb-edu.yaml", tmp_path, "https://huggingface.co", hub.url)
        run_json("build", "--job", job, "--limit", 2, "--out", out)
    assert_both_read(out, [{"text": row["text"]} for row in rows])


def test_a_bucket_and_its_nightly_reindex(bucket, s3_server, tmp_path):
    def upload_crawl(day):
        rows = [row | {"url": "u", "html": "dropped"} for row in make_documents(10, day * 10)]
        body = gzip.compress(encode_jsonl(rows) + b"not JSON\n")
        s3_server.client().put_object(Bucket=bucket.removeprefix("s3://"), Key=f"crawl/{day}/a.jsonl.gz", Body=body)

    upload_crawl(1)
    built = run_json("build", "--job", write_local_job("bucket-jsonl.yaml", tmp_path, "s3://my-bucket", bucket))
    assert (built["rows"], built["rows_rejected"]) == (10, 1)
    upload_crawl(2)
    nightly = write_local_job("nightly-reindex.yaml", tmp_path, "s3://my-bucket", bucket)
    first_run = run_json("reindex", "--job", nightly)
    assert (first_run["version"], first_run["deferred"]) == (1, [f"{bucket}/crawl/2/a.jsonl.gz"])
    second_run = run_json("reindex", "--job", nightly, "--min-age", 0)
    assert (second_run["version"], second_run["rows"]) == (2, 20)
