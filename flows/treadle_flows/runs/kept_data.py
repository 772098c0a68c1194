"""Versions' data, in the store, where no clone's `dvc gc` reaches it.

It is laid out as a DVC remote, so a file that many versions share is there once. Each run lists
the objects that it needs, and an object goes when the last list that names it does.
"""

from collections.abc import Iterable
from typing import Any

from treadle_flows.runs.store import Store

FOLDER = "data"
OBJECTS = f"{FOLDER}/objects"
LISTS = f"{FOLDER}/lists"


def remote(store: Store) -> dict[str, Any]:
    """The objects' place, as a section of DVC's configuration."""
    return {**store.remote, "url": store.locate(OBJECTS)}


def claim(store: Store, run: str, objects: Iterable[str]) -> None:
    """List a run's objects. This comes before their upload, which skips those that are there."""
    store.write(_list(run), {"objects": sorted({*objects, *_objects(store, [run])})})


def runs(store: Store) -> set[str]:
    """The runs that have a list."""
    return {entry.name.removesuffix(".json") for entry in store.entries(LISTS)}


def release(store: Store, unwanted: set[str]) -> None:
    """Delete the objects that only these runs need, and then their lists."""
    if not unwanted:
        return
    present = store.entries(OBJECTS)
    doomed = _objects(store, unwanted) - _objects(store, runs(store) - unwanted)
    for entry in present:
        if object_name(entry.name) in doomed:
            store.remove(f"{OBJECTS}/{entry.name}")
    for run in unwanted:
        store.remove(_list(run))


def object_name(path: str) -> str:
    """DVC keeps the object `abcd` as `ab/cd`."""
    return "".join(path.split("/")[-2:])


def _objects(store: Store, runs: Iterable[str]) -> set[str]:
    lists = filter(None, (store.read(_list(run)) for run in runs))
    return {name for one in lists for name in one["objects"]}


def _list(run: str) -> str:
    return f"{LISTS}/{run}.json"
