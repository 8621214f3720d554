"""Resolve all the user's code of a build: a chain of transforms and a reader, which share each worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from zephon_prep.catalog.records import compute_digest
from zephon_prep.errors import PrepError, quote_name
from zephon_prep.options.transforms import list_transforms
from zephon_prep.pipeline.transforms.shipment import Dependencies
from zephon_prep.pipeline.transforms.transform import Function, Transform, find_transform

LABEL_SEPARATOR = ", then "


@dataclass(frozen=True)
class TransformChain:
    """A chain of one step has that step's label and digest, as in format 1."""

    steps: Sequence[Transform]

    @property
    def label(self) -> str:
        return LABEL_SEPARATOR.join(step.label for step in self.steps)

    @property
    def digest(self) -> str:
        return _combine_digests(self.steps)

    def load(self) -> list[Function]:
        return [step.load() for step in self.steps]

    def get_hub_commits(self) -> dict[str, str]:
        return self.steps[0].get_hub_commits()


def resolve_code(
    transform: Any, reader: Any, input_paths: Sequence[str] = ()
) -> tuple[TransformChain | None, Transform | None]:
    """Resolve the options of those names. Each function has its own digest, but they share one environment."""
    transforms = list_transforms(transform)
    locations = [step.rpartition(":")[0] if isinstance(step, str) else "" for step in transforms]
    distinct_locations = list(dict.fromkeys(locations))
    functions = [
        find_transform(step, input_paths, "transform", distinct_locations.index(location))
        for step, location in zip(transforms, locations, strict=True)
    ]
    if reader is not None:
        functions.append(find_transform(reader, input_paths, "reader"))
    if len(functions) > 1:
        dependencies = reduce(_merge_dependencies, (function.dependencies for function in functions))
        digest = _combine_digests(functions)
        functions = [replace(code, dependencies=dependencies, environment_digest=digest) for code in functions]
    chain = TransformChain(functions[: len(transforms)]) if transforms else None
    return chain, None if reader is None else functions[-1]


def _combine_digests(functions: Sequence[Transform]) -> str:
    return functions[0].digest if len(functions) == 1 else compute_digest([function.digest for function in functions])


def _merge_dependencies(first: Dependencies, second: Dependencies) -> Dependencies:
    for name in sorted(first.modules.keys() & second.modules.keys()):
        if first.modules[name].path != second.modules[name].path:
            raise PrepError(
                f"the code of --transform and --reader imports different modules named {quote_name(name)}: "
                f"{first.modules[name].path} and {second.modules[name].path}. Rename one."
            )
    return replace(
        first,
        modules=first.modules | second.modules,
        search_path=list(dict.fromkeys(first.search_path + second.search_path)),
        module_names=first.module_names | second.module_names,
    )
