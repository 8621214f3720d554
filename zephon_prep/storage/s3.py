"""S3 and compatible stores. s3fs configures the client; its file methods hide ETags, pages and parts."""

import io
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from fsspec.asyn import get_loop, sync

from zephon_prep.errors import NotFoundError, PrepError, RetryableError, import_extra
from zephon_prep.storage import buckets
from zephon_prep.storage.backend import AccessDeniedError, Entry, Snapshot
from zephon_prep.storage.buckets import CREDENTIALS_HINT, BucketBackend, ListingPage, RangeReader, StatusError
from zephon_prep.storage.retry import call_with_retries

CREDENTIAL_RETRY_DELAYS = (0.5, 1.5)
_MAX_PARTS = 10_000
_CONCURRENT_PARTS = 3
# S3 and STS send these with status 400.
_TRANSIENT_CODES = {"RequestTimeout", "Throttling", "ThrottlingException", "IDPCommunicationError", "BadDigest"}
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "400"}  # a response to HEAD has no body, so no other code


class S3Backend(BucketBackend):
    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        self._filesystem_class = import_extra("s3fs", "s3").S3FileSystem
        self._exceptions = import_extra("botocore.exceptions", "s3")
        buckets.reject_unknown_options(options, self._filesystem_class, ["profile", "region_name"], "S3")
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
        config |= {"read_timeout": timeout, "connect_timeout": timeout, **options.get("config_kwargs", {})}
        super().__init__({**options, "config_kwargs": config}, timeout)
        if region := self._options.pop("region_name", None):
            self._options["client_kwargs"] = {"region_name": region, **options.get("client_kwargs", {})}

    def read(self, url: str) -> bytes:
        return self.read_snapshot(url).data

    def read_snapshot(self, url: str) -> Snapshot:
        try:
            response = self._call("get_object", url)
        except AccessDeniedError as error:
            raise self._resolve_denial(url, error) from None
        return Snapshot(response["Body"], response["ETag"].strip('"'))

    def delete(self, url: str) -> None:
        self._call("delete_object", url)

    def _create_filesystem(self) -> Any:
        options = dict(self._options)
        if "session" not in options:
            session = import_extra("aiobotocore.session", "s3").AioSession(profile=options.pop("profile", None))
            session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_timestamp)
            options["session"] = session
        filesystem = self._filesystem_class(**options)
        if not (filesystem.anon or filesystem.key or "aws_access_key_id" in filesystem.client_kwargs):
            self._load_credentials(options["session"])
        return filesystem

    def _load_credentials(self, session: Any) -> None:
        """Load the default credentials. botocore reports a throttled instance metadata service as no credentials."""
        uses_metadata_service = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
        delays = list(CREDENTIAL_RETRY_DELAYS) if uses_metadata_service else []
        try:
            while sync(get_loop(), session.get_credentials) is None:
                if self._filesystem is not None:
                    raise RetryableError("the AWS credentials have expired, and no new ones were found")
                if not delays:
                    raise PrepError(f"no AWS credentials were found. {CREDENTIALS_HINT}")
                time.sleep(delays.pop(0))
        except self._exceptions.PartialCredentialsError as error:
            raise PrepError(f"{error}. {CREDENTIALS_HINT}") from None

    def _stat_object(self, url: str) -> Entry:
        response = self._call("head_object", url)
        return _make_entry(url, response["ContentLength"], response)

    def _read_range(self, entry: Entry, byte_range: str) -> bytes:
        response = self._call("get_object", entry.url, Range=byte_range)
        entry.check_version(None, response.get("ETag", "").strip('"'))
        return bytes(response["Body"])

    def _list_page(self, prefix_url: str, is_recursive: bool, token: str | None, limit: int) -> ListingPage:
        parameters: dict[str, Any] = {} if is_recursive else {"Delimiter": "/"}
        if token:
            parameters["ContinuationToken"] = token
        response = self._call("list_objects_v2", prefix_url, MaxKeys=limit, **parameters)
        root = prefix_url.removesuffix(self._get_filesystem().split_path(prefix_url)[1])
        return ListingPage(
            [_make_entry(root + item["Key"], item["Size"], item) for item in response.get("Contents", [])],
            [root + item["Prefix"].removesuffix("/") for item in response.get("CommonPrefixes", [])],
            response.get("NextContinuationToken"),
        )

    def _put_object(self, url: str, data: bytes, **condition: Any) -> None:
        self._call("put_object", url, data, **condition)

    def _upload_parts(self, url: str, size: int, read_range: RangeReader, retries: int) -> None:
        part_size = buckets.PART_BYTES * (1 + size // (buckets.PART_BYTES * _MAX_PARTS))
        upload_id = self._call("create_multipart_upload", url)["UploadId"]

        def call(method: str, data: bytes | None = None, **parameters: Any) -> Any:
            return call_with_retries(partial(self._call, method, url, data, UploadId=upload_id, **parameters), retries)

        def upload_part(start: int) -> dict[str, Any]:
            number = start // part_size + 1
            response = call("upload_part", read_range(start, min(size, start + part_size)), PartNumber=number)
            return {"PartNumber": number, "ETag": response["ETag"]}

        try:
            with ThreadPoolExecutor(_CONCURRENT_PARTS) as pool:
                parts = list(pool.map(upload_part, range(0, size, part_size)))
            call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except NotFoundError:
            raise RetryableError(f"{url}: the multipart upload no longer exists") from None
        except BaseException:
            with suppress(PrepError):
                self._call("abort_multipart_upload", url, UploadId=upload_id)
            raise

    def _get_conditions(self, expected: Snapshot | None) -> list[dict[str, Any]]:
        if expected is None:
            return [{"IfNoneMatch": "*"}]
        # Cloudflare R2 requires the standard's quotes. Ceph RGW and DigitalOcean Spaces respond to them with 412.
        return [{"IfMatch": f'"{expected.tag}"'}, {"IfMatch": expected.tag}]

    def _call(self, method: str, url: str, data: bytes | None = None, **parameters: Any) -> Any:
        """Send one request for the key or prefix `url`. The response's Body, if it has one, is read into bytes."""
        return self._send(url, lambda fs: sync(fs.loop, self._call_async, fs, method, url, data, parameters))

    async def _call_async(self, fs: Any, method: str, url: str, data: bytes | None, parameters: dict[str, Any]) -> Any:
        bucket, key, version_id = fs.split_path(url)
        try:
            await fs.set_session()
            client = await fs.get_s3(bucket)
            operation = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
            common = {**fs.s3_additional_kwargs, **fs.req_kw, "Key": key, "Prefix": key, "VersionId": version_id}
            common = {name: value for name, value in common.items() if value and name in operation.input_shape.members}
            request = partial(getattr(client, method), Bucket=bucket, **common | parameters)
            if data is not None:
                body = io.BytesIO(data)
                return await buckets.wait_for_upload(request(Body=body), body, self._timeout)
            response = await request()
            if "Body" in response:
                async with response["Body"]:
                    return response | {"Body": await response["Body"].read()}
            return response
        except self._exceptions.ClientError as error:
            status, details = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response.get("Error", {})
            code, message = details.get("Code"), details.get("Message") or ""
            raise StatusError(status, message, code in _TRANSIENT_CODES, code in _EXPIRED_CODES) from None
        except (
            self._exceptions.NoCredentialsError,
            self._exceptions.PartialCredentialsError,
            self._exceptions.SSOError,
            self._exceptions.TokenRetrievalError,
        ) as error:
            raise PrepError(f"{url}: {str(error).rstrip('.')}. {CREDENTIALS_HINT}") from None


def _make_entry(url: str, size: int, metadata: Mapping[str, Any]) -> Entry:
    modified = metadata.get("LastModified")
    return Entry(url, size, metadata.get("ETag", "").strip('"'), modified.timestamp() if modified else None)


def _parse_timestamp(text: str) -> Any:
    """Parse ISO dates directly: botocore's parser guesses the format, which takes two thirds of a listing's time."""
    if text.endswith("Z"):
        return datetime.fromisoformat(text)
    return import_extra("botocore.utils", "s3").parse_timestamp(text)
