"""Writing checkpoints behind the loop."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from treadle import storage
from treadle.checkpoint import files
from treadle.checkpoint.background import Background
from treadle.checkpoint.shards import Shards, shard_file, shard_folder
from treadle.checkpoint.snapshot import Snapshots
from treadle.errors import CheckpointError

if TYPE_CHECKING:
    from treadle.distributed.strategy import Strategy


class Writer:
    """Writes one save at a time, so that memory holds one copy of the state at most."""

    def __init__(self, strategy: "Strategy") -> None:
        self._strategy = strategy
        self._writes = strategy.is_global_zero or strategy.sharded
        self._snapshots = Snapshots()
        self._background = Background()
        self._undo: Callable[[], None] | None = None
        self._changing: Sequence[str] = ()

    def prepare_for(self, tensors: list[Tensor]) -> None:
        """Touch the first save's memory behind the loop, which would otherwise wait for that."""
        if self._writes and not self._background.has_started:
            self._background.start(partial(self._snapshots.reserve, tensors))

    def submit(
        self,
        state: dict[str, Any],
        paths: Sequence[str],
        *,
        then_remove: Sequence[str] = (),
        on_written: Callable[[str], None] | None = None,
        on_failure: Callable[[], None] | None = None,
    ) -> None:
        """Copy `state` now; write it to each of `paths` later. Every rank calls this."""
        self.wait()
        if not self._writes:
            return
        flat, shards = self._snapshots.take(state)
        token = self._strategy.broadcast(os.urandom(6).hex()) if shards.paths else ""

        def work() -> None:
            for path in paths:
                if shards.paths:
                    self._write_shards(flat, shards, path, token)
                if self._strategy.is_global_zero:
                    files.write(flat, path)
                    self._undo = None
                    _remove_other_shards(path, token)
                    if on_written is not None:
                        on_written(path)
            for path in then_remove if self._strategy.is_global_zero else ():
                files.remove(path)

        self._undo, self._changing = on_failure, [*paths, *then_remove]
        self._background.start(work)

    def exists(self, path: str) -> bool:
        """Whether a file is at `path` once the last save is in place."""
        if path in self._changing:
            self.wait()
        return storage.exists(path)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._background.error is not None:
            self.wait()

    def wait(self) -> None:
        """Wait until the last save is in place, or raise its error."""
        if self._background.is_calling:
            return
        self._background.wait()
        error, undo = self._background.error, self._undo
        self._background.error = self._undo = None
        if error is not None:
            if undo is not None:
                undo()
            raise error

    def close(self) -> None:
        self._background.close()

    def _write_shards(self, flat: dict[str, Any], shards: Shards, path: str, token: str) -> None:
        """The main file names the shards, so it may be written only once all are in place."""
        strategy, written = self._strategy, False
        parts: Iterator[tuple[int, Any]] = iter([(strategy.global_rank, shards.tensors)])
        if strategy.spans_nodes and not storage.is_remote(path):  # They may share no disk.
            parts = strategy.hand_to_first_writer(shards.tensors)
        try:
            for rank, tensors in parts:
                files.write(tensors, shard_file(path, token, rank))
            written = True
        finally:
            deque(parts, maxlen=0)  # After an error the other ranks still wait to be heard.
            everywhere = strategy.all_writers_succeeded(written)
        if not everywhere:
            raise CheckpointError(f"Another rank could not write its shard of {path}.")
        layout = {"token": token, "ranks": strategy.world_size, "paths": shards.paths}
        flat["treadle"]["shards"] = layout


def _remove_other_shards(path: str, token: str) -> None:
    if token:
        for name in storage.list_names(shard_folder(path)):
            if not name.startswith(token):
                storage.remove(storage.join(shard_folder(path), name))
