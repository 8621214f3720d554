"""Merge a directory's stored options with those of the current command."""

from collections.abc import Mapping
from typing import Any

import msgspec

from zephon_prep.catalog.records import Version
from zephon_prep.errors import UsageError, quote_name
from zephon_prep.options.build import BuildOptions
from zephon_prep.options.maintenance import ReplayOptions
from zephon_prep.options.models import Options
from zephon_prep.options.parsing import parse_options
from zephon_prep.storage import urls


def replay_options[Model: msgspec.Struct](
    model: type[Model], stored: Mapping[str, Any], current: Options, **overrides: Any
) -> Model:
    """Return `stored`, overridden by `current` and then `overrides`. Secrets are never stored."""
    defaults = parse_options(type(current), {"path": "-"})
    explicit = {
        name: value
        for name in current.__struct_fields__
        if name in model.__struct_fields__ and (value := getattr(current, name)) != getattr(defaults, name)
    }
    options = dict(stored) | explicit | {name: overrides[name] for name in overrides.keys() & model.__struct_fields__}
    for name in ("storage_options", "source_options"):
        if name in options:
            options[name] = stored.get(name, {}) | explicit.get(name, {})
    if "out_options" in model.__struct_fields__:
        # The current options have just opened the directory. The stored ones could write a copy to its original.
        stale = stored.get("storage_options", {}).keys() - current.storage_options.keys()
        options["out_options"] = dict.fromkeys(stale) | explicit.get("out_options", {})
    return parse_options(model, options)


def replay_build_options(version: Version, current: ReplayOptions, out: str) -> BuildOptions:
    """Return the options that built `version`. Stored data never selects code, so `current` gives that."""
    for role, label in (("reader", version.reader), ("transform", version.transform)):
        if label and getattr(current, role) is None:
            raise UsageError(
                f"{urls.redact_url(out)} requires the {role} {quote_name(label)}. A dataset stores no code: "
                f"pass it again with --{role}."
            )
    return replay_options(
        BuildOptions, version.job, current, out=out, transform=current.transform, reader=current.reader
    )
