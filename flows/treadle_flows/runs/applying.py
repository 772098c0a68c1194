"""Bringing an experiment into the project.

`dvc exp apply` overwrites without asking, and does so in the whole git repository.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from treadle.errors import ConfigurationError, TreadleError
from treadle_flows.runs import kept_data, snapshot
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.store import Store
from treadle_tasks.errors import listing
from treadle_tasks.orchestration.driver import Dvc, child_environment

_WORK = "work-"


def advice(name: str) -> str:
    """The safe way to apply an experiment, as words for a message."""
    return f"`treadle models --apply {name}` is `dvc exp apply {name}` with your work saved first"


def remotes(store: Store) -> list[dict[str, Any]]:
    """Where versions' data is, as sections of DVC's configuration."""
    return [kept_data.remote(store), store.remote]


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
            for name in {
                *checkout.tracked_files(),
                *checkout.files_of(target),
                *snapshot.PIPELINE_FILES,
            }
            if not checkout.credentials.include(checkout.root, name)
        }
        tree = checkout.tree(base, sources | {name: folder / name for name in added["files"]})
    if tree not in map(checkout.tree_of, (base, target)):
        name = f"{_WORK}{tree[:8]}"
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
        dvc.call("fetch", commit=commit, remotes=remotes(store))
        save_work(checkout, dvc, store, commit)
        files = checkout.differing(commit)
        hides_the_same = all(Path(one).name != ".dvcignore" for one in files)
        unsaved = dvc.call("unsaved", commit=commit, hides_the_same=hides_the_same)
        if unsaved := sorted({*unsaved} - {*checkout.tracked_files()}):
            raise ConfigurationError(
                f"Applying {name} would overwrite {listing(unsaved, 5)}, of which DVC has no "
                "copy. Move that away first."
            )
        checkout.restore(commit, files)
        command = [sys.executable, "-P", "-m", "dvc", "checkout", "--force"]
        if subprocess.call(command, cwd=checkout.root, env=child_environment()):
            raise TreadleError(
                f"DVC could not apply all of {name}. `dvc status` says what it lacks."
            )
        print(f"The project is now as in {name}.")
        if not name.startswith(_WORK) and (changed := dvc.call("changed_sources")):
            print(f"But {name} was trained on other contents of {listing(changed, 5)}.")
