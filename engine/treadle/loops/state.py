"""The one list of what a checkpoint holds, and how each part comes back."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.checkpoint.shards import divided_like, local_part
from treadle.checkpoint.weights import load_weights, restore_datamodule, restore_module, weights_of
from treadle.containers import map_tensors
from treadle.errors import CheckpointError
from treadle.hook_table import call
from treadle.loops.optimizers import load_scheduler_state, parameters_of, scheduler_state
from treadle.loops.progress import BATCHES, DONE, NEW, Progress
from treadle.loops.run import Run
from treadle.metrics import objects

# Lightning reads this to decide which of its migrations a file needs. This value needs none.
_LIGHTNING_FORMAT = "2.0.0"
# Where the weights that training continues from are, if `state_dict` holds others.
TRAINING_WEIGHTS = "current_model_state"


def collect(run: Run, *, weights_only: bool = False, hooks: bool = True) -> dict[str, Any]:
    """A checkpoint of live tensors. Every rank calls this."""
    module, datamodule, update = run.module, run.datamodule, run.update
    saved: dict[str, Any] = {
        "epoch": run.progress.last_epoch,
        "global_step": run.progress.global_step,
        "pytorch-lightning_version": _LIGHTNING_FORMAT,
        "state_dict": weights_of(module),
        "treadle": {"seed": run.progress.seed},
    }
    for prefix, owner in (("", module), ("datamodule_", datamodule)):
        if owner is not None and owner.hparams:
            saved[f"{prefix}hparams_name"] = owner._hparams_name
            saved[f"{prefix}hyper_parameters"] = dict(owner.hparams)
    if update is not None and not weights_only:
        saved["optimizer_states"] = [optimizer.state_dict() for optimizer in update.optimizers]
        saved["lr_schedulers"] = [scheduler_state(config.scheduler) for config in update.schedulers]
        if update.loss_scale is not None:
            saved["MixedPrecision"] = update.loss_scale.state_dict()
        states = {key: _own_state(one) for key, one in _keyed_callbacks(run).items()}
        saved["callbacks"] = {key: state for key, state in states.items() if state}
        saved["treadle"].update(run.final_state or loop_state(run))
    if hooks:
        if own := call(datamodule, "state_dict"):
            saved[type(datamodule).__qualname__] = own
        for callback in run.trainer.callbacks:
            call(callback, "on_save_checkpoint", run.trainer, module, saved)
        call(datamodule, "on_save_checkpoint", saved)
        call(module, "on_save_checkpoint", saved)
    return saved


def loop_state(run: Run) -> dict[str, Any]:
    """The position of the fit and what it has gathered so far. Every rank calls this."""
    assert run.update is not None
    run.close_step()
    loaders, timed = run.loaders["train"], run.settings.max_time is not None
    loggers = run.trainer.loggers if run.strategy.is_global_zero else []
    training = dict(run.held_state or _disturbed_by_validation(run))
    return {
        "progress": run.progress.as_dict(),
        "seconds": run.earlier_seconds + run.seconds if timed else 0.0,
        "batches": loaders.counts[0] if loaders.counts else None,
        "is_last_batch": run.is_last_batch,
        "modes": training.pop("modes"),
        "plateaus": [config.measured_at for config in run.update.schedulers],
        "loggers": [[type(logger).__name__, _own_state(logger)] for logger in loggers],
        "ranks": run.strategy.gather_objects({**training, **_rank_state(run)}),
    }


@contextmanager
def held_during_validation(run: Run) -> Iterator[None]:
    """So that a checkpoint from one of validation's hooks holds what training had."""
    run.held_state = _disturbed_by_validation(run)
    try:
        yield
    finally:
        run.held_state = None


def _disturbed_by_validation(run: Run) -> dict[str, Any]:
    gathered = {path: objects.state_of(m) for path, m in objects.metrics_in(run.module).items()}
    copies = map_tensors(gathered, Tensor.clone)
    return {"modes": run.modes.changes(), "row": dict(run.metrics.row), "objects": copies}


def _own_state(owner: object) -> dict[str, Any]:
    state = call(owner, "state_dict")
    return state if isinstance(state, dict) else {}


def _rank_state(run: Run) -> dict[str, Any]:
    assert run.update is not None
    sources, window = run.loaders["train"].sources, run.update.window
    gathered = {
        "metrics": run.metrics.state_dict(),
        "tallies": [scope.tally.state(run.module) for scope in (run.batch_scope, run.epoch_scope)],
        "outputs": run.outputs,
        "data": sources[0].state_dict() if sources else {},
        "window": {"samples": window.samples, "unit": window.unit, "outputs": window.batches},
    }
    own: dict[str, Any] = map_tensors(gathered, lambda tensor: tensor.detach().clone())
    if window.unit or not run.module.automatic_optimization:
        gradients = (parameter.grad for parameter in parameters_of(run.update.optimizers))
        own["gradients"] = [None if one is None else local_part(one) for one in gradients]
    return own


def progress_in(saved: dict[str, Any]) -> Progress:
    if "progress" in saved.get("treadle", {}):
        progress = Progress(**saved["treadle"]["progress"])
        if progress.phase == DONE:
            progress.epoch, progress.batch, progress.phase = progress.epoch + 1, 0, NEW
        return progress
    # Lightning's own file holds no position inside an epoch, so the next epoch begins.
    loop = saved.get("loops", {}).get("fit_loop", {}).get("epoch_progress", {})
    epoch = loop.get("current", {}).get("started", saved["epoch"] + 1)
    steps = saved["global_step"]
    return Progress(epoch=epoch, global_step=steps, total_batches=steps, loaded_at=epoch)


def restore_model(run: Run, saved: dict[str, Any]) -> None:
    """The data module's state and the weights."""
    if run.datamodule is not None:
        restore_datamodule(run.datamodule, saved)
    continues = run.state.fn == "fit" and TRAINING_WEIGHTS in saved
    restore_module(run.module, saved, key=TRAINING_WEIGHTS if continues else "state_dict")


def restore_training(run: Run, saved: dict[str, Any], *, hooks: bool = True) -> None:
    """Callbacks, optimizers, schedulers and the loss scale."""
    update, states = run.update, saved.get("callbacks", {})
    assert update is not None
    for callback in run.trainer.callbacks if hooks else ():
        call(callback, "on_load_checkpoint", run.trainer, run.module, saved)
    for key, callback in _keyed_callbacks(run).items():
        if key in states:
            call(callback, "load_state_dict", states[key])
    try:
        for optimizer, state in zip(update.optimizers, saved["optimizer_states"], strict=True):
            optimizer.load_state_dict(_divided_state(optimizer, state))
        for config, state in zip(update.schedulers, saved["lr_schedulers"], strict=True):
            load_scheduler_state(config.scheduler, state)
    except ValueError as error:
        raise CheckpointError(
            f"The checkpoint's optimizers or schedulers are not those of configure_optimizers "
            f"({error}). To start from its weights alone, use load_from_checkpoint."
        ) from None
    if update.loss_scale is not None and "MixedPrecision" in saved:
        update.loss_scale.load_state_dict(saved["MixedPrecision"])


def restore_loop(run: Run, own: dict[str, Any]) -> None:
    """What `loop_state` gave, but for the position, which is needed earlier, and the data."""
    assert run.update is not None
    run.earlier_seconds = own["seconds"]
    for config, moment in zip(run.update.schedulers, own["plateaus"], strict=True):
        config.measured_at = moment
    loggers = run.trainer.loggers if run.strategy.is_global_zero else []
    for logger, (kind, state) in zip(loggers, own["loggers"], strict=False):
        if type(logger).__name__ == kind and state:
            call(logger, "load_state_dict", state)
    ranks, shard = own["ranks"], run.strategy.shard
    device, same = run.strategy.root_device, len(ranks) == shard.world_size
    mine = ranks[shard.rank if same else 0]
    run.metrics.load_state_dict(mine["metrics"])
    run.start_tallies()
    for rank in [mine] if same else ranks if shard.rank == 0 else []:
        for scope, tally in zip((run.batch_scope, run.epoch_scope), rank["tallies"], strict=True):
            scope.tally.absorb(tally, run.module)
    if not same:
        return
    run.metrics.row = dict(mine["row"])
    run.outputs = map_tensors(mine["outputs"], lambda tensor: tensor.to(device))
    for path, metric in objects.metrics_in(run.module).items():
        if path in mine["objects"]:
            objects.set_state(metric, mine["objects"][path], device)
    window = run.update.window
    window.samples, window.unit = mine["window"]["samples"], mine["window"]["unit"]
    window.batches = map_tensors(mine["window"]["outputs"], lambda tensor: tensor.to(device))
    if "gradients" in mine:
        _restore_gradients(parameters_of(run.update.optimizers), mine["gradients"])


def restore_data(run: Run, own: dict[str, Any]) -> None:
    """Ask for the loaders as the saved fit did, and put the training loader where it was."""
    progress, loaders, ranks = run.progress, run.loaders["train"], own["ranks"]
    same_ranks = len(ranks) == run.strategy.shard.world_size
    state = ranks[run.strategy.shard.rank]["data"] if same_ranks else {}
    if not loaders.loaded:
        if progress.phase == NEW and run.reload_is_due and not state:
            progress.loaded_at = progress.epoch
        loaders.load(run)
    if loaders.sources and state:
        loaders.sources[0].load_state_dict(state)
    unchanged = same_ranks and loaders.counts[:1] == [own["batches"]]
    if progress.phase != BATCHES or not progress.batch or unchanged or not loaders.sources:
        return
    if not own["is_last_batch"] or loaders.limits[0] is None:
        raise CheckpointError(
            f"The checkpoint is from the middle of an epoch of {own['batches']} batches on "
            f"{len(ranks)} rank(s), and this fit has {loaders.counts[0]} on "
            f"{run.strategy.world_size}. Use the same data and ranks, or a checkpoint from the "
            "end of an epoch."
        )
    progress.batch = loaders.limits[0]


@contextmanager
def rolled_back(run: Run, *, whole: bool) -> Iterator[None]:
    """Undo what the block does to weights, optimizers and callbacks; if `whole`, to all state."""
    live = collect(run, hooks=whole)
    loop = live.pop("treadle")
    before = map_tensors(live, lambda tensor: tensor.detach().clone())
    yield
    for optimizer, saved in zip(run.trainer.optimizers, before["optimizer_states"], strict=True):
        del optimizer.param_groups[len(saved["param_groups"]) :]
    if whole:
        restore_model(run, before)
        restore_loop(run, loop)
    else:
        load_weights(run.module, before["state_dict"])
    restore_training(run, before, hooks=whole)


def _keyed_callbacks(run: Run) -> dict[str, Any]:
    keyed: dict[str, Any] = {}
    for callback in run.trainer.callbacks:
        key = callback.state_key if isinstance(callback.state_key, str) else ""
        while key in keyed:
            key += "'"
        keyed[key] = callback
    return keyed


def _divided_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    divided = copy.copy(state)
    divided["state"] = dict(state.get("state", {}))
    for place, parameter in enumerate(parameters):
        if place in divided["state"]:
            own = divided["state"][place]
            divided["state"][place] = map_tensors(own, lambda t: divided_like(t, parameter))  # noqa: B023
    return divided


@torch.no_grad()
def _restore_gradients(parameters: list[Tensor], gradients: list[Any]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is None or gradient.is_sparse:
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        else:
            restored = torch.empty_like(parameter)
            local_part(restored).copy_(gradient)
            parameter.grad = restored
