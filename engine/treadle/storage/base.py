"""What every kind of storage offers, and how it fails."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

from treadle.errors import TreadleError


class StorageError(TreadleError, OSError):
    """A location cannot be used. The message holds no credentials."""


class StorageUnavailableError(StorageError):
    """The service did not answer, so the same request may succeed later."""


class Entry(NamedTuple):
    """A file found under a folder."""

    name: str
    """Relative to the folder, with forward slashes."""
    size: int
    modified: float
    """Seconds since the epoch."""
    tag: str
    """Changes whenever the file is replaced."""


class Backend(Protocol):
    """The operations behind the functions of `treadle.storage`."""

    def writing(self, location: str, *, exclusive: bool) -> AbstractContextManager[IO[bytes]]: ...
    def reading(self, location: str) -> AbstractContextManager[IO[bytes]]: ...
    def exists(self, location: str) -> bool: ...
    def list_names(self, folder: str) -> Iterable[str]: ...
    def walk(self, folder: str) -> Iterable[Entry]: ...
    def remove(self, location: str) -> None: ...
    def remove_tree(self, folder: str) -> None: ...
