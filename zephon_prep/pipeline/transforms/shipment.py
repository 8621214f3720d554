"""Put a transform, a reader and their inputs in the bundle of `submit`, and find them there in the job.

Each file is copied to its absolute path under _transform/, so paths relative to __file__ or to the working directory
still resolve. The job's options keep the original paths, which the dataset stores for `reindex`.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import msgspec

from zephon_prep.pipeline.transforms.inputs import TransformInput, hash_input, list_files
from zephon_prep.pipeline.transforms.modules import Module

MAX_SHIPPED_BYTES = 64 << 20  # of inputs; Ray limits the size of a job's upload
_DIRECTORY_NAME, _MANIFEST_NAME = "_transform", "_transform.json"
_BUNDLE_DIRECTORY = Path(__file__).parents[3]  # a submitted job runs the bundle's copy of this package


@dataclass(frozen=True)
class Dependencies:
    """All paths are those of the user's machine."""

    modules: dict[str, Module]
    inputs: list[TransformInput]
    working_directory: str
    search_path: list[str]
    module_names: dict[str, list[str]] = field(default_factory=dict)  # by function: those that its digest covers


def write_shipment(bundle_directory: Path, code: Dependencies, input_paths: Sequence[str]) -> None:
    root = str(bundle_directory / _DIRECTORY_NAME)
    os.makedirs(root + os.getcwd())
    user_modules = {name: module for name, module in code.modules.items() if not module.installed}
    for module in user_modules.values():
        if not os.path.exists(module.path):  # a namespace package may be any directory, of any size
            continue
        if module.directories:
            directory, ignore = os.path.dirname(module.path), shutil.ignore_patterns("__pycache__", ".*")
            shutil.copytree(directory, root + directory, ignore=ignore, dirs_exist_ok=True)
        else:
            _copy_file(module.path, root)
    inputs, remaining_bytes = {}, MAX_SHIPPED_BYTES
    for path in filter(os.path.exists, input_paths):  # any other exists only on the cluster
        inputs[path] = hash_input(path)
        if (size := sum(map(os.path.getsize, list_files(path)))) <= remaining_bytes:
            remaining_bytes -= size
            inputs[path] = replace(inputs[path], shipped=True)
            os.makedirs(root + (path if os.path.isdir(path) else os.path.dirname(path)), exist_ok=True)
            for file_path in list_files(path):
                _copy_file(file_path, root)
    shipment = replace(code, modules=user_modules, inputs=list(inputs.values()))
    (bundle_directory / _MANIFEST_NAME).write_bytes(msgspec.json.encode(shipment))


def read_shipment() -> Dependencies | None:
    """Return what `submit` shipped, or None outside a submitted job."""
    if not get_shipment_root():
        return None
    return msgspec.json.decode((_BUNDLE_DIRECTORY / _MANIFEST_NAME).read_bytes(), type=Dependencies)


@cache
def get_shipment_root() -> str:
    """Return the prefix that turns an original path into that of this node's copy; empty outside a submitted job."""
    return str(_BUNDLE_DIRECTORY / _DIRECTORY_NAME) if (_BUNDLE_DIRECTORY / _MANIFEST_NAME).exists() else ""


def _copy_file(path: str, root: str) -> None:
    os.makedirs(os.path.dirname(root + path), exist_ok=True)
    shutil.copyfile(path, root + path)
