"""The files that may hold credentials. They stay out of every archive, even if git tracks them."""

import fnmatch
import os
import re
from contextlib import suppress
from pathlib import Path

from treadle_flows.runs.remote import dvc_config
from treadle_flows.scheduling import login

_NAMES = (
    *(".aws", ".ssh", ".kube", ".docker", ".prefect", ".env*", "*.env", "*.pem"),
    *(".netrc", ".pypirc", ".npmrc", ".pgpass", ".boto", ".s3cfg", ".git-credentials"),
    *("id_rsa", "id_ecdsa", "id_ed25519", "prefect.yaml", "prefect.toml", login.FOLDER),
)
_is_private_name = re.compile("|".join(map(fnmatch.translate, _NAMES))).match

_REMOTE_SETTINGS = (
    *("credentialpath", "configpath", "keyfile", "cert_path", "key_path"),
    *("gdrive_user_credentials_file", "gdrive_service_account_json_file_path"),
)
_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("BOTO_CONFIG", "GOOGLE_APPLICATION_CREDENTIALS", "PREFECT_PROFILES_PATH"),
)


class Credentials:
    """Knows them by their names, and as the files that settings point to, under any name."""

    def __init__(self, project: Path) -> None:
        remotes = dvc_config(project)["remote"].values()
        paths = [".dvc/config", ".dvc/config.local", ".git/config"]
        paths += [remote[key] for remote in remotes for key in _REMOTE_SETTINGS if key in remote]
        paths += [os.environ[name] for name in _VARIABLES if name in os.environ]
        with suppress(OSError):  # Prefect reads its settings, the API key too, from here as well.
            if b"tool.prefect" in (project / "pyproject.toml").read_bytes():
                paths.append("pyproject.toml")
        self._files = {_identity(project / Path(one).expanduser()) for one in paths} - {None}

    def include(self, folder: Path, name: str) -> bool:
        """Whether the file at a relative path is one of them, or a link to one."""
        path, parts = folder / name, name.split("/")
        if ".dvc" in parts or ".git" in parts:  # A link may lead there: both can hold data.
            return True
        if path.is_symlink():
            parts += os.path.relpath(os.path.realpath(path), folder.resolve()).split("/")
        return any(map(_is_private_name, parts)) or _identity(path) in self._files


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
