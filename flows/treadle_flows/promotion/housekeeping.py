"""Opening a project's registry, moving it to a new remote, and pruning the store."""

import fcntl
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from treadle_flows.promotion import registry
from treadle_flows.promotion.registry import Registry
from treadle_flows.runs import kept_data
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.store import RESUME, RUNS, Store
from treadle_tasks.data import locked
from treadle_tasks.orchestration.driver import Dvc

STALE_DAYS = 14


def open_registry(checkout: Checkout, patient: bool = False) -> Registry:
    """The project's registry. What was stored before it had a remote moves there first."""
    store, local = checkout.store(patient), checkout.local_store()
    if store.root != local.root and Path(local.root).exists():
        with Path(f"{local.root}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if Path(local.root).exists():
                _carry_over(checkout, local, store)
    return Registry(store)


def prune(models: Registry, keep: int) -> list[int]:
    """Apply the rule in docs/operations.md; returns the versions whose files were deleted."""
    store = models.store
    for folder in (RUNS, RESUME):
        for name in _stale(store, folder):
            store.remove_tree(f"{folder}/{name}")
    # Files come before their record, so a run that died in between leaves some without one.
    # So may one that died while it pruned a version.
    if old := _stale(store, registry.FILES):
        is_pruned = models.fates()
        for name in old - {v.folder for v in models.versions() if not is_pruned.get(v.version)}:
            store.remove_tree(f"{registry.FILES}/{name}")
    pruned = models.prune_refused(keep)
    _free_data(models)
    return pruned


def _free_data(models: Registry) -> None:
    store, is_pruned, versions = models.store, models.fates(), models.versions()
    wanted = {one.run for one in versions if not is_pruned.get(one.version)}
    # A run that has listed its data but has no version may be about to add one.
    dead = {name.removesuffix(".json") for name in _stale(store, kept_data.LISTS)}
    ended = dead | {one.run for one in versions}
    kept_data.release(store, (kept_data.runs(store) & ended) - wanted)


def _stale(store: Store, folder: str) -> set[str]:
    touched: defaultdict[str, float] = defaultdict(float)
    for entry in store.entries(folder):
        name = entry.name.partition("/")[0]
        touched[name] = max(touched[name], entry.modified)
    return {name for name, when in touched.items() if time.time() - when > STALE_DAYS * 86_400}


def _carry_over(checkout: Checkout, local: Store, remote: Store) -> None:
    """Safe to repeat after an interruption: the local store goes only at the very end."""
    print(f"Moving {local.root} to {remote.root}.", file=sys.stderr)
    for folder in (kept_data.LISTS, kept_data.OBJECTS, registry.FILES, RUNS, RESUME):
        for entry in local.entries(folder):
            name = f"{folder}/{entry.name}"
            if folder != kept_data.OBJECTS or _is_sound(local.locate(name)):
                remote.upload(Path(local.locate(name)), name)
    _merge(Registry(local), Registry(remote))
    if commits := checkout.experiments():
        with Dvc(checkout.root, partial(print, file=sys.stderr)) as dvc:
            remote.transfer(
                partial(dvc.call, "push_present", remote=remote.remote, commits=commits)
            )
    local.remove_tree("")


def _is_sound(path: str) -> bool:
    is_from_dvc_2 = "/files/md5/" not in path  # Its hash is of other bytes.
    return is_from_dvc_2 or kept_data.object_name(path).removesuffix(".dir") == locked.md5(
        Path(path)
    )


def _merge(old: Registry, new: Registry) -> None:
    """Versions keep their numbers in an empty registry, and otherwise follow those there."""
    known = {version.folder: version.version for version in new.versions()}
    numbers: dict[int, int] = {}
    decisions, fates = old.decisions(), old.fates()
    for version in old.versions():
        moved = version.model_copy(update={"started_from": numbers.get(version.started_from or 0)})
        number = numbers[version.version] = known.get(version.folder) or new.add(moved, {}).version
        if version.version in fates:
            new.settle(number, fates[version.version])
        if decision := decisions.get(version.version):
            rivals = {key: numbers.get(getattr(decision, key)) for key in ("champion", "best")}
            new.decide(number, decision.model_copy(update=rivals))
    # A champion that the remote has from elsewhere stays in use.
    for reign in old.reigns():
        renumbered = {"version": numbers[reign.version], "best": numbers.get(reign.best or 0)}
        if not new.begin(reign.model_copy(update=renumbered)):
            break
