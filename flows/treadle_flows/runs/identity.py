"""Telling projects of one name apart.

A project has an `id` in prefect.yaml. One from before there were ids is known by its first commit
and its folder in the repository, which its clones share and a move does not change.
"""

import hashlib
import sys
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from treadle.errors import ConfigurationError, TreadleError
from treadle.storage import StorageError
from treadle_flows import deployments
from treadle_flows.runs.store import Store
from treadle_tasks.git import git

_OWNER = "owner.json"
_NAMESAKES = "namesakes"
_VERSIONS = "registry/versions"


class Identity:
    """Which project a checkout is of."""

    def __init__(self, root: Path, declared: str | None) -> None:
        self._git = partial(git, root)
        self._declared = declared

    @cached_property
    def mark(self) -> str | None:
        """What others can know the project by; None if this clone cannot tell."""
        return self._declared or self._origin

    def is_other_than(self, mark: str) -> bool:
        """Whether a mark is certainly another project's."""
        commit, is_origin, _ = mark.partition(":")
        if self._declared:
            return self._declared != (_short(mark) if is_origin else mark)
        if self._origin is None:
            return False
        if not is_origin:
            return _short(self._origin) != mark
        return self._is_beside(mark) or not self.has_commit(commit)

    def has_commit(self, commit: str) -> bool:
        """Whether this clone has the commit."""
        return bool(self._git("rev-list", "--max-count=1", "--ignore-missing", commit).strip())

    def store(self, plain: Store, claim: bool) -> Store:
        """The project's store, given the one under its bare name, where release 0.1 put all.

        With `claim`, a project without an id marks that one as its own if nobody has.
        """
        if self._declared:
            return plain.beside(self._declared)
        if self._declared == "":
            return plain
        owner = (plain.read(_OWNER) or {}).get("project")
        if self._origin is None:
            self._refuse_if_in_doubt(plain, owner)
            return plain
        if owner and not self.is_other_than(owner):
            return plain
        own = plain.beside(_short(self._origin))
        if own.exists(_VERSIONS):
            return own
        if self._has_filled(plain, owner):
            if owner:
                print(
                    f"{plain.root} also holds the versions of another project of this name. To "
                    f'start a registry of its own, add `id: "{_short(self._origin)}"` to '
                    f"{deployments.FILE}.",
                    file=sys.stderr,
                )
            elif claim and not plain.create(_OWNER, {"project": self._origin}):
                return self.store(plain, claim=False)  # Another was quicker.
            return plain
        with suppress(OSError):  # A sign for shallow clones. Readers may have no right to write.
            plain.write(f"{_NAMESAKES}/{_short(self._origin)}.json", {})
        print(
            f"{plain.root} is another project's, so this one uses {own.root}. "
            f'If it is this project\'s after all, add `id: ""` to {deployments.FILE}.',
            file=sys.stderr,
        )
        return own

    def _refuse_if_in_doubt(self, plain: Store, owner: str | None) -> None:
        """Without its history, a project has the bare name only if no other is known to want it."""
        others = [entry.name.removesuffix(".json") for entry in plain.entries(_NAMESAKES)]
        is_ours = not others
        with suppress(TreadleError):  # A copy without git.
            is_beside = owner and self._is_beside(owner)
            is_ours = not is_beside and (is_ours or self._has_filled(plain, owner))
        if not is_ours:
            ids = "".join(f', or `id: "{one}"` for {plain.beside(one).root}' for one in others)
            raise ConfigurationError(
                "Several projects have this name, and without its whole git history this one "
                "cannot tell which registry is its own. Run `git fetch --unshallow`, or add to "
                f'{deployments.FILE} `id: ""` for {plain.root}{ids}.'
            )

    def _is_beside(self, origin: str) -> bool:
        """Whether another project is in that folder. If none is, ours may have moved from there."""
        folder = origin.partition(":")[2]
        top = Path(self._git("rev-parse", "--show-toplevel").rstrip("\n"))
        return folder != self._folder and (top / folder / deployments.FILE).exists()

    def _has_filled(self, store: Store, owner: str | None) -> bool:
        """Whether versions there rest on our commits, or nothing says that they are another's."""
        if owner and self.has_commit(owner.partition(":")[0]):
            return False  # Its owner is in this repository, so commits prove nothing.
        is_anothers = owner is not None
        for entry in reversed(store.entries(_VERSIONS)):
            try:
                commit = (store.read(f"{_VERSIONS}/{entry.name}") or {}).get("commit")
            except StorageError:
                raise
            except TreadleError:  # A damaged record is reported where it is needed.
                continue
            if commit and self.has_commit(commit):
                return True
            is_anothers |= bool(commit)
        return not is_anothers

    @cached_property
    def _folder(self) -> str:
        return self._git("rev-parse", "--show-prefix").rstrip("\n")

    @cached_property
    def _origin(self) -> str | None:
        with suppress(TreadleError):  # A copy without git, or with no commit yet.
            if self._git("rev-parse", "--is-shallow-repository").strip() == "false":
                first = self._git("rev-list", "--max-parents=0", "--first-parent", "HEAD")
                return f"{first.strip()}:{self._folder}"
        return None


def _short(origin: str) -> str:
    return hashlib.sha256(origin.encode()).hexdigest()[:12]
