# FineWeb-Edu, as the 1,823 shuffled Parquet shards that nanochat trains on.
#   zephon-prep build --job jobs/fineweb-edu.yaml --limit 4 --out fineweb-sample
#   zephon-prep submit --address http://HEAD:8265 -- build --job jobs/fineweb-edu.yaml --out s3://BUCKET/fineweb-edu
sources:
  - https://huggingface.co/datasets/karpathy/fineweb-edu-100b-shuffle/resolve/main/shard_{00000..01822}.parquet
out: s3://my-bucket/datasets/fineweb-edu
columns: [text]
