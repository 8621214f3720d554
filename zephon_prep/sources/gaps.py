"""Check numbered series of shards: names with `-of-N`, and templates with `{idx}`.

Other numbers in a name may be dates, seeds or sizes, so they are not checked.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

from zephon_prep.errors import PrepError, RetriesExhaustedError, ShardError, format_count, format_list
from zephon_prep.sources.duplicates import strip_codec_suffix
from zephon_prep.sources.file_filters import get_non_data_reason
from zephon_prep.sources.patterns import Fields
from zephon_prep.storage import Storage, urls

MAX_REPORTED_NAMES = 100
MAX_PROBES = 8
_OF_TOTAL = re.compile(r"(?P<head>.*?)(?P<idx>[0-9]{1,18})(?P<of>[-_.]of[-_.])(?P<total>[0-9]{1,18})(?P<tail>.*)", re.S)
_HASH_SUFFIX = re.compile(r"^-[0-9a-f]{8,}")


@dataclass
class Gaps:
    missing: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)  # a description of each series that mixes writes
    empty_splits: list[str] = field(default_factory=list)


class Member(NamedTuple):
    """A shard of a numbered series."""

    url: str
    series: tuple[object, ...]
    number: int
    total: int | None
    format_url: Callable[[int], str]  # the URL of the shard with another number

    @property
    def write(self) -> tuple[object, ...]:
        """Equal for the shards of one series that state the same total."""
        return (*self.series, self.total)


def parse_member(url: str) -> Member | None:
    """Parse a name such as `train-00002-of-00004.parquet`."""
    address, query = urls.split_query(url)
    directory, _, name = address.rpartition("/")
    match = _OF_TOTAL.fullmatch(name) if "of" in name else None
    if match is None:
        return None
    head, digits, tail = match["head"], match["idx"], _HASH_SUFFIX.sub("", match["tail"])
    ending = f"{match['of']}{match['total']}{tail}{query}"
    return Member(
        url,
        (urls.redact_url(directory), head, strip_codec_suffix(tail)),
        int(digits),
        int(match["total"]),
        lambda number: f"{directory}/{head}{number:0{len(digits)}d}{ending}",
    )


def parse_template_members(url: str, base: str, template: str, fields: Fields) -> Iterator[Member]:
    """Yield the shard once for each series that it belongs to: the template's, and that of a literal `-of-N`."""
    integers = [name for name, value in fields.items() if name != "total" and isinstance(value, int)]
    counter = "idx" if "idx" in fields else integers[-1] if integers and "total" in fields else None
    if counter:
        yield Member(
            url,
            (base, template, *(value for name, value in fields.items() if name not in (counter, "total"))),
            int(fields[counter]),
            int(fields["total"]) if "total" in fields else None,
            lambda number: f"{base}/{template.format(**{**fields, counter: number})}",
        )
    if not (counter and "total" in fields) and (member := parse_member(url)):
        yield member


def find_conflicts(members: Iterable[Member | None]) -> list[str]:
    """Describe each series that has two totals, a repeated number, or a number above its total."""
    by_series: dict[object, dict[str, Member]] = defaultdict(dict)
    for member in filter(None, members):
        by_series[member.series][strip_codec_suffix(urls.split_query(member.url)[0])] = member
    conflicts = []
    for series in by_series.values():
        writes = list(_group_by_write(series.values()).values())
        counts = Counter(member.number for member in writes[0])
        invalid = [
            urls.redact_url(member.url)
            for member in writes[0]
            if counts[member.number] > 1 or (member.total is not None and member.number > member.total)
        ]
        if len(writes) > 1:
            totals = (
                f"{urls.redact_url(write[0].url)} ({format_count(len(write), 'shard')} of this total)"
                for write in writes
            )
            conflicts.append("two totals: " + " and ".join(totals))
        elif invalid:
            conflicts.append("a number repeats or exceeds the total: " + ", ".join(invalid[:MAX_REPORTED_NAMES]))
    return conflicts


def format_conflicts(conflicts: Sequence[str], remedy: str) -> str:
    return f"these shards come from more than one write. {remedy}:{format_list(conflicts)}"


class GapFinder:
    """Collects the members of all sources of a job, since one series may be named in several parts."""

    def __init__(self, get_storage: Callable[[str], Storage]) -> None:
        self._get_storage = get_storage
        self._selected: list[Member] = []
        self._listed_numbers: dict[object, set[int]] = defaultdict(set)  # by write
        self._matched_writes: set[object] = set()
        self._listed_directories: dict[str, list[Member] | None] = {}

    def add_directory(self, members: Iterable[Member], selected_urls: Collection[str]) -> None:
        """Add all members below a directory. A glob may select only `selected_urls` of them."""
        for member in members:
            self._listed_numbers[member.write].add(member.number)
            if member.url in selected_urls:
                self._selected.append(member)
                self._matched_writes.add(member.write)

    def add_file(self, url: str) -> None:
        if member := parse_member(url):
            self._selected.append(member)

    def report(self, gaps: Gaps, unresolved_urls: Iterable[str]) -> None:
        """Add the findings to `gaps`. `unresolved_urls` were named, but failed or are beyond --limit."""
        gaps.conflicts += find_conflicts(self._selected)
        unresolved = _group_by_write(filter(None, map(parse_member, unresolved_urls)))
        for write, members in _group_by_write(self._selected).items():
            numbers = {member.number for member in [*members, *unresolved.get(write, ())]}
            absent = _find_absent_ranges(numbers | self._listed_numbers[write], members[0].total)
            if absent and (write in self._matched_writes or not self._has_unselected_shard(members[0], absent)):
                gaps.missing += map(urls.redact_url, _format_urls(members[0], absent, MAX_REPORTED_NAMES))
                if (remainder := sum(map(len, absent)) - MAX_REPORTED_NAMES) > 0:
                    gaps.missing.append(f"{remainder:,} more after those")
        gaps.missing = list(dict.fromkeys(gaps.missing))

    def _has_unselected_shard(self, member: Member, absent: Sequence[range]) -> bool:
        """Whether a shard with an `absent` number exists, which shows that a subset was named on purpose."""
        storage = self._get_storage(member.url)
        if (siblings := self._list_members(urls.get_parent(member.url), storage)) is not None:
            numbers = [sibling.number for sibling in siblings if sibling.write == member.write]
            return any(number in absent_range for absent_range in absent for number in numbers)
        return any(_probe_file(url, storage) for url in _format_urls(member, absent, MAX_PROBES))

    def _list_members(self, directory: str, storage: Storage) -> list[Member] | None:
        """Return the members in `directory`, or None if it cannot be listed, as over HTTP or without permission."""
        if directory not in self._listed_directories:
            try:
                files = (entry.url for entry in storage.list_files(directory))
                shards = [url for url in files if not get_non_data_reason(url.split("/")[-1])]
                self._listed_directories[directory] = list(filter(None, map(parse_member, shards)))
            except PrepError:
                self._listed_directories[directory] = None
        return self._listed_directories[directory]


def find_directory_gaps(locations: Collection[str], storage: Storage) -> Gaps:
    """Return the gaps among `locations`, which are all the shards of a directory."""
    finder, gaps = GapFinder(lambda url: storage), Gaps()
    finder.add_directory(filter(None, map(parse_member, locations)), set(locations))
    finder.report(gaps, ())
    return gaps


def _group_by_write(members: Iterable[Member]) -> dict[object, list[Member]]:
    writes: dict[object, list[Member]] = defaultdict(list)
    for member in members:
        writes[member.write].append(member)
    return writes


def _find_absent_ranges(numbers: set[int], total: int | None) -> list[range]:
    """Return the missing numbers. A series runs from 0 to `total` - 1 or, if it has `total`, from 0 or 1 to it."""
    if total is None:
        bounds = sorted(numbers)
    else:
        bounds = [0 if total in numbers else -1, *sorted(number for number in numbers if number < total), total]
    return [range(low + 1, high) for low, high in pairwise(bounds) if high > low + 1]


def _format_urls(member: Member, ranges: Iterable[range], max_count: int) -> Iterator[str]:
    return map(member.format_url, islice((number for numbers in ranges for number in numbers), max_count))


def _probe_file(url: str, storage: Storage) -> bool:
    try:
        return storage.stat(url) is not None
    except RetriesExhaustedError:
        raise
    except ShardError:  # also 403, which a bucket that cannot be listed answers for an absent key
        return False
