"""Saving during a run. Callbacks that save at the same point share one copy of the state."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from treadle.checkpoint.shards import local_part
from treadle.checkpoint.weights import require_finite
from treadle.checkpoint.writer import Writer
from treadle.hook_table import call
from treadle.loops import state
from treadle.loops.run import Run

_LARGE_BYTES = 2**20


@dataclass
class SaveRequest:
    path: str
    then_remove: Sequence[str] = ()
    weights_only: bool = False
    measured_weights: dict[str, Any] = field(default_factory=dict)
    """Weights that a score was measured on, where hooks have changed them since."""
    on_failure: Callable[[], None] | None = None


class Saver:
    def __init__(self, run: Run) -> None:
        self._run, self.writer = run, Writer(run.strategy)
        self.requests: list[SaveRequest] = []

    def prepare(self) -> None:
        """Get ready for a large first save. Call it once the optimizers have their state."""
        optimizers = self._run.trainer.optimizers
        states = (v for o in optimizers for own in o.state.values() for v in own.values())
        live = (v for v in (*self._run.module.parameters(), *states) if torch.is_tensor(v))
        dense = (local_part(t.detach()) for t in live if not is_lazy(t) and not t.is_sparse)
        if large := [tensor for tensor in dense if tensor.nbytes >= _LARGE_BYTES]:
            self.writer.prepare_for(large)

    def flush(self) -> None:
        """Start writing what was requested. Every rank calls this."""
        if self.requests:
            self._run.profiler.timed("checkpoint", self._flush)()

    def _flush(self) -> None:
        requests, self.requests = self.requests, []
        groups: dict[tuple[bool, int], list[SaveRequest]] = {}
        for request in requests:
            variant = id(request.measured_weights) if request.measured_weights else 0
            groups.setdefault((request.weights_only, variant), []).append(request)
        # Ordinary checkpoints come last, with the removals, since a resume takes the newest file.
        ordered = [groups[key] for key in sorted(groups, reverse=True)]
        written = {request.path for request in requests}
        removals = [path for r in requests for path in r.then_remove if path not in written]
        for place, group in enumerate(ordered):
            try:
                self._submit(group, removals if group is ordered[-1] else [])
            except BaseException:
                _undo([request for later in ordered[place:] for request in later])
                raise

    def _submit(self, requests: list[SaveRequest], removals: list[str]) -> None:
        run, first = self._run, requests[0]
        if run.update is not None:
            run.update.losses.check()
        require_finite(run.module, run.progress.global_step)
        saved = state.collect(run, weights_only=first.weights_only)
        if first.measured_weights and state.TRAINING_WEIGHTS not in saved:
            if not first.weights_only:
                saved[state.TRAINING_WEIGHTS] = saved["state_dict"]
            saved["state_dict"] = saved["state_dict"].copy()
            kept = saved["state_dict"].keys() & first.measured_weights.keys()
            saved["state_dict"].update({key: first.measured_weights[key] for key in kept})
        paths = list(dict.fromkeys(request.path for request in requests))
        if not first.weights_only:  # So that a resume can finish this save, if a kill cuts it.
            saved["treadle"]["save"] = {"paths": paths, "remove": removals}
        trainer, module = run.trainer, run.module

        def announce(path: str) -> None:
            for callback in trainer.callbacks:
                call(callback, "on_checkpoint_written", trainer, module, path)

        self.writer.submit(
            saved,
            paths,
            then_remove=removals,
            on_written=announce,
            on_failure=lambda: _undo(requests),
        )


def save_now(run: Run, request: SaveRequest) -> None:
    """Write one file and wait for it, during the run or after it."""
    with ExitStack() as undo:
        if (saver := getattr(run, "saver", None)) is None:
            saver = Saver(run)
            undo.callback(saver.writer.close)
        saver.requests.append(request)
        saver.flush()
        saver.writer.wait()


def _undo(requests: list[SaveRequest]) -> None:
    for request in requests:
        if request.on_failure is not None:
            request.on_failure()
