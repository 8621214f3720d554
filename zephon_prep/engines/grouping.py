"""Group small pieces of work into tasks."""

from collections.abc import Callable, Iterable, Iterator


def group_by_bytes[Item](
    items: Iterable[Item], get_size: Callable[[Item], int], max_bytes: float, max_count: int | None = None
) -> Iterator[list[Item]]:
    """Yield runs of consecutive `items` within both limits. An item larger than `max_bytes` is a run of its own."""
    group: list[Item] = []
    group_bytes = 0
    for item in items:
        size = get_size(item)
        if group and (group_bytes + size > max_bytes or len(group) == max_count):
            yield group
            group, group_bytes = [], 0
        group.append(item)
        group_bytes += size
    if group:
        yield group
