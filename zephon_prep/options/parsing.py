"""Parse flags, job files and keywords into a validated options model, and select the options to store."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import msgspec
from msgspec.structs import FieldInfo

from zephon_prep.errors import UsageError, quote_name, suggest_name
from zephon_prep.options.filters import merge_conditions
from zephon_prep.options.models import Option, Options, Stored
from zephon_prep.options.values import map_location
from zephon_prep.storage import urls

Location = str | os.PathLike[str]

# Only these storage options are stored with a dataset. Any other may be a secret, and is passed again each time.
_PUBLIC_STORAGE_OPTIONS = ("endpoint_url", "endpoint", "anon", "region_name", "project", "requester_pays")
_LIST_OPTIONS = ("sources", "transform_input", "decontaminate")  # which also take a single string


def parse_options[Model: msgspec.Struct](model: type[Model], options: Mapping[str, Any], **positional: Any) -> Model:
    """Validate `options` against `model`. `job` names a YAML file, whose options the others override."""
    values = merge_job_file(options, **positional)
    for name in values:
        if name not in model.__struct_fields__:
            raise UsageError(f"unknown option {quote_name(name)}.{suggest_name(name, model.__struct_fields__)}")
    for field in msgspec.structs.fields(model):
        if get_option(field).is_comma_separated and isinstance(values.get(field.name), str):
            values[field.name] = split_names(values[field.name])
    fields = {field.name: field for field in msgspec.structs.fields(model)}
    for name, field in fields.items():
        if field.required and name not in values:
            raise UsageError(f"{get_flag(field) or get_option(field).metavar} is required.{_format_usage(field)}")
    try:
        return msgspec.convert(values, model, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        if not path:
            raise UsageError(f"{problem}.") from None
        name = path.rstrip("`").partition("[")[0]
        problem = problem.replace(" | null", "").replace("Invalid enum value", "Invalid value")
        raise UsageError(f"option {name}: {problem}.{_format_usage(fields[name])}") from None


def merge_job_file(options: Mapping[str, Any], **positional: Any) -> dict[str, Any]:
    """Return `options` merged with those of their job file, without validation."""
    values = {name: value for name, value in positional.items() if value is not None} | dict(options)
    if values.get("where") is not None:
        values["where"] = merge_conditions(_normalize_value(values["where"]))
    if job := values.pop("job", None):
        for name, value in _read_job_file(os.fspath(job)).items():
            if name == "where":
                values[name] = merge_conditions(value, values.get(name) or [])
            are_mappings = isinstance(value, dict) and isinstance(values.get(name), dict)
            values[name] = value | values[name] if are_mappings else values.get(name, value)
    values = {name: _normalize_value(value) for name, value in values.items()}
    values |= {name: [values[name]] for name in _LIST_OPTIONS if isinstance(values.get(name), str)}
    return values


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()] or [text]


def get_option(field: FieldInfo) -> Option:
    option: Option = get_args(field.type)[-1]
    return option


def get_flag(field: FieldInfo) -> str:
    """Return the field's flag, which is empty for a positional argument."""
    flag = get_option(field).flag
    return "--" + field.name.replace("_", "-") if flag is None else flag


def get_stored_options(options: Options) -> dict[str, Any]:
    """Return the options that `reindex` repeats, without secrets."""
    stored = {}
    for field in msgspec.structs.fields(options):
        value = getattr(options, field.name)
        if field.name in ("sources", "decontaminate"):
            value = [map_location(source, urls.redact_url) for source in value]
        elif field.name in ("tokenizer", "chat_template") and value:
            value = urls.redact_url(value)
        elif field.name == "drop":
            value = {name: map_location(location, urls.redact_url) for name, location in value.items()}
        elif field.name.endswith("_options"):
            value = {
                name: urls.redact_url(option) if isinstance(option, str) else option
                for name, option in value.items()
                if name.rpartition(".")[2] in _PUBLIC_STORAGE_OPTIONS or (name, option) == ("token", "anon")
            }
        if isinstance(get_option(field), Stored) and value not in ({}, []) and value != field.default:
            stored[field.name] = value
    return stored


def _format_usage(field: FieldInfo) -> str:
    option = get_option(field)
    return f"\n  {' '.join(filter(None, [get_flag(field), option.metavar]))}: {option.help}"


def _normalize_value(value: Any) -> Any:
    if isinstance(value, list | tuple | Iterator):
        return [_normalize_value(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read_job_file(path: str) -> dict[str, Any]:
    import yaml

    try:
        with open(path, "rb") as file:
            job = yaml.safe_load(file)
            file.seek(0)
            root_node = yaml.compose(file, yaml.SafeLoader)
    except OSError as error:
        raise UsageError(f"cannot read the job file {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from None
    if root_node is None or not isinstance(job, dict):
        raise UsageError(f"{path} must contain a mapping of options, such as `out: dataset/`.")
    names = [str(key.value).replace("-", "_") for key, _ in root_node.value]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{path} gives {quote_name(repeated[0])} twice. Give it once, with a list for several values.")
    return {str(name).replace("-", "_"): value for name, value in job.items()}
