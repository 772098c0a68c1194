"""Bringing a registered version back into a clone of the project."""

import tempfile
from pathlib import Path

from treadle import storage
from treadle.errors import ConfigurationError, TreadleError
from treadle_flows.promotion import registry
from treadle_flows.promotion.registry import Registry, Version
from treadle_flows.runs import applying, snapshot
from treadle_flows.runs.checkout import Checkout
from treadle_tasks import layout
from treadle_tasks.errors import listing
from treadle_tasks.orchestration.driver import Dvc


def as_experiment(checkout: Checkout, models: Registry, version: Version) -> str:
    """Make the version a DVC experiment, with its data in the cache; returns its name."""
    base = (
        version.commit
        if version.commit and checkout.identity.has_commit(version.commit)
        else checkout.head()
    )
    if base is None:
        raise ConfigurationError("An experiment needs a commit to rest on. Make one first.")
    name = f"version-{version.version}"
    models.fetch_model(version, checkout.root / layout.WORK / "models")
    with tempfile.TemporaryDirectory() as scratch:
        snapshot.restore(models.store, version.file(registry.SNAPSHOT), Path(scratch))
        files = [entry.name for entry in storage.walk(scratch)]
        commit = checkout.keep_experiment(name, base, Path(scratch), files)
    with Dvc(checkout.root, print) as dvc:
        remotes = applying.remotes(models.store)
        if lacking := dvc.call("fetch", commit=commit, remotes=remotes):
            checkout.drop_experiment(name, base)
            raise TreadleError(
                f"Version {version.version} cannot be brought back: {listing(lacking, 5)} is "
                "damaged or gone, perhaps through `dvc gc --cloud`. If a clone still has it, "
                f"fetch the version there, and run `treadle models --apply {name}` and `dvc push`."
            )
        # For those who go on with DVC's own command, which saves nothing.
        applying.save_work(checkout, dvc, models.store, commit)
        with tempfile.TemporaryDirectory() as scratch:  # Now the cache has the present data too.
            added = dvc.call("catch_up", commit=commit, folder=scratch, remotes=remotes)
            if mended := {one: Path(scratch, one) for one in added["files"]}:
                checkout.keep_tree(name, base, checkout.tree(commit, mended))
    if added["lost"]:
        print(
            f"Version {version.version} was trained on other contents of "
            f"{listing(added['lost'], 5)} than `dvc add` had recorded, and DVC has no copy of "
            f"them. {name} has the recorded ones, so do not repeat `prepare_data` from it."
        )
    if version.started_from is not None:
        start = models.fetch_model(models.version(version.started_from), layout.WORK / "models")
        storage.copy(start, version.parameters["model"]["init_from"])
    return name
