"""Bringing an experiment into the project. `dvc exp apply` alone overwrites without asking."""

import subprocess
import sys
import tempfile
from pathlib import Path

from treadle.errors import ConfigurationError, TreadleError
from treadle_flows.runs import kept_data, snapshot
from treadle_flows.runs.checkout import AUTHOR, Checkout
from treadle_flows.runs.store import Store
from treadle_tasks.errors import listing
from treadle_tasks.orchestration.driver import Dvc, child_environment


def advice(name: str) -> str:
    """The safe way to apply an experiment, as words for a message."""
    return f"`treadle models --apply {name}` saves your work, then runs `dvc exp apply {name}`"


def fetch(dvc: Dvc, store: Store, commit: str) -> list[str]:
    """Have a commit's data in the cache; returns the paths that the five stages still lack."""
    lacking: list[str] = dvc.call(
        "fetch", commit=commit, remotes=[kept_data.remote(store), store.remote]
    )
    return lacking


def save_work(checkout: Checkout, dvc: Dvc, store: Store, target: str) -> None:
    """Keep as an experiment whatever is not committed, and applying `target` would overwrite."""
    base = checkout.head()
    assert base is not None
    with tempfile.TemporaryDirectory() as scratch:
        project, folder = str(checkout.root), Path(scratch)
        added = dvc.call(
            "record_added", project=project, folder=scratch, wanted=["."], remote=store.remote
        )
        sources = {
            name: checkout.root / name
            for name in {*_at_stake(checkout, target), *snapshot.PIPELINE_FILES}
            if not checkout.credentials.include(checkout.root, name)
        }
        tree = checkout.tree(base, sources | {name: folder / name for name in added["files"]})
    if tree not in map(checkout.tree_of, (base, target)):
        name = f"work-{tree[:8]}"
        checkout.keep_tree(name, base, tree)
        print(f"Your uncommitted work is saved. `treadle models --apply {name}` brings it back.")


def apply(checkout: Checkout, store: Store, name: str) -> None:
    """Save the present work, and replace it with an experiment's."""
    if (commit := checkout.experiment(name)) is None:
        raise ConfigurationError(
            f"There is no experiment {name}. `dvc exp list --all-commits` lists them, and "
            "`treadle models --fetch VERSION` makes one of a version."
        )
    with Dvc(checkout.root, print) as dvc:
        fetch(dvc, store, commit)
        save_work(checkout, dvc, store, commit)
        unsaved = set(dvc.call("unsaved", commit=commit)) - {*checkout.tracked_files()}
    if unsaved:
        raise ConfigurationError(
            f"Applying {name} would overwrite {listing(sorted(unsaved), 5)}, of which DVC has no "
            "copy. Move that away first."
        )
    # No experiment holds these, and git would put back the committed ones.
    private = {
        path: (path.read_bytes(), path.stat().st_mode)
        for one in _at_stake(checkout, commit)
        if checkout.credentials.include(checkout.root, one)
        and (path := checkout.root / one).is_file()
        and not path.is_symlink()
    }
    try:
        command = [sys.executable, "-P", "-m", "dvc", "exp", "apply", commit]
        status = subprocess.call(command, cwd=checkout.root, env=AUTHOR | child_environment())
    finally:
        for path, (content, mode) in private.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            path.chmod(mode)
            path.write_bytes(content)
    if status:
        raise TreadleError(f"DVC could not apply all of {name}. `dvc status` says what is missing.")


def _at_stake(checkout: Checkout, commit: str) -> set[str]:
    return {*checkout.tracked_files(), *checkout.files_of(commit)}
