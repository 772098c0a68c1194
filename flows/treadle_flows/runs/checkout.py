"""The user's project folder. Runs read it, and add to it only experiments and DVC's cache."""

import tempfile
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path

from treadle import storage
from treadle_flows import deployments
from treadle_flows.runs.credentials import Credentials
from treadle_flows.runs.identity import Identity
from treadle_flows.runs.remote import default_remote, dvc_config
from treadle_flows.runs.store import FORMAT, Store
from treadle_tasks import layout
from treadle_tasks.git import git

_AUTHOR = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Treadle"), ("EMAIL", "treadle@localhost"))
}

_SET_UP = (".dvc/config", deployments.FILE)
_LINK_AND_SUBMODULE_MODES = ("120000", "160000")


class Checkout:
    """A project in git."""

    def __init__(self, root: Path = Path()) -> None:
        self.root = root.resolve()
        self.deployments = deployments.read(self.root)
        self.name = self.deployments.project
        self.identity = Identity(self.root, self.deployments.id)
        self._git = partial(git, self.root)

    @cached_property
    def cache(self) -> Path:
        """DVC's cache, which all runs of this checkout share."""
        return Path(dvc_config(self.root)["cache"].get("dir") or self.root / ".dvc/cache")

    @cached_property
    def credentials(self) -> Credentials:
        """The files that must not leave this machine."""
        return Credentials(self.root)

    def local_store(self) -> Store:
        """The store of a project without a remote. DVC's cache has a remote's layout."""
        return Store(str(self.root / layout.WORK / "store"), {"url": str(self.cache)})

    def store(self, patient: bool = False) -> Store:
        """The store in the default remote, or else the local one."""
        if (remote := default_remote(self.root)) is None:
            return self.local_store()
        root = storage.join(remote["url"], "treadle", self.name)
        plain = Store(root, remote, patient, self.root / layout.WORK / f"records-{FORMAT}")
        # Only those who are about to write claim a store: runs, and a local registry on its way.
        return self.identity.store(plain, claim=patient or Path(self.local_store().root).exists())

    def head(self) -> str | None:
        """The present commit, if there is one."""
        return self._git("rev-list", "--max-count=1", "--ignore-missing", "HEAD").strip() or None

    def tracked_files(self) -> list[str]:
        """The files that git tracks, those of submodules included."""
        return self._git("ls-files", "-z", "--recurse-submodules").split("\0")[:-1]

    def untracked_files(self, paths: Iterable[str]) -> list[str]:
        """The files at or under these paths that git neither tracks nor ignores."""
        listing = self._git("ls-files", "-z", "--others", "--exclude-standard", "--", *paths)
        return listing.split("\0")[:-1]

    def experiments(self) -> list[str]:
        """The commits of the DVC experiments."""
        return self._git("for-each-ref", "--format=%(objectname)", "refs/exps/??/*/*").split()

    def experiment(self, name: str) -> str | None:
        """The commit of the newest DVC experiment of a name."""
        form = "--format=%(objectname) %(refname:lstrip=4)"
        rows = self._git("for-each-ref", "--sort=committerdate", form, "refs/exps/??/*/*")
        return {one: commit for commit, one in map(str.split, rows.splitlines())}.get(name)

    def files_of(self, commit: str) -> list[str]:
        """The project's files in a commit."""
        return self._git("ls-tree", "-z", "-r", "--name-only", commit).split("\0")[:-1]

    def differing(self, commit: str) -> list[str]:
        """The project's files that are otherwise in a commit, but for credentials."""
        options = ("-z", "--name-only", "--relative", "--no-renames", "--ignore-submodules")
        names = self._git("diff", *options, commit, "--").split("\0")[:-1]
        return [one for one in names if not self.credentials.include(self.root, one)]

    def restore(self, commit: str, files: list[str]) -> None:
        """Make files as they are in a commit, or remove them. The index stays as it is."""
        if files:
            options = ("--pathspec-from-file=-", "--pathspec-file-nul")
            self._git("restore", "--source", commit, *options, stdin="\0".join(files))

    def tree_of(self, commit: str) -> str:
        """The hash of a commit's contents."""
        return self._git("rev-parse", f"{commit}^{{tree}}").strip()

    def keep_experiment(self, name: str, base: str, folder: Path, files: Iterable[str]) -> str:
        """Commit a folder's files on top of `base` as a DVC experiment; returns the commit."""
        return self.keep_tree(name, base, self.tree(base, {one: folder / one for one in files}))

    def keep_tree(self, name: str, base: str, tree: str) -> str:
        """Commit a tree on top of `base` as a DVC experiment; returns the commit."""
        message = f"dvc: commit experiment {name}"
        commit = self._git("commit-tree", tree, "-p", base, "-m", message, **_AUTHOR).strip()
        self._git("update-ref", _reference(name, base), commit)
        return commit

    def drop_experiment(self, name: str, base: str) -> None:
        """Remove a DVC experiment."""
        self._git("update-ref", "-d", _reference(name, base))

    def tree(self, base: str, files: Mapping[str, Path]) -> str:
        """The tree of `base` with these files' contents, and without those that are absent.

        It uses an index of its own, so the user's index, files and branches stay as they are.
        """
        prefix = self._git("rev-parse", "--show-prefix").rstrip("\n")
        with tempfile.TemporaryDirectory() as scratch:
            index = {"GIT_INDEX_FILE": str(Path(scratch, "index"))}
            self._git("read-tree", base, **index)
            staged = self._git("ls-files", "-z", "--stage", **index).split("\0")[:-1]
            as_they_are = [
                row.split("\t")[1] for row in staged if row.startswith(_LINK_AND_SUBMODULE_MODES)
            ]
            names = [one for one in files if not any(map(Path(one).is_relative_to, as_they_are))]
            # Snapshots lack these, and applying an experiment must not take the remote away.
            sources = {one: files[one] for one in names} | {one: self.root / one for one in _SET_UP}
            present = [one for one, path in sources.items() if path.is_file()]
            paths = "".join(f"{sources[one]}\n" for one in present)
            blobs = self._git("hash-object", "-w", "--stdin-paths", stdin=paths)
            rows = dict.fromkeys(names, f"0 {'0' * len(base)}")  # Mode 0 removes an entry.
            for one, blob in zip(present, blobs.split(), strict=True):
                mode = "100755" if sources[one].stat().st_mode & 0o100 else "100644"
                rows[one] = f"{mode} {blob}"
            changes = "".join(f"{row}\t{prefix}{one}\0" for one, row in rows.items())
            self._git("update-index", "-z", "--index-info", stdin=changes, **index)
            return self._git("write-tree", **index).strip()


def _reference(name: str, base: str) -> str:
    return f"refs/exps/{base[:2]}/{base[2:]}/{name}"
