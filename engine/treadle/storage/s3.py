"""Objects in S3. The only module that uses boto3."""

import errno
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO, Any

from treadle.storage.base import Entry, StorageError, StorageUnavailableError

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class S3Access:
    """How to reach a bucket. What is left out follows boto3's variables and files."""

    endpoint_url: str | None = None
    region: str | None = None
    profile: str | None = None
    credentials_file: str | None = None
    config_file: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    verify: bool | str | None = None
    upload_arguments: tuple[tuple[str, str], ...] = ()
    """Sent with each upload, such as `ServerSideEncryption`."""


class S3Objects:
    """The S3 backend. An upload is atomic by itself, so it happens once the file is complete."""

    def __init__(self) -> None:
        self._grants: dict[str, S3Access] = {}
        self._clients: dict[object, Any] = {}
        self._lock = threading.Lock()

    def grant(self, prefix: str, access: S3Access) -> None:
        self._grants[prefix.rstrip("/") + "/"] = access

    @contextmanager
    def writing(self, location: str, *, exclusive: bool) -> Iterator[IO[bytes]]:
        extra = dict(self._access(location).upload_arguments)
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            with self._request(location) as (client, bucket, key):
                if exclusive:
                    client.put_object(
                        Bucket=bucket, Key=key, Body=file.read(), IfNoneMatch="*", **extra
                    )
                else:
                    client.upload_fileobj(file, bucket, key, ExtraArgs=extra)

    @contextmanager
    def reading(self, location: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as file:
            with self._request(location) as (client, bucket, key):
                # One request, so the bytes are of one version even if the object is replaced.
                body = client.get_object(Bucket=bucket, Key=key)["Body"]
                file.writelines(body.iter_chunks(_CHUNK_BYTES))
            file.seek(0)
            yield file

    def exists(self, location: str) -> bool:
        try:
            with self._request(location) as (client, bucket, key):
                if key:
                    client.head_object(Bucket=bucket, Key=key)
                    return True
        except FileNotFoundError:
            pass
        _, page = next(self._pages(location, MaxKeys=1))
        return bool(page.get("Contents"))

    def list_names(self, folder: str) -> set[str]:
        names = set()
        for prefix, page in self._pages(folder, Delimiter="/"):
            keys = [item["Key"] for item in page.get("Contents", [])]
            keys += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
            names |= {key.removeprefix(prefix).rstrip("/") for key in keys}
        return names - {""}

    def walk(self, folder: str) -> Iterator[Entry]:
        for prefix, page in self._pages(folder):
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # Consoles mark folders with such keys.
                    name, tag = item["Key"].removeprefix(prefix), item["ETag"].strip('"')
                    modified = datetime.fromisoformat(item["LastModified"]).timestamp()
                    yield Entry(name, item["Size"], modified, tag)

    def remove(self, location: str) -> None:
        with self._request(location) as (client, bucket, key):
            client.delete_object(Bucket=bucket, Key=key)

    def remove_tree(self, folder: str) -> None:
        for entry in list(self.walk(folder)):
            self.remove(f"{folder.rstrip('/')}/{entry.name}")

    def _pages(self, folder: str, **options: object) -> Iterator[tuple[str, dict[str, Any]]]:
        with self._request(folder) as (client, bucket, key):
            prefix = key.rstrip("/") + "/" if key else ""
            paginator = client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=bucket, Prefix=prefix, **options):
                yield prefix, page

    def _access(self, location: str) -> S3Access:
        prefixes = [prefix for prefix in self._grants if f"{location}/".startswith(prefix)]
        return self._grants[max(prefixes, key=len)] if prefixes else S3Access()

    @contextmanager
    def _request(self, location: str) -> Iterator[tuple[Any, str, str]]:
        """The client, bucket and key of a location, with boto3's errors turned into ours."""
        try:
            from botocore.exceptions import BotoCoreError, ClientError
        except ImportError:
            raise StorageError(f"{location} needs boto3: pip install boto3") from None
        bucket, _, key = location.removeprefix("s3://").partition("/")
        try:
            yield self._client(self._access(location)), bucket, key
        except ClientError as error:
            raise _refusal(location, error.response) from None
        except BotoCoreError as error:
            raise _failure(location, error) from None

    def _client(self, access: S3Access) -> Any:
        # A client must not cross a fork, and it reads the environment only when it is made.
        variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        key = (access, os.getpid(), variables)
        with self._lock:
            if key not in self._clients:
                self._clients[key] = _connect(access)
            return self._clients[key]


def _connect(access: S3Access) -> Any:
    import boto3
    import botocore.config
    import botocore.session

    core = botocore.session.Session(profile=access.profile)
    # Times stay text: botocore's own parser would take most of the time of a long listing.
    core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    for name in ("credentials_file", "config_file"):
        if path := getattr(access, name):
            core.set_config_variable(name, path)
    return boto3.Session(botocore_session=core).client(
        "s3",
        endpoint_url=access.endpoint_url,
        region_name=access.region,
        aws_access_key_id=access.access_key_id,
        aws_secret_access_key=access.secret_access_key,
        aws_session_token=access.session_token,
        verify=access.verify,
        config=botocore.config.Config(connect_timeout=10, retries={"mode": "standard"}),
    )


def _refusal(location: str, response: dict[str, Any]) -> OSError:
    """Only the code is quoted: the server's own message may repeat the access key."""
    code = response.get("Error", {}).get("Code", "unknown")
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if code == "NoSuchBucket":
        return StorageError(f"The bucket of {location} does not exist. Create it or fix the URL.")
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "No such object", location)
    if status == 412:
        return FileExistsError(errno.EEXIST, "The object exists", location)
    if status >= 500 or status in (408, 409, 429):
        return StorageUnavailableError(f"S3 could not serve {location} ({code}). Try again later.")
    return StorageError(
        f"S3 refused access to {location} ({code}). Check the credentials and the bucket's policy."
    )


def _failure(location: str, error: Exception) -> OSError:
    from botocore import exceptions

    kind = type(error).__name__
    if isinstance(
        error,
        (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError),
    ):
        return StorageUnavailableError(
            f"S3 did not answer for {location} ({kind}). Check the endpoint and the network."
        )
    if isinstance(error, exceptions.ParamValidationError):
        return StorageError(f"{location} is not a valid location. Write it as s3://BUCKET/KEY.")
    return StorageError(
        f"Cannot sign in to S3 for {location} ({kind}). "
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
    )
