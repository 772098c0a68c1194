"""Bringing a registered version back into a clone of the project."""

import tempfile
from pathlib import Path

from treadle import storage
from treadle.errors import ConfigurationError
from treadle_flows.promotion import registry
from treadle_flows.promotion.registry import Registry, Version
from treadle_flows.runs import snapshot
from treadle_flows.runs.checkout import Checkout
from treadle_tasks import layout
from treadle_tasks.orchestration.driver import Dvc


def as_experiment(checkout: Checkout, models: Registry, version: Version) -> str:
    """Make the version a DVC experiment, with its data in the cache; returns its name."""
    base = (
        version.commit
        if version.commit and checkout.has_commit(version.commit)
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
        dvc.call("fetch", commit=commit, remote=models.store.remote)
    if version.started_from is not None:
        start = models.fetch_model(models.version(version.started_from), layout.WORK / "models")
        storage.copy(start, version.parameters["model"]["init_from"])
    return name
