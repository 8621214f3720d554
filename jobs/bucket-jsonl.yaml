# Compressed JSONL that a crawler keeps adding to a bucket. Credentials come from the environment.
#   zephon-prep build --job jobs/bucket-jsonl.yaml
sources:
  - s3://my-bucket/crawl/**/*.jsonl.gz
out: s3://my-bucket/datasets/crawl
columns: [id, url, text]
max_bad_rows: 100 # skipped, and listed under _prep/rejects/
