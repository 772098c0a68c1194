"""Files on a local disk or under `s3://`, written whole or not at all.

Every function takes a location: a path, or a URL `s3://bucket/key`. An absent file is a
`FileNotFoundError` on both. boto3 is imported only when a URL is used.
"""

import os
import shutil
from contextlib import AbstractContextManager
from typing import IO

from treadle.storage.base import Backend, Entry, StorageError, StorageUnavailableError
from treadle.storage.local import LocalFiles
from treadle.storage.s3 import S3Access, S3Objects

__all__ = [
    "Entry",
    "S3Access",
    "StorageError",
    "StorageUnavailableError",
    "copy",
    "create",
    "exists",
    "grant",
    "is_remote",
    "join",
    "list_names",
    "read_bytes",
    "reading",
    "remove",
    "remove_tree",
    "walk",
    "write_bytes",
    "writing",
]

Location = str | os.PathLike[str]

_LOCAL = LocalFiles()
_S3 = S3Objects()


def is_remote(location: Location) -> bool:
    """Whether the location is an `s3://` URL."""
    return os.fspath(location).startswith("s3://")


def join(location: Location, *parts: str) -> str:
    """The location of `parts` inside a folder."""
    if is_remote(location):
        return "/".join([os.fspath(location).rstrip("/"), *(part.strip("/") for part in parts)])
    return os.path.join(location, *parts)  # noqa: PTH118


def grant(prefix: str, access: S3Access) -> None:
    """Reach URLs under `prefix` with these settings, in place of boto3's defaults."""
    _S3.grant(prefix, access)


def writing(location: Location) -> AbstractContextManager[IO[bytes]]:
    """A binary file that replaces `location` when the block ends without an error."""
    return _backend(location).writing(os.fspath(location), exclusive=False)


def reading(location: Location) -> AbstractContextManager[IO[bytes]]:
    """A seekable binary file with the contents of `location`."""
    return _backend(location).reading(os.fspath(location))


def read_bytes(location: Location) -> bytes:
    """The contents of a small file."""
    with reading(location) as file:
        return file.read()


def write_bytes(location: Location, data: bytes) -> None:
    """Replace a small file."""
    with writing(location) as file:
        file.write(data)


def create(location: Location, data: bytes) -> bool:
    """Write a small file unless it exists. Of several callers at once, exactly one gets True."""
    try:
        with _backend(location).writing(os.fspath(location), exclusive=True) as file:
            file.write(data)
    except FileExistsError:
        return False
    return True


def copy(source: Location, target: Location) -> None:
    """Copy one file; the target appears whole."""
    with reading(source) as old, writing(target) as new:
        shutil.copyfileobj(old, new, 1 << 20)


def exists(location: Location) -> bool:
    """Whether a file or a folder is there."""
    return _backend(location).exists(os.fspath(location))


def list_names(folder: Location) -> list[str]:
    """The sorted names of a folder's files and subfolders; none if it is absent."""
    return sorted(_backend(folder).list_names(os.fspath(folder)))


def walk(folder: Location) -> list[Entry]:
    """Every file under a folder, sorted by relative name; none if it is absent."""
    return sorted(_backend(folder).walk(os.fspath(folder)))


def remove(location: Location) -> None:
    """Delete a file, if it is there."""
    _backend(location).remove(os.fspath(location))


def remove_tree(folder: Location) -> None:
    """Delete a folder with all that it holds, if it is there."""
    _backend(folder).remove_tree(os.fspath(folder))


def _backend(location: Location) -> Backend:
    if is_remote(location):
        return _S3
    scheme, separator, _ = os.fspath(location).partition("://")
    if separator and scheme.isalnum():
        raise StorageError(f"{scheme}:// locations are not supported. Use a folder or s3://.")
    return _LOCAL
