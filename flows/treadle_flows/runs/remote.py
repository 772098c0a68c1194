"""A DVC remote's settings: reading them, and passing them on without its credentials."""

import os
import re
from pathlib import Path
from typing import Any

from treadle import storage
from treadle.errors import ConfigurationError

_FILE_SETTINGS = ("credentialpath", "configpath")
# Only these settings of a remote are sent to workers, which bring their own credentials.
_PUBLIC_SETTINGS = (
    *("url", "endpointurl", "region", "profile", *_FILE_SETTINGS),
    *("use_ssl", "ssl_verify", "sse", "sse_kms_key_id", "acl"),
)
_UPLOAD_SETTINGS = {"sse": "ServerSideEncryption", "sse_kms_key_id": "SSEKMSKeyId", "acl": "ACL"}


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


def without_credentials(remote: dict[str, Any]) -> dict[str, Any]:
    """What a worker is told of a remote."""
    return {key: remote[key] for key in _PUBLIC_SETTINGS if key in remote}


def with_own_credentials(remote: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Add what this machine's own DVC configuration says about the same remote."""
    known = dvc_config(folder)["remote"].values()
    own: dict[str, Any] = next((one for one in known if one.get("url") == remote["url"]), {})
    # A file that only the sender has would hide this machine's ~/.aws.
    absent = {key for key in _FILE_SETTINGS if not os.access(remote.get(key, ""), os.R_OK)}
    sent = {key: value for key, value in remote.items() if key not in absent}
    return {**sent, **own, "url": remote["url"]}


def s3_access(remote: dict[str, Any]) -> storage.S3Access:
    """The same settings, as `treadle.storage` takes them."""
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
