"""Keeps a copy of a fit's resume state in the store, so that another machine can carry on.

It runs beside the stage, never in it: a slow or absent store costs no training. Each copy is the
folder as it was at one instant, and counts only once its manifest is written.
"""

import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from treadle import storage
from treadle_flows.runs.store import RESUME, Store
from treadle_tasks.orchestration.stage_tasks import log

_MANIFEST = "manifest.json"
_LEAST_PAUSE = 1.0
_PAUSE_PER_UPLOAD_SECOND = 4


class Mirror:
    """The state of the fit whose inputs have the fingerprint `key`."""

    def __init__(self, store: Store, key: str, folder: Path) -> None:
        self._store = store
        self._home = f"{RESUME}/{key}"
        self._folder = folder
        self._sent: dict[str, str] = {}

    def restore(self) -> None:
        """Bring back the newest copy from each node."""
        for _ in range(5):
            # A run with the same inputs may be replacing the copy that is being read.
            with suppress(FileNotFoundError):
                return self._restore_once()
            shutil.rmtree(self._folder, ignore_errors=True)
        return None

    def clear(self) -> None:
        """Delete every copy, once the stage's outputs are safe."""
        self._store.remove_tree(self._home)

    @contextmanager
    def following(self, run: str, node: int = 0) -> Iterator[None]:
        """Copy each new state while the block runs, and the last one if it fails."""
        target = f"{self._home}/{node}/{run}"
        self._sent = _stored_names(target, storage.walk(self._folder))  # What was restored.
        stopped = threading.Event()

        def follow() -> None:
            pause = _LEAST_PAUSE
            while not stopped.wait(pause):
                start = time.monotonic()
                sent = self._try_to_send(target)
                spent = time.monotonic() - start if sent else 0
                pause = max(_LEAST_PAUSE, spent * _PAUSE_PER_UPLOAD_SECOND)

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
            self._try_to_send(target)  # A stage that was published has left nothing to send.

    def _restore_once(self) -> None:
        manifests = [e for e in self._store.entries(self._home) if e.name.endswith(_MANIFEST)]
        manifests.sort(key=lambda entry: entry.modified)
        newest = {entry.name.partition("/")[0]: entry.name for entry in manifests}
        for node in sorted(newest, key=int, reverse=True):  # Where they differ, node 0 is right.
            manifest = self._store.read(f"{self._home}/{newest[node]}")
            if manifest is None:
                raise FileNotFoundError(newest[node])
            for name, stored in manifest["files"].items():
                self._store.download(stored, self._folder / name)
                # The engine looks for the newest checkpoint first.
                os.utime(self._folder / name, (manifest["times"][name],) * 2)
        if newest:
            log("Fetched the resume state of an earlier attempt.")

    def _try_to_send(self, target: str) -> bool:
        try:
            self._send(replace(self._store, patient=False), target)
        except OSError as error:
            # A file that has gone was replaced by a newer one, which the next round takes.
            if not isinstance(error, FileNotFoundError):
                print(f"The resume state is not mirrored yet: {error}", flush=True)
            return False
        return True

    def _send(self, store: Store, target: str) -> None:
        entries = storage.walk(self._folder)
        files = _stored_names(target, entries)
        if files.items() <= self._sent.items():
            return
        present = {f"{target}/{entry.name}" for entry in store.entries(target)}
        with ExitStack() as stack:
            # An open file stays readable when the stage replaces it.
            opened = {name: stack.enter_context((self._folder / name).open("rb")) for name in files}
            if storage.walk(self._folder) != entries:
                return
            for name, stored in files.items():
                if stored not in present:
                    with storage.writing(store.locate(stored)) as copy:
                        shutil.copyfileobj(opened[name], copy)
        times = {entry.name: entry.modified for entry in entries}
        store.write(f"{target}/{_MANIFEST}", {"files": files, "times": times})
        self._sent = files
        for stored in present - {*files.values(), f"{target}/{_MANIFEST}"}:
            store.remove(stored)


def _stored_names(target: str, entries: list[storage.Entry]) -> dict[str, str]:
    return {entry.name: f"{target}/{entry.tag}-{Path(entry.name).name}" for entry in entries}
