"""The shared store: `treadle/PROJECT/` in the project's default DVC remote."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from treadle import storage
from treadle.errors import ConfigurationError, TreadleError
from treadle_flows.patience import patiently

T = TypeVar("T")

FORMAT = 1

RUNS = "runs"
RESUME = "resume"

# Only these settings of a remote are sent to workers, which bring their own credentials.
_PUBLIC_SETTINGS = (
    *("url", "endpointurl", "region", "profile", "credentialpath", "configpath"),
    *("use_ssl", "ssl_verify", "sse", "sse_kms_key_id", "acl"),
)
_UPLOAD_SETTINGS = {"sse": "ServerSideEncryption", "sse_kms_key_id": "SSEKMSKeyId", "acl": "ACL"}


@dataclass(frozen=True, repr=False)
class Store:
    """Files by their names under `root`."""

    root: str
    remote: dict[str, Any]
    """The DVC remote for data and outputs, as a section of DVC's configuration."""
    patient: bool = False
    """Whether to wait out an outage, as unattended runs do."""

    def __post_init__(self) -> None:
        if storage.is_remote(self.root):
            storage.grant(self.root, _access(self.remote))

    def public_remote(self) -> dict[str, Any]:
        """The remote's settings without its credentials."""
        return {key: self.remote[key] for key in _PUBLIC_SETTINGS if key in self.remote}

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
            raise TreadleError(
                f"{self.locate(name)} is damaged. Restore it from a backup."
            ) from None
        if is_later:
            raise TreadleError(f"{self.locate(name)} was written by a later Treadle. Upgrade.")
        return document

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


def dvc_config(folder: Path) -> Any:
    """DVC's settings as a command in this folder would see them, user-wide ones included."""
    from dvc.config import Config
    from dvc.exceptions import DvcException

    try:
        return Config(str(folder / ".dvc") if (folder / ".dvc").is_dir() else None)
    except DvcException as error:
        # The parser quotes a line that it cannot read, which may hold a key.
        cause = re.sub(r"(?<=Invalid line) \(.*\)", "", str(error))
        raise ConfigurationError(f"DVC's configuration cannot be used: {cause}") from None


def default_remote(folder: Path) -> dict[str, Any] | None:
    """The settings of a project's default remote, if it has one."""
    config = dvc_config(folder)
    if (name := config["core"].get("remote")) is None:
        return None
    remote = {**config["remote"].get(name, {})}
    if "url" not in remote:
        raise ConfigurationError(f"The default DVC remote {name!r} is not defined. Add it.")
    remote["url"] = str(remote["url"])
    scheme, separator, _ = remote["url"].partition("://")
    if separator and scheme != "s3":
        raise ConfigurationError(
            f"The default DVC remote {name!r} is of the kind {scheme}://, but Treadle needs S3 or "
            "a folder. Set one with `dvc remote add --default NAME URL`."
        )
    if re.match(r"\w+://[^/]*@", remote.get("endpointurl") or ""):  # It is sent to workers.
        raise ConfigurationError(
            f"The endpointurl of the DVC remote {name!r} holds a login. Remove it, and give the "
            "keys as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    for option in ("version_aware", "worktree", "sse_customer_key"):
        if remote.get(option):
            raise ConfigurationError(
                f"The default DVC remote {name!r} sets {option}, which Treadle cannot work with. "
                "Make a remote without it the default."
            )
    return remote


def with_own_credentials(remote: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Add what this machine's own DVC configuration says about the same remote."""
    known = dvc_config(folder)["remote"].values()
    own: dict[str, Any] = next((one for one in known if one.get("url") == remote["url"]), {})
    return {**remote, **own, "url": remote["url"]}


def _encode(document: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **document}, indent=1).encode()


def _access(remote: dict[str, Any]) -> storage.S3Access:
    return storage.S3Access(
        endpoint_url=remote.get("endpointurl"),
        region=remote.get("region"),
        profile=remote.get("profile"),
        credentials_file=remote.get("credentialpath"),
        config_file=remote.get("configpath"),
        access_key_id=remote.get("access_key_id"),
        secret_access_key=remote.get("secret_access_key"),
        session_token=remote.get("session_token"),
        verify=remote.get("ssl_verify"),
        upload_arguments=tuple(
            (argument, remote[key]) for key, argument in _UPLOAD_SETTINGS.items() if key in remote
        ),
    )
