# Filter, shuffle and hold out a validation set. From the repository's root:
#   python jobs/make_sample_shards.py data
#   zephon-prep build --job jobs/quality_filter.yaml
sources: data
out: filtered
transform: jobs/quality_filter.py:keep_good
shuffle: 0
val_fraction: 0.01
