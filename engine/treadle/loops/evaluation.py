"""The one loop behind the sanity check, validation, test and predict."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor

from treadle.containers import map_tensors
from treadle.distributed.buffers import BufferSync
from treadle.distributed.lockstep import Idle
from treadle.loops.run import Run
from treadle.metrics import objects
from treadle.metrics.store import Scope
from treadle.metrics.tally import Tally

# How many logged values may wait, unread, on the device.
FOLD_EVERY = 256
_WORDS = {"sanity_check": "validation", "validate": "validation"}
_LOADERS = {"sanity_check": "val", "validate": "val"}
_SUFFIX = "/dataloader_idx_"
_GAP = object()


class Abandoned(Exception):
    """A signal came, and the pass would not have ended in time."""


def sanity_limits(run: Run) -> list[int | None]:
    """Batches per loader. An iterator gets none: they would be missing from its validation."""
    loaders, steps = run.loaders["val"], run.settings.num_sanity_val_steps
    return [
        0 if one_shot else limit if steps == -1 else steps if count is None else min(steps, count)
        for count, limit, one_shot in zip(
            loaders.counts, loaders.limits, loaders.one_shot, strict=True
        )
    ]


def sanity_check(run: Run) -> None:
    """A short validation before training, which leaves no metric or checkpoint behind."""
    if not run.validates or not run.settings.num_sanity_val_steps:
        return
    evaluation, before = Evaluation(run, "sanity_check"), run.metrics.state_dict()
    if evaluation.has_batches:
        run.state.stage = "sanity_check"
        run.hooks.fire("on_sanity_check_start")
        evaluation.run()
        run.hooks.fire("on_sanity_check_end")
        run.metrics.load_state_dict(before)


class Evaluation:
    """One pass. `stage` is sanity_check, validate, test or predict."""

    def __init__(self, run: Run, stage: str, *, keep_predictions: bool = True) -> None:
        self._run, self._stage = run, stage
        self._word = _WORDS.get(stage, stage)
        self._predicting, self._sanity = stage == "predict", stage == "sanity_check"
        self._loaders = run.loaders[_LOADERS.get(stage, stage)]
        if not self._loaders.loaded:
            self._loaders.load(run)
        self._limits = sanity_limits(run) if self._sanity else self._loaders.limits
        self._several = len(self._limits) > 1
        self._epoch_end = run.hooks.method(f"{self._word}_epoch_end", 1)
        self._keeps_outputs = keep_predictions if self._predicting else self._epoch_end is not None
        self._tally, self._epoch_scope = Tally(), Scope()
        self._step_rows: list[dict[str, Any]] = []
        self.outputs: list[list[Any]] = []
        self._results: dict[str, Tensor] = {}

    @property
    def has_batches(self) -> bool:
        return any(limit != 0 for limit in self._limits)

    def run(self) -> None:
        run, hooks, word = self._run, self._run.hooks, self._word
        run.reseed(self._stage)
        with self._undisturbed_training():
            with self._without_gradients(), self._whole_or_not_at_all():
                (hooks.method(f"on_{word}_model_eval") or run.module.eval)()
                run.metrics.scope = None if self._predicting else self._epoch_scope
                hooks.fire(f"on_{word}_start")
                hooks.fire("on_epoch_start")
                hooks.fire(f"on_{word}_epoch_start")
                BufferSync(run.module, run.strategy).before_evaluation()
                self.outputs = [self._run_loader(place) for place in range(len(self._limits))]
                self._end_epoch()
            self._tally.reset_objects()  # Outside inference mode, so that they can train again.
            self._epoch_scope.tally.reset_objects()
            run.metrics.scope = None
            if self._stage == "validate" and run.state.fn == "fit":
                run.progress.validated_at = run.progress.total_batches
            with torch.no_grad():
                hooks.fire(f"on_{word}_end")

    def results(self) -> list[dict[str, float]]:
        """One dict for each loader. Names logged at the epoch's end are in all of them."""
        return [
            {
                key: value.item()
                for key, value in self._results.items()
                if _SUFFIX not in key or key.endswith(f"{_SUFFIX}{place}")
            }
            for place in range(len(self._limits))
        ]

    def predictions(self) -> list[Any]:
        """The outputs of all ranks, which took the batches in turn."""
        ranks = self._run.strategy.gather_objects(self.outputs)
        merged = [
            [one for one in chain(*zip_longest(*parts, fillvalue=_GAP)) if one is not _GAP]
            for parts in zip(*ranks, strict=True)
        ]
        return merged if self._several else merged[0]

    def _run_loader(self, place: int) -> list[Any]:
        run, hooks, word, metrics = self._run, self._run.hooks, self._word, self._run.metrics
        source, outputs = self._loaders.sources[place], list[Any]()
        if self._limits[place] == 0:
            return outputs
        if not self._predicting:
            suffix = f"{_SUFFIX}{place}" if self._several else ""
            metrics.scope = Scope(self._tally, per_batch=True, suffix=suffix)
        extra = (place,) if self._several else ()
        step = run.step(f"{word}_step", 2 + len(extra))
        step_end = hooks.method(f"{word}_step_end", 1)
        batch_start = hooks.event(f"on_{word}_batch_start", 3)
        batch_end = hooks.event(f"on_{word}_batch_end", 4)
        transfer, signals, sharded = run.transfer, run.signals, run.strategy.sharded
        fewest = math.inf if sharded else self._loaders.fewest[place]
        seed = int(torch.randint(2**31, (), device="cpu"))
        # A sampler's generator may be shared with training, and each pass should be the same.
        state = source.state_dict()
        batches = self._loaders.batches(run, place, limit=self._limits[place], borrow=sharded)
        for index, batch in enumerate(batches):
            if signals.received and not sharded and signals.overdue():
                break
            run.reseed_batch(seed, index)
            run.strategy.some_are_idle = index >= fewest
            if batch is None or type(batch) is Idle:
                if batch is not None and batch.borrowed is not None:
                    with run.going_through_the_motions():
                        step(transfer(batch.borrowed, place), index, *extra)
                continue
            metrics.batch = batch = transfer(batch, place)
            metrics.batch_length = None
            if batch_start is not None:
                batch_start(batch, index, place)
            output = step(batch, index, *extra)
            if metrics.deferred:
                metrics.replay_deferred()
            if step_end is not None:
                output = step_end(output)
            if batch_end is not None:
                batch_end(output, batch, index, place)
            if self._keeps_outputs and self._predicting:
                outputs.append(map_tensors(output, Tensor.cpu))
            elif self._keeps_outputs and output is not None:
                outputs.append(output)
            if metrics.row:
                self._step_rows.append(metrics.row)
                metrics.row = {}
            if not (index + 1) % FOLD_EVERY:
                self._tally.fold()
        run.strategy.some_are_idle = False
        source.end_pass()
        source.load_state_dict(state)
        return outputs

    def _end_epoch(self) -> None:
        run, hooks, metrics = self._run, self._run.hooks, self._run.metrics
        if run.state.fn == "fit" and run.strategy.any(
            bool(run.signals.received) and not run.strategy.sharded and run.signals.overdue()
        ):
            raise Abandoned
        run.reseed(f"end of {self._stage}")
        metrics.scope = None if self._predicting else self._epoch_scope
        self._results, row = metrics.publish(self._tally)
        if self._epoch_end is not None and not self._predicting:
            self._epoch_end(self.outputs if self._several else self.outputs[0])
        hooks.fire(f"on_{self._word}_epoch_end")
        hooks.fire("on_epoch_end")
        results, more = metrics.publish(self._epoch_scope.tally)
        self._results.update(results)
        if not self._sanity:
            for step_row in self._step_rows:
                run.write_row(step_row, run.progress.evaluated_batches)
                run.progress.evaluated_batches += 1
            run.write_row({**row, **more})

    @contextmanager
    def _whole_or_not_at_all(self) -> Iterator[None]:
        metrics = self._run.metrics
        before = metrics.state_dict()
        try:
            yield
        except BaseException:
            metrics.load_state_dict(before)
            raise

    def _without_gradients(self) -> Any:
        # Tensors made in inference mode cannot be trained with, so a fit never uses it.
        run = self._run
        inference = run.settings.inference_mode and run.state.fn != "fit"
        return torch.inference_mode() if inference and not run.strategy.sharded else torch.no_grad()

    @contextmanager
    def _undisturbed_training(self) -> Iterator[None]:
        """Set aside what training has under way, and put it back, also after an error."""
        run, metrics = self._run, self._run.metrics
        modes = [(part, part.training) for part in run.module.modules()]
        with ExitStack() as undo:
            undo.callback(setattr, run.state, "stage", run.state.stage)
            for name in ("scope", "row", "batch", "batch_length"):
                undo.callback(setattr, metrics, name, getattr(metrics, name))
            run.state.stage, metrics.row, metrics.scope = self._stage, {}, None
            for metric in run.batch_scope.tally.objects.values():  # Validation may use it too.
                undo.callback(objects.set_state, metric, objects.state_of(metric), metric.device)
                metric.reset()
            undo.callback(self._tally.reset_objects)
            back_to_training = run.hooks.method(f"on_{self._word}_model_train")
            undo.callback(back_to_training or (lambda: _set_modes(modes)))
            yield


def _set_modes(modes: list[tuple[torch.nn.Module, bool]]) -> None:
    # Parents first, and through `train`, which layers override to do more than set the flag.
    for part, training in modes:
        if part.training != training:
            part.train(training)
