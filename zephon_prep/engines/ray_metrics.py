"""The counters that a job exports through Ray's metrics API, as ray_zephon_prep_NAME_total."""

from collections.abc import Mapping
from functools import cache
from typing import Any

DESCRIPTIONS = {
    "tasks": "Tasks that succeeded",
    "rows": "Rows that those tasks wrote",
    "bytes": "Bytes of input of those tasks",
    "retries": "Attempts that crashed or timed out, and were repeated",
    "failures": "Tasks that failed and were not repeated",
}


def increment_counters(stage: str, counts: Mapping[str, int]) -> None:
    for name, count in counts.items():
        if count:  # Ray refuses 0
            _get_counter(name).inc(count, {"stage": stage})


@cache
def _get_counter(name: str) -> Any:
    from ray.util.metrics import Counter

    return Counter(f"zephon_prep_{name}", DESCRIPTIONS[name], tag_keys=("stage",))
