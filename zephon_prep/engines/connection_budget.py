"""Divide a job's connections to its sources among the tasks in flight.

Each task gets its share when it is submitted. So the shares follow the cluster's size, and nodes share no counter.
"""

from collections.abc import Set
from typing import NamedTuple

DEFAULT_HTTP_CONNECTIONS = 64
MAX_CONNECTIONS_PER_TASK = 8


class ConnectionBudget(NamedTuple):
    limit: int | None = None
    is_strict: bool = False  # otherwise each task gets one connection even beyond `limit`

    def get_share(self, max_in_flight: int, allocated_count: int) -> int:
        """Return the next task's connection count, or 0 if it must wait for some of `allocated_count` to be freed."""
        if self.limit is None:
            return MAX_CONNECTIONS_PER_TASK
        share = max(1, min(MAX_CONNECTIONS_PER_TASK, self.limit // max_in_flight))
        return min(share, self.limit - allocated_count) if self.is_strict else share


def create_budget(remote_schemes: Set[str], max_connections: int | None, download_only: bool) -> ConnectionBudget:
    """Return the budget for sources with the URL schemes `remote_schemes`. Object stores have no default limit."""
    if remote_schemes and max_connections:
        return ConnectionBudget(max_connections, is_strict=True)
    if remote_schemes & {"http", "https", "hf"}:
        # For tasks that compute, a strict default would idle CPUs and hide demand from an autoscaler.
        return ConnectionBudget(DEFAULT_HTTP_CONNECTIONS, is_strict=download_only)
    return ConnectionBudget()
