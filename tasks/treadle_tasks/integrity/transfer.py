"""Moving outputs between the cache and remotes, checked against their hashes.

DVC's own push takes a folder for whole if its listing is there, and its fetch only warns of what
it cannot find.
"""

from typing import Any

from treadle_tasks.integrity.cache import Cache, counterpart


def travels(out: Any) -> bool:
    """Whether an output belongs in the default remote."""
    return bool(out.use_cache and out.can_push and not (out.remote or out.stage.is_repo_import))


def objects_of(out: Any) -> list[str]:
    """The names of a cached output's objects. A folder's listing comes last."""
    files = [entry.value for _, _, entry in out.get_obj()] if out.hash_info.isdir else []
    return [*files, out.hash_info.value]


def secure(out: Any) -> bool:
    """Have an output whole in the cache, from the workspace if need be; returns whether it is."""
    if out.changed_cache() and out.hash_info and out.exists:
        out.commit(relink=False)
    return not out.changed_cache()


def upload(remote: Any, out: Any) -> bool:
    """Send what a remote lacks of an output; returns False if the cache lacks it too."""
    if not secure(out):
        return False
    target, names = counterpart(remote, out.cache), objects_of(out)
    absent = set(names) - set(target.oids_exist(names))
    for part in (list(absent - {names[-1]}), list(absent & {names[-1]})):
        paths = [out.cache.oid_to_path(name) for name in part]
        target.add(paths, out.cache.fs, part, check_exists=False)
    return True


def download(cache: Cache, out: Any) -> bool:
    """Have an output whole in the cache, from a remote if need be; returns whether it is."""
    return (
        bool(out.hash_info)
        and cache.obtain(out.cache, [out.hash_info.value])
        and cache.obtain(out.cache, objects_of(out))
    )
