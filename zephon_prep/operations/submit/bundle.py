"""Gather what a submitted job needs into one directory, which Ray uploads and runs the job in."""

import os
import shutil
from pathlib import Path
from typing import Any

import yaml

import zephon_prep
from zephon_prep.errors import UsageError
from zephon_prep.options.transforms import list_transforms
from zephon_prep.options.values import map_location
from zephon_prep.sources.lists import parse_list
from zephon_prep.storage import Storage, urls

JOB_FILE = "job.yaml"
MAX_FILE_BYTES = 64 << 20  # of drop lists, evaluation sets and templates; Ray limits the size of an upload
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)


class Bundle:
    """Copies a job's code and small files, never its data, and rewrites the job to refer to the copies."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.relative_paths: list[str] = []  # of data, which the cluster must see in our working directory
        self.uploaded_paths: list[str] = []  # whose copies the dataset's stored options will name
        self._remaining_bytes = MAX_FILE_BYTES

    def pack(self, options: dict[str, Any]) -> None:
        job = dict(options)
        self._copy(Path(zephon_prep.__file__).parent, "zephon_prep")
        if "sources" in job:
            job["sources"] = [self._pack_source(source) for source in job["sources"]]
        job |= {name: self._resolve_data_location(job[name]) for name in ("out", "path") if name in job}
        if "transform_input" in job:
            job["transform_input"] = [urls.make_absolute(path) for path in job["transform_input"]]
        if job.get("transform") or job.get("reader"):
            self._pack_code(job.get("transform"), job.get("reader"), job.get("transform_input", []))
        if job.get("decontaminate"):
            job["decontaminate"] = [self._pack_evaluation_set(source) for source in job["decontaminate"]]
        if job.get("drop"):
            job["drop"] = {field: self._pack_drop_list(value) for field, value in job["drop"].items()}
        if job.get("chat_template"):
            job["chat_template"] = self._pack_file(job["chat_template"])
        if job.get("tokenizer"):
            job["tokenizer"] = self._pack_tokenizer(job["tokenizer"])
        try:
            (self.directory / JOB_FILE).write_text(yaml.safe_dump(job, sort_keys=False))  # --set has an order
        except yaml.YAMLError:
            raise UsageError("a submitted job's options must be strings, numbers, lists and dicts.") from None

    def _resolve_data_location(self, location: str) -> str:
        if not urls.get_scheme(location) and not os.path.isabs(os.path.expanduser(location)):
            self.relative_paths.append(location)
        return urls.make_absolute(location)

    def _pack_source(self, source: str) -> str:
        if not source.startswith("@"):
            return self._resolve_data_location(source)
        path = urls.make_absolute(source[1:])
        # A list of relative paths must stay beside its shards. A list that is not a local file is read on the cluster.
        if os.path.isfile(path) and all(
            urls.get_scheme(line.reference) or os.path.isabs(line.reference)
            for line in parse_list(Storage().read(path), path)
        ):
            self.uploaded_paths.append(path)
            return "@" + self._copy(Path(path), f"_lists/{len(self.uploaded_paths)}.txt")
        return "@" + self._resolve_data_location(source[1:])

    def _pack_evaluation_set(self, source: str) -> str:
        """A single small file is copied. A directory, a pattern or a list is data, like any source."""
        return self._pack_source(source) if source.startswith("@") else self._pack_file(source)

    def _pack_drop_list(self, value: str) -> str:
        return map_location(value, self._pack_file)

    def _pack_file(self, location: str) -> str:
        """Copy a local file if it fits in the upload, and return its new location. Others are read on the cluster."""
        path = urls.make_absolute(location)
        if not os.path.isfile(path) or (size := os.path.getsize(path)) > self._remaining_bytes:
            return self._resolve_data_location(location)
        self._remaining_bytes -= size
        self.uploaded_paths.append(path)
        return self._copy(Path(path), f"_files/{len(self.uploaded_paths)}/{os.path.basename(path)}")

    def _pack_code(self, transform: object, reader: object, input_paths: list[str]) -> None:
        for role, function in [*(("transform", step) for step in list_transforms(transform)), ("reader", reader or "")]:
            if not isinstance(function, str):
                raise UsageError(f"a submitted job takes its {role} by name, as module:function or file.py:function.")
        # Imported here: it loads Arrow, which other jobs do not need on this side.
        from zephon_prep.pipeline.transforms.chain import resolve_code
        from zephon_prep.pipeline.transforms.shipment import write_shipment

        chain, reader_code = resolve_code(transform, reader)
        code = chain.steps[0] if chain else reader_code
        assert code
        write_shipment(self.directory, code.dependencies, input_paths)  # which all functions share

    def _pack_tokenizer(self, tokenizer: str) -> str:
        """Copy a local tokenizer, and return its new location. A Hub name or a URL is returned unchanged."""
        path = Path(tokenizer).expanduser()
        if not path.exists():
            return tokenizer
        directory = Path(os.path.abspath(path if path.is_dir() else path.parent))
        copy_directory = f"_tokenizer/{directory.name}"  # the index records this name
        for name in _TOKENIZER_FILES:  # they define its end token, its added tokens and its chat template
            if (directory / name).is_file():
                self._copy(directory / name, f"{copy_directory}/{name}")
        return f"./{copy_directory}" if path.is_dir() else self._copy(path, f"{copy_directory}/{path.name}")

    def _copy(self, path: Path, name: str) -> str:
        target = self.directory / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, target, ignore=shutil.ignore_patterns("__pycache__", ".*"), dirs_exist_ok=True)
        else:
            shutil.copyfile(path, target)
        return f"./{name}"
