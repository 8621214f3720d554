"""List the shards of some sources, in order, with what was skipped and what is missing."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from zephon_prep.errors import NotFoundError, PrepError, ShardError, UsageError
from zephon_prep.sources import file_filters, patterns
from zephon_prep.sources.dataset_card import CARD_NAME, read_configs
from zephon_prep.sources.directories import OUTPUT_DIRECTORY, add_matches
from zephon_prep.sources.duplicates import (
    reject_compressed_duplicates,
    reject_duplicates,
    reject_format_duplicates,
    reject_links_to_listed,
)
from zephon_prep.sources.file_selection import select_named_files
from zephon_prep.sources.gaps import GapFinder
from zephon_prep.sources.layouts.loose_files import reject_expanded_metadata
from zephon_prep.sources.lists import ListEntry, parse_list
from zephon_prep.sources.partitions import assign_partitions
from zephon_prep.sources.shards import FORMAT_1_RULES, ListingRules, Shard, SourceListing
from zephon_prep.sources.split_names import find_held_out_names, infer_splits
from zephon_prep.sources.tables import reject_enclosing_table
from zephon_prep.storage import Entry, Storage, urls
from zephon_prep.storage.backend import AccessDeniedError

_NOT_UNICODE = re.compile("[\ud800-\udfff]")
# The credentials of these stores go to a configured endpoint, whatever a URL says.
_FIXED_ENDPOINT_SCHEMES = ("s3", "gs", "hf")

type _Candidate = tuple[str, str, str | None]  # URL, relative name, expected SHA-256


def list_shards(
    sources: Sequence[str],
    storage: Storage,
    output: str | None = None,
    limit: int | None = None,
    allow_missing: bool = False,
    rules: ListingRules = FORMAT_1_RULES,
) -> SourceListing:
    """List the shards of the absolute `sources`. An unreachable shard is recorded in `failures`, not raised."""
    lister = _Lister(storage, output, limit, allow_missing, rules)
    candidates = [candidate for source in sources for candidate in lister.expand_source(source)]
    lister.restrict_remote_lists()
    lister.add_candidates(candidates)
    listing = lister.listing
    if rules.detect_layouts:
        lister.apply_directory_rules([url for url, _, _ in candidates])
    del listing.shards[len(listing.shards) if limit is None else limit :]
    if not rules.selects_all:
        _reject_repeated_shards(listing.shards, rules)
    resolved = {shard.entry.url for shard in listing.shards}
    lister.gap_finder.report(listing.gaps, (url for url, _, _ in candidates if url not in resolved))
    name_counts: Counter[str] = Counter()
    for shard in listing.shards:
        if _NOT_UNICODE.search(shard.entry.url):
            raise PrepError(f"the name of {shard.entry.location} is not UTF-8. Rename it.")
        shard.namesake = name_counts[shard.name]
        name_counts[shard.name] += 1
    return listing


def _reject_repeated_shards(shards: Sequence[Shard], rules: ListingRules) -> None:
    reject_duplicates(shard.entry.location for shard in shards)
    reject_links_to_listed(shard.entry for shard in shards)
    locations = [shard.entry.location for shard in shards if shard.format != "files"]
    reject_compressed_duplicates(locations, "Remove or rename one, or select one kind with a glob such as '*.jsonl'")
    if rules.detect_layouts:
        reject_format_duplicates(locations)


class _Lister:
    def __init__(
        self, storage: Storage, output: str | None, limit: int | None, allow_missing: bool, rules: ListingRules
    ) -> None:
        self.rules = rules
        self.storage, self.output, self.limit, self.allow_missing = storage, output, limit, allow_missing
        self.listing = SourceListing()
        self.enumerated: set[str] = set()  # from a list or a range
        self.gap_finder = GapFinder(self._get_storage)
        self._named_shards: list[Shard] = []
        self._has_split_template = False
        self._trusted_origins: set[str] = set()  # in a source, or in a local list
        self._remotely_listed: list[str] = []
        self._third_party: set[str] = set()  # HTTP URLs at origins that only a remote list names
        self._storage_without_headers = replace(storage, options={**storage.options, "headers": None})

    def expand_source(self, source: str) -> list[_Candidate]:
        """Expand a list or a brace pattern to its locations."""
        if "\0" in source:
            raise UsageError(f"{urls.redact_url(source.removeprefix('@'))} holds a NUL character, which no name can.")
        if source.startswith("@"):
            url = source[1:]
            candidates = [self._resolve_list_entry(url, line) for line in parse_list(self.storage.read(url), url)]
            reject_duplicates(urls.redact_url(location) for location, _, _ in candidates)
            if urls.get_scheme(url):
                self._trusted_origins.add(urls.get_origin(url))
                self._remotely_listed += [location for location, _, _ in candidates]
            else:
                self._trusted_origins.update(urls.get_origin(location) for location, _, _ in candidates)
        else:
            base, rest = patterns.split_base(source)
            names = [rest] if os.path.lexists(source) else patterns.expand_braces(rest)
            candidates = [(f"{base}/{name}", _get_relative_name(f"{base}/{name}", name), None) for name in names]
            self._trusted_origins.update(urls.get_origin(location) for location, _, _ in candidates)
            if names == [rest]:
                return candidates
        self.enumerated.update(location for location, _, _ in candidates)
        return candidates

    def restrict_remote_lists(self) -> None:
        """Keep the author of a remote list from receiving the user's credentials or selecting local files."""
        for url in self._remotely_listed:
            scheme = urls.get_scheme(url)
            if scheme in _FIXED_ENDPOINT_SCHEMES or (scheme and urls.get_origin(url) in self._trusted_origins):
                continue
            if not urls.is_http(url):
                raise PrepError(
                    f"{urls.redact_url(url)} cannot be named by a remote list: only HTTP, s3://, gs://, hf:// and the "
                    "list's own store can. If you trust the list, download it and pass the local file."
                )
            if self.storage.options.get("headers"):
                self._third_party.add(url)

    def _get_storage(self, url: str) -> Storage:
        return self._storage_without_headers if url in self._third_party else self.storage

    def _stat_all(self, locations: list[str]) -> list[Entry | ShardError | None]:
        if not self._third_party:
            return self.storage.stat_many(locations)
        from zephon_prep.storage.http import ThirdPartyEntry  # importing requests would slow a local build

        trusted = [url for url in locations if url not in self._third_party]
        third_party = [url for url in locations if url in self._third_party]
        results = dict(zip(trusted, self.storage.stat_many(trusted), strict=True))
        for url, result in zip(third_party, self._storage_without_headers.stat_many(third_party), strict=True):
            if isinstance(result, Entry):
                result = ThirdPartyEntry(*msgspec.structs.astuple(result))
            elif isinstance(result, AccessDeniedError):
                result = ShardError(
                    f"{result} The custom headers were not sent to {urls.get_origin(url)}, which only a remote list "
                    "names. To send them, download the list and pass the local file."
                )
            results[url] = result
        return [results[url] for url in locations]

    def _resolve_list_entry(self, list_url: str, line: ListEntry) -> _Candidate:
        url = urls.resolve_reference(list_url, line.reference)
        name = os.path.normpath(line.reference)
        is_below = not urls.get_scheme(line.reference) and not name.startswith(("/", "../", "~"))
        return url, _get_relative_name(url, name if is_below else ""), line.sha256

    def add_candidates(self, candidates: list[_Candidate]) -> None:
        explicit = [url for url, _, _ in candidates if url not in self.enumerated]
        local = [url for url in explicit if not urls.get_scheme(url)]
        hidden = file_filters.find_hidden_paths(local)
        sidecars = set() if self.rules.detect_layouts else file_filters.find_sidecars(explicit)
        while candidates and (self.limit is None or self._count_remaining() > 0):
            batch = candidates if self.limit is None else candidates[: self._count_remaining()]
            candidates = candidates[len(batch) :]
            results = self._stat_all([url for url, _, _ in batch])
            for (url, name, sha256), result in zip(batch, results, strict=True):
                if isinstance(result, ShardError):
                    self._add_unreachable(url, result)
                elif url in hidden:
                    self.listing.skipped[url + "/" * (result is None)] = file_filters.HIDDEN
                elif url == self.output and len(local) > 1:
                    self.listing.skipped[url + "/"] = OUTPUT_DIRECTORY
                elif result is None:
                    if not self._add_directory(url):
                        self.listing.skipped[urls.redact_url(url) + "/"] = "a directory without shards"
                elif reason := file_filters.get_exclusion_reason(name) or (url in sidecars and "metadata"):
                    self.listing.skipped[result.location] = reason
                else:
                    self.listing.shards.append(Shard(msgspec.structs.replace(result, sha256=sha256), name))
                    self._named_shards.append(self.listing.shards[-1])
            if self.rules.detect_layouts:
                self._filter_named_shards()
        for shard in self._named_shards:
            if shard.format != "files":
                self.gap_finder.add_file(shard.entry.url)

    def _filter_named_shards(self) -> None:
        listing, named = self.listing, self._named_shards
        filtered = [shard for shard in named if shard.entry.url not in self.enumerated]
        select_named_files(named, filtered, self.rules, self.storage, listing)
        if skipped := {id(shard) for shard in filtered if shard.entry.location in listing.skipped}:
            for shards in (listing.shards, named):
                shards[:] = [shard for shard in shards if id(shard) not in skipped]

    def apply_directory_rules(self, locations: list[str]) -> None:
        """Apply the rules that span sources. `locations` are the sources, with their lists and ranges expanded."""
        listing = self.listing
        self._check_expanded_sources([url for url in locations if not (urls.get_scheme(url) or url in self.enumerated)])
        if self.rules.config and not listing.has_config and not listing.failures:
            raise PrepError(f"--config needs a source directory whose {CARD_NAME} has `configs`, but there is none.")
        splits = infer_splits(self._named_shards)
        siblings = defaultdict(list)  # by directory, which a shell may have expanded
        for shard in self._named_shards:
            shard.split = splits.get(shard.name)
            if not (shard.format or urls.get_scheme(shard.entry.url) or shard.entry.url in self.enumerated):
                siblings[urls.get_parent(shard.entry.url)].append(shard)
        listing.directories += siblings.values()
        assign_partitions(listing.shards, locations)
        if not self._has_split_template:
            self._resolve_single_split()

    def _resolve_single_split(self) -> None:
        """Remove the shards' split if there is only one, unless that would merge held-out shards with others."""
        listing = self.listing
        names = {shard.split for shard in listing.shards}
        if None in names and len(names) <= 2 and (held_out := find_held_out_names(listing.shards)):
            for shard in listing.shards:
                shard.split = held_out.get(shard.name, shard.split)
            if len(names := {shard.split for shard in listing.shards}) > 1:
                return
        if len(names - {None}) == 1:
            listing.only_split = names.pop() if len(names) == 1 else None
            for shard in listing.shards:
                shard.split = None

    def _check_expanded_sources(self, paths: list[str]) -> None:
        """Check the directories of local `paths`, which a shell may have expanded from one pattern."""
        if len(paths := [path for path in paths if os.path.lexists(path)]) < 2:
            return
        for directory in dict.fromkeys(map(urls.get_parent, paths)):
            reject_enclosing_table(directory, self.storage)
        reject_expanded_metadata(paths, self.rules, self.storage)
        for path in paths:
            card = self.storage.stat(path) if path.endswith(f"/{CARD_NAME}") else None
            if card and len(read_configs(card, self.storage)) > 1:
                raise PrepError(
                    f"{path} divides its directory into configs, which may overlap. "
                    "Name that directory as the source, and choose one with --config."
                )

    def _add_directory(self, base: str, pattern: str | None = None) -> bool:
        """Add the shards below `base` that match `pattern`, and return whether there were any."""
        shard_count = len(self.listing.shards)
        self._has_split_template |= "{split" in (pattern or "")
        add_matches(self.listing, self.gap_finder, self.storage, base, pattern, self.output, self.rules)
        return len(self.listing.shards) > shard_count

    def _count_remaining(self) -> int:
        return (self.limit or 0) - len(self.listing.shards) - len(self.listing.failures)

    def _add_unreachable(self, url: str, error: ShardError) -> None:
        base, rest = patterns.split_base(url)
        is_absent = isinstance(error, NotFoundError)
        if is_absent and (patterns.is_template(rest) or (patterns.is_glob(rest) and not urls.is_http(url))):
            if not self._add_directory(base or "/", rest):
                is_mixed = patterns.is_template(rest) and patterns.is_glob(rest)
                advice = " A name template takes no glob: write {name} in place of *." * is_mixed
                self.listing.failures.append(NotFoundError(f"no shard matches {urls.redact_url(url)}.{advice}"))
        elif is_absent and url in self.enumerated and (self.allow_missing or not urls.is_http(url)):
            self.listing.gaps.missing.append(urls.redact_url(url))
        else:
            self.listing.failures.append(error)
            self.listing.unreachable.add(urls.redact_url(url))


def _get_relative_name(url: str, relative: str) -> str:
    """Return as many trailing components of `url` as `relative` has. They are redacted, so they hold no secret."""
    redacted = urls.redact_url(url)
    if not urls.is_http(url):
        return "/".join(redacted.split("/")[-1 - relative.count("/") :])
    components = urls.get_path(redacted).split("/")[-1 - relative.partition("?")[0].count("/") :]
    return "/".join(components) + "".join(redacted.partition("?")[1:])
