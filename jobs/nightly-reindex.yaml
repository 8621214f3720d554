# Add the day's shards to the dataset that bucket-jsonl.yaml built. Run it from cron, or add --every 1d.
#   zephon-prep reindex --job jobs/nightly-reindex.yaml
path: s3://my-bucket/datasets/crawl
min_age: 30m # a shard that may still be being written waits for the next night
