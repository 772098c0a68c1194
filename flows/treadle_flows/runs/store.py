"""The shared store: `treadle/PROJECT-ID/` in the project's default DVC remote."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from treadle import storage
from treadle.errors import TreadleError
from treadle_flows.patience import patiently
from treadle_flows.runs.remote import s3_access

T = TypeVar("T")

FORMAT = 1

RUNS = "runs"
RESUME = "resume"

_READERS = 10  # As many as boto3 keeps connections for.


@dataclass(frozen=True, repr=False)
class Store:
    """Files by their names under `root`."""

    root: str
    remote: dict[str, Any]
    """The DVC remote for data and outputs, as a section of DVC's configuration."""
    patient: bool = False
    """Whether to wait out an outage, as unattended runs do."""
    memory: Path | None = None
    """A local folder in which `read_all` keeps what it has read."""

    def __post_init__(self) -> None:
        if storage.is_remote(self.root):
            storage.grant(self.root, s3_access(self.remote))

    def beside(self, identifier: str) -> "Store":
        """The store of the project of this name that has this id."""
        return replace(self, root=f"{self.root}-{identifier}")

    def locate(self, name: str) -> str:
        """The path or URL of a file."""
        return storage.join(self.root, name)

    def exists(self, name: str) -> bool:
        """Whether a file is there."""
        return self._do(storage.exists, self.locate(name))

    def entries(self, folder: str) -> list[storage.Entry]:
        """Every file under a folder."""
        return self._do(storage.walk, self.locate(folder))

    def upload(self, path: Path, name: str) -> None:
        """Copy a file in."""
        self._do(storage.copy, path, self.locate(name))

    def download(self, name: str, path: Path) -> None:
        """Copy a file out."""
        self._do(storage.copy, self.locate(name), path)

    def remove(self, name: str) -> None:
        """Delete a file."""
        self._do(storage.remove, self.locate(name))

    def remove_tree(self, folder: str) -> None:
        """Delete a folder."""
        self._do(storage.remove_tree, self.locate(folder))

    def read(self, name: str) -> dict[str, Any] | None:
        """A JSON document, or None if it is absent."""
        try:
            document: dict[str, Any] = json.loads(self._do(storage.read_bytes, self.locate(name)))
            is_later = document.pop("format") > FORMAT
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self.damaged(name) from None
        if is_later:
            raise TreadleError(f"{self.locate(name)} was written by a later Treadle. Upgrade.")
        return document

    def read_all(self, folder: str) -> dict[str, dict[str, Any]]:
        """A folder's JSON documents by name. Only those that are new or changed are fetched."""
        entries = [entry for entry in self.entries(folder) if entry.name.endswith(".json")]
        names = {f"{self.root} {entry.name} {entry.tag}": entry.name for entry in entries}
        path = self.memory / f"{folder}.json" if self.memory else None
        known: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            known = json.loads(path.read_bytes()) if path else {}
        if missing := [key for key in names if not known.get(key)]:
            with ThreadPoolExecutor(_READERS) as pool:
                fetched = pool.map(self.read, (f"{folder}/{names[key]}" for key in missing))
                known.update(zip(missing, fetched, strict=True))
            if path:
                with suppress(OSError):  # A full disk must not keep anyone from reading.
                    storage.write_bytes(path, json.dumps({k: known[k] for k in names}).encode())
        return {name: known[key] for key, name in names.items() if known[key] is not None}

    def damaged(self, name: str) -> TreadleError:
        """The error for a document that cannot be understood."""
        return TreadleError(f"{self.locate(name)} is damaged. Restore it from a backup.")

    def write(self, name: str, document: dict[str, Any]) -> None:
        """Replace a JSON document."""
        self._do(storage.write_bytes, self.locate(name), _encode(document))

    def create(self, name: str, document: dict[str, Any]) -> bool:
        """Write a document unless another is there; returns whether this one now is."""
        data, location = _encode(document), self.locate(name)
        # If only the answer to a first try was lost, the file that is in the way is our own.
        return self._do(storage.create, location, data) or (
            self._do(storage.read_bytes, location) == data
        )

    def transfer(self, action: Callable[[], T]) -> T:
        """Let DVC move data. Its errors do not tell an outage, so the store is asked after each."""
        for _ in range(2):
            try:
                return self._do(action)
            except TreadleError:
                self.exists("registry")
        return action()

    def _do(self, action: Callable[..., T], *arguments: object) -> T:
        return patiently(lambda: action(*arguments)) if self.patient else action(*arguments)


def _encode(document: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **document}, indent=1).encode()
