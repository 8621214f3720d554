"""The options of `submit`, and the check that a job contains no secret."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Struct

from zephon_prep.errors import UsageError, format_list
from zephon_prep.options.models import Option
from zephon_prep.options.values import nest_options
from zephon_prep.storage import urls

_NON_SECRET_VALUE = re.compile(r"|true|false|none|\d|anon|cloud|google_default", re.I)
_PATH_VARIABLE = re.compile(r".*_(FILE|PATH)|GOOGLE_APPLICATION_CREDENTIALS")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://\S+")
_MIN_SECRET_LENGTH = 12


class SubmitOptions(Struct, kw_only=True):
    address: Annotated[
        str | None, Option("Ray's dashboard, such as http://HEAD:8265 (default: RAY_ADDRESS)", "URL")
    ] = None
    no_wait: Annotated[bool, Option("print the job's id and return")] = False
    env: Annotated[dict[str, str], Option("an environment variable for the job; never a secret", "NAME=VALUE")] = {}
    requirements: Annotated[str | None, Option("have Ray install these packages for the job", "FILE")] = None
    quiet: Annotated[bool, Option("show the job's log only if it fails")] = False

    def __post_init__(self) -> None:
        self.address = self.address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
        if not self.address or not urls.is_http(self.address):
            raise ValueError("--address must be the URL of Ray's dashboard, such as http://HEAD:8265")


def reject_secrets(job: Mapping[str, Any], env: Mapping[str, str], requirements: list[str]) -> None:
    """Raise UsageError if the job would expose a secret. The message names the options, never their values."""
    environment_secrets = {
        value for name, value in os.environ.items() if _is_secret(name, value) and len(value) >= _MIN_SECRET_LENGTH
    }
    violations = []
    for option, value in {**job, "env": env, "requirements": requirements}.items():
        # Other options' names do not indicate secrets: consider `tokenizer`, or a field called "token".
        check_name = option == "env" or option.endswith("_options")
        for path, text in _flatten_values(option, nest_options(value) if option.endswith("_options") else value):
            if any(urls.redact_url(url) != url for url in _URL.findall(text)):
                violations.append(f"{path}: a password or signature in a URL")
            elif (check_name and _is_secret(path, text)) or any(secret in text for secret in environment_secrets):
                violations.append(path)
    if violations:
        raise UsageError(
            "Ray shows a job's arguments and environment in plain text, so nothing was submitted. Possible secrets:"
            + format_list(list(dict.fromkeys(violations)))
            + "\nCredentials belong on the cluster's nodes: in an instance role or workload identity, in the "
            "environment that `ray start` ran in (a Kubernetes Secret), or in ~/.aws/credentials. "
            "Signed URLs belong in a @list.txt."
        )


def _is_secret(name: str, value: str) -> bool:
    is_path = _PATH_VARIABLE.fullmatch(name.removeprefix("env.")) and not value.lstrip().startswith("{")
    is_exempt = _NON_SECRET_VALUE.fullmatch(value) or is_path or name in ("PWD", "OLDPWD")
    return urls.is_secret_name(name) and not is_exempt


def _flatten_values(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from _flatten_values(f"{path}.{name}", member)
    elif isinstance(value, list):
        for item in value:
            yield from _flatten_values(path, item)
    else:
        yield path, str(value)
