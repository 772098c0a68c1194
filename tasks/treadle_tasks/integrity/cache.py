"""A DVC repository whose cache gives out nothing that does not match its hash."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from dvc.repo import Repo
from dvc_data.hashfile.hash import file_md5
from dvc_data.hashfile.hash_info import HashInfo

from treadle import storage
from treadle_tasks import layout
from treadle_tasks.errors import DamageError
from treadle_tasks.integrity.hashes import Hashes, files_under

LISTING = ".dir"
"""Ends the name of the object that lists a folder's files."""


class Cache:
    """A damaged object is set aside when it is first asked for, so DVC finds it absent."""

    def __init__(self, repo: Any, hashes: Hashes, remotes: list[str]) -> None:
        self.repo = repo
        self.hashes = hashes
        self._remote_names = remotes
        for objects in filter(None, (repo.cache.local, repo.cache.legacy)):  # None without .dvc/.
            self._distrust(objects)

    @cached_property
    def remotes(self) -> list[Any]:
        """The remotes that were given, or else the project's default one."""
        default = self.repo.config["core"].get("remote")
        names = self._remote_names or ([default] if default else [])
        return [self.repo.cloud.get_remote(name) for name in names]

    def has(self, objects: Any, name: str) -> bool:
        """Whether an object is in the cache and sound."""
        path = objects.oid_to_path(name)
        try:
            if self.hashes.of(path, objects.hash_name) == name.removesuffix(LISTING):
                return True
            aside = self._aside(name)
            aside.parent.mkdir(exist_ok=True)
            Path(path).replace(aside)
            print(f"The cached object {name} was damaged. It is now {aside}.")
        except FileNotFoundError:
            pass
        return False

    def obtain(self, objects: Any, names: Iterable[str]) -> bool:
        """Download those of these objects that the cache lacks; returns whether it now has all."""
        missing = {name for name in names if not self.has(objects, name)}
        spoiled = []
        for remote in self.remotes if missing else []:
            source = counterpart(remote, objects)
            found = list(source.oids_exist(missing))
            objects.add([source.oid_to_path(name) for name in found], source.fs, found)
            for name in found:
                if self.has(objects, name):
                    missing.remove(name)
                else:
                    _remove_if_damaged(source, name)
                    spoiled.append((source, name))
            if not missing:
                break
        for source, name in spoiled:
            if name not in missing:
                with suppress(OSError):  # Readers may have no right to write.
                    source.add(objects.oid_to_path(name), objects.fs, name)
        return not missing

    def noted(self, files: list[str]) -> dict[str, Any]:
        """The hashes that DVC would give these files without reading them."""
        entries = self.repo.state.get_many(files, self.repo.fs, {})
        return {path: noted for path, _, noted in entries if noted}

    def note(self, files: list[str]) -> None:
        """Hash the files that DVC has not, and tell it, so that they are not read twice."""
        noted, rows = self.noted(files), []
        for path in files:
            if path not in noted:
                with suppress(FileNotFoundError):
                    before = self.repo.fs.info(path)
                    rows.append((path, HashInfo("md5", self.hashes.of(path)), before))
        self.repo.state.save_many(rows, self.repo.fs)

    def accept(self, outs: Iterable[Any]) -> None:
        """Trust outputs that DVC has just hashed, or has just taken from this cache."""
        for path, noted in self.noted(files_under(out.fs_path for out in outs)).items():
            self.hashes.accept(path, noted.name, noted.value)

    def verify(self, files: list[str]) -> dict[str, Any]:
        """Make sure that files are what DVC takes them for; returns the hashes that it knows."""
        for path, noted in self.noted(files).items():
            # A file that somebody has just written to is no longer noted, and is not damaged.
            if self.hashes.of(path, noted.name) != noted.value and self.noted([path]):
                self._mend(path, noted)
        self.hashes.save()
        return self.noted(files)

    def note_again(self, files: list[str]) -> None:
        """Give copies of damaged objects back the hashes that they were checked out under."""
        for out in self.repo.index.outs:
            ours = {path for path in files if out.fs.isin_or_eq(path, out.fs_path)}
            if not (ours and out.use_cache and (found := out.get_obj())):
                continue
            rows = found if out.hash_info.isdir else [((), None, out.hash_info)]
            for parts, _, recorded in rows:
                if (path := out.fs.join(out.fs_path, *parts)) in ours:
                    aside = self._aside(recorded.value)
                    if not self.has(out.cache, recorded.value) and aside.exists():
                        if self.hashes.of(path) == self.hashes.of(str(aside)):
                            self.repo.state.save(path, out.fs, recorded)

    def forget_runs(self, is_false: Callable[[Path], bool]) -> None:
        """Delete entries of the run cache."""
        for entry in Path(self.repo.stage_cache.cache_dir).glob("*/*/*"):
            with suppress(OSError):
                if is_false(entry):
                    entry.unlink()
                    entry.parent.rmdir()  # DVC fails on an empty one.

    def _mend(self, path: str, noted: Any) -> None:
        repo = self.repo
        _, out = repo.index.outs_trie.longest_prefix(repo.fs.parts(path))
        if out is None or not out.use_cache:  # It was edited, and its size and time were kept.
            repo.state.save(path, repo.fs, HashInfo(noted.name, self.hashes.of(path, noted.name)))
            return
        shown = Path(path).relative_to(repo.root_dir)
        is_made = out.stage.cmd and not out.stage.frozen
        if self.has(out.cache, noted.value) if is_made else self.obtain(out.cache, [noted.value]):
            aside = self._aside(self.hashes.of(path))
            storage.copy(path, aside)
            storage.copy(out.cache.oid_to_path(noted.value), path)
            repo.state.save(path, repo.fs, noted)
            print(f"{shown} was damaged, and has been restored. The damaged file is {aside}.")
        elif is_made:
            Path(path).unlink(missing_ok=True)
            raise DamageError(f"{shown} was damaged. Run `dvc repro`, which makes it again.")
        else:
            raise unmendable(out, shown)

    def _aside(self, name: str) -> Path:
        """Damaged data may be the only copy, and most of it is still good."""
        return Path(self.repo.cache.local_cache_dir, "damaged", name)

    def _distrust(self, objects: Any) -> None:
        check, get = objects.check, objects.get

        def checking(name: str, *arguments: object, **options: object) -> Any:
            self.has(objects, name)
            return check(name, *arguments, **options)

        def getting(name: str) -> Any:
            if name.endswith(LISTING):  # DVC reads a listing before it checks it.
                self.has(objects, name)
            return get(name)

        objects.check, objects.get = checking, getting


@contextmanager
def opened(
    root: str | None = None, remotes: Sequence[dict[str, Any]] = (), git: bool = True
) -> Iterator[Cache]:
    """A project's repository. `remotes` are sections of DVC's configuration, kept off the disk."""
    named = {f"treadle-{position}": remote for position, remote in enumerate(remotes)}
    config = {"remote": named, "core": {} if git else {"no_scm": True}}
    with (
        Repo(root, config=config, uninitialized=not git) as repo,
        closing(Hashes(Path(repo.site_cache_dir))) as hashes,
    ):
        yield Cache(repo, hashes, list(named))


def counterpart(remote: Any, objects: Any) -> Any:
    """The part of a remote that goes with a part of the cache. DVC 2 hashed in another way."""
    return remote.odb if objects.hash_name == "md5" else remote.legacy_odb


def unmendable(out: Any, shown: object) -> DamageError:
    """The error for damaged data that no stage makes."""
    is_pinned = out.stage.path_in_repo == layout.SOURCE_PIN.as_posix()
    remedy = (
        "Run `treadle refresh`, which downloads it again"
        if is_pinned
        else "If a version was trained on it, `treadle models --fetch VERSION` gets its copy. "
        "Otherwise put back a sound one, or `touch` it to train on it as it is"
    )
    return DamageError(f"{shown} is damaged, and DVC has no sound copy. {remedy}.")


def _remove_if_damaged(objects: Any, name: str) -> None:
    """While it is there, no push would replace it. But the damage may have come on the way."""
    with suppress(OSError):
        value = file_md5(objects.oid_to_path(name), objects.fs, name=objects.hash_name)
        if value != name.removesuffix(LISTING):
            objects.delete(name)
