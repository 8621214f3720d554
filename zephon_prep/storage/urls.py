"""Parse, join and redact locations. A location is an absolute local path or a URL."""

import hashlib
import os
import re
from urllib.parse import quote, unquote, urljoin, urlsplit

from zephon_prep.errors import UsageError

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_ONE_SLASH = re.compile(r"(s3a?|gs|gcs|hf|https?):/(?!/)", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://[^\s\"<>]+")
_QUERY_IN_TEXT = re.compile(r"\?[^\s\"<>]*=[^\s\"<>]*")
# The second form is a password that was typed with a bare / ? or # in it.
_USER_INFO = re.compile(r"(?<=://)(?:([^/?#:]*)(?::[^/?#]*)?|([^/?#:@\[]*):(?!\d*(?:[/?#:]|$))[^@]*)@")
_SECRET_NAME = re.compile(
    r"secret|passw|pwd|credential|signature|authoriz|cookie|jwt|hmac|connection_string|tempauth|hdn(ts|ea)"
    r"|(api|access|account|private|auth|sas|subscription|rl)[-_]?key|(^|[-_.])(sig|auth|pass|pat)$"
    r"|(access|auth|api|bearer|private|security|session)[-_]?token",
    re.IGNORECASE,
)
# A secret if the path names a file. On a download endpoint it may select the file.
_KEY_NAME = re.compile(r"(^|[-_.])key$", re.IGNORECASE)
_TOKEN_NAME = re.compile(r"token_*$", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.(parquet|parq|pq|jsonl?|ndjson|gz|gzip|zstd?|bz2|xz|txt|bin|zip|tar)$", re.IGNORECASE)
_MASK = re.compile(r"~[0-9a-f]{16}")
# Not secret in themselves, but they change at each signing and so must not count as part of a source's name.
_SIGNING_NAME = re.compile(
    r"x-(amz|goog|oss|xet)-.*|googleaccessid|(temp_url_)?expires|exp|policy|key-pair-id|keyname|urlprefix|x-id",
    re.IGNORECASE,
)
_AZURE_SIGNING_NAME = re.compile(r"s(v|s|rt|p|e|t|pr|r|i|ip|dd|es|cid|[au]oid|k(oid|tid|t|e|s|v))")


def get_scheme(url: str) -> str:
    """Return the URL's scheme in lower case; empty for a local path."""
    match = _SCHEME.match(url)
    return match[1].lower() if match else ""


def is_http(url: str) -> bool:
    return get_scheme(url) in ("http", "https")


def get_origin(url: str) -> str:
    """Return the URL's scheme, host and port, in lower case and without a default port; empty for a local path."""
    if not (url_scheme := get_scheme(url)):
        return ""
    # A backslash ends the authority for urllib3, though not for urlsplit.
    host = re.split(r"[/?#\\]", url.partition("://")[2], maxsplit=1)[0].rpartition("@")[2].lower()
    return f"{url_scheme}://{host.removesuffix({'http': ':80', 'https': ':443'}.get(url_scheme, ''))}"


def split_query(url: str) -> tuple[str, str]:
    """Return the location without its query, and the query with its `?`. Only an HTTP URL has one."""
    address, separator, query = url.partition("?") if is_http(url) else (url, "", "")
    return address, separator + query


def make_absolute(location: str | os.PathLike[str]) -> str:
    """Return the canonical form of a location, which is independent of the working directory."""
    url = os.fspath(location)
    if typo := _ONE_SLASH.match(url):
        raise UsageError(
            f"a location starts with {typo[0]}, with one slash. Write {typo[0]}/, as text and not as a Path."
        )
    match get_scheme(url):
        case "":
            return os.path.abspath(os.path.expanduser(url))
        case "file" | "local":
            return os.path.abspath(url.partition("://")[2])
        case "http" | "https":
            return url
        case name:
            return {"gcs": "gs", "s3a": "s3"}.get(name, name) + url[len(name) :].rstrip("/")


def join(directory: str, *names: str) -> str:
    if not is_http(directory):
        return "/".join([directory.rstrip("/"), *names])
    address, query = split_query(directory)
    return "/".join([address.rstrip("/"), *map(quote, names)]) + query


def get_parent(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def resolve_reference(url: str, reference: str) -> str:
    """Resolve a reference that was found in the file at `url`."""
    if get_scheme(reference):
        return make_absolute(reference)
    if is_http(url):
        # As sha256sum writes them, names may be unescaped. Only a ? followed by a parameter starts a query.
        return urljoin(url, reference if _QUERY_IN_TEXT.search(reference) else quote(unquote(reference), safe="/=,+@"))
    if not get_scheme(url):
        return make_absolute(os.path.join(get_parent(url), os.path.expanduser(reference)))
    prefix, separator, directory = get_parent(url).partition("://")
    return prefix + separator + os.path.normpath(f"{directory}/{reference}")


def get_path(url: str) -> str:
    """Return the path component of a location."""
    if is_http(url):
        return unquote(urlsplit(url).path)
    return url.partition("://")[2].partition("::")[0] if get_scheme(url) else url


def is_secret_name(name: str) -> bool:
    return any(pattern.search(name) for pattern in (_SECRET_NAME, _KEY_NAME, _TOKEN_NAME))


def redact_url(url: str) -> str:
    """Return the URL without its password and signing parameters, so that it is the same after a new signing."""
    url_scheme = get_scheme(url)
    if not url_scheme:
        return url
    if "@" in url:
        url = _USER_INFO.sub(_redact_user_info, url)
    address, _, query = (url.partition("#")[0] if is_http(url) else url).partition("?")
    if not is_http(url) and (url_scheme in ("s3", "gs", "hf") or "=" not in query):
        return url  # here a ? is part of the name
    retained = _redact_parameters([pair for pair in query.split("&") if pair], bool(_FILE_NAME.search(address)))
    return address + ("?" + "&".join(retained) if retained else "")


def _redact_user_info(match: re.Match[str]) -> str:
    """Drop the password, and an HTTP user name, which is often a token. Others select a home or a container."""
    url_scheme = match.string[: match.start() - 3].rpartition(":")[2].rpartition("+")[2].lower()
    return "" if url_scheme in ("http", "https", "s3", "gs") else f"{match[1] or match[2] or ''}@"


def _redact_parameters(pairs: list[str], has_file_name: bool) -> list[str]:
    parameters = [(unquote(pair.partition("=")[0]), pair) for pair in pairs]
    is_signed = any(is_secret_name(name) for name, _ in parameters)
    is_azure = any(name == "sig" for name, _ in parameters)
    parameters = [
        (name, pair)
        for name, pair in parameters
        if not _SECRET_NAME.search(name)
        and not (is_signed and _SIGNING_NAME.fullmatch(name))
        and not (is_azure and _AZURE_SIGNING_NAME.fullmatch(name))
    ]
    has_only_tokens = all(_TOKEN_NAME.search(name) for name, _ in parameters)
    retained = []
    for name, pair in parameters:
        quoted_name, _, value = pair.partition("=")
        if not is_secret_name(name) or _MASK.fullmatch(value) or _FILE_NAME.search(value):
            retained.append(pair)
        elif not has_file_name and (has_only_tokens or _KEY_NAME.search(name)):
            retained.append(f"{quoted_name}=~{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:16]}")
    return retained


def redact_text(text: object) -> str:
    """Redact a library's message. Libraries also quote bare paths, so every query is removed."""
    return _QUERY_IN_TEXT.sub("", _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), str(text)))
