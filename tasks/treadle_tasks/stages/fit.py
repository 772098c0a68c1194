"""The stage `fit`: train, carrying on from where an equal run was stopped, and keep the best."""

import os
from datetime import timedelta
from pathlib import Path

import torch

from treadle import Callback, Trainer, checkpoint, seed_everything, storage
from treadle.callbacks import EarlyStopping, ModelCheckpoint
from treadle.errors import ConfigurationError
from treadle_tasks import layout, recipes
from treadle_tasks.data import Prepared, Splits, write_json
from treadle_tasks.params import Params
from treadle_tasks.recipes import BuiltInRecipe, Card, Recipe, replay
from treadle_tasks.recipes.card import save_model
from treadle_tasks.recipes.custom import CustomRecipe
from treadle_tasks.recipes.history import History, check_direction
from treadle_tasks.recipes.warm_start import warm_start
from treadle_tasks.stages import resume
from treadle_tasks.stages.runner import Job


def run(job: Job) -> None:
    """Write the model, its curves and reports/fit.json."""
    params = job.params
    prepared, splits = Prepared(layout.PREPARED), Splits(layout.SPLITS)
    card, weights = Card.describe(params, prepared, splits), None
    params.check_metric(card.task)
    if params.model.init_from:
        card, weights = warm_start(card, Path(params.model.init_from))
    recipe = recipes.for_card(card)
    device = _device(params, recipe)
    state = resume.folder_for(job, device)
    job.unfinished.callback(storage.remove_tree, layout.RESUME)

    data = recipe.fit_data(prepared, splits, params.ranks)
    seed_everything(params.trainer.seed, verbose=False)
    module = recipe.module()
    if weights is not None:
        module.load_state_dict(weights)
    elif params.model.pretrained:
        recipe.load_pretrained(module, params.model.pretrained)

    monitor, mode = recipe.monitor
    history, best = History(), ModelCheckpoint(state, monitor=monitor, mode=mode, save_last=True)
    interval = timedelta(seconds=params.resources.checkpoint_seconds)
    timed = ModelCheckpoint(state, save_top_k=0, save_last=True, train_time_interval=interval)
    trainer = _trainer(params, recipe, device, [history, resume.Guard(job), best, timed])
    trainer.fit(module, **data, ckpt_path="last")
    if not trainer.is_global_zero:
        return

    if not best.best_model_path:
        raise ConfigurationError(
            f"No epoch was kept as the best. {monitor} must be a number, and the Module must "
            "not bring a ModelCheckpoint of its own."
        )
    saved = checkpoint.load(best.best_model_path)
    check_direction(history.epochs, monitor, mode, saved["epoch"])
    if isinstance(recipe, CustomRecipe):
        seal = replay.seal_own(recipe, saved, prepared, data["datamodule"])
    else:
        assert isinstance(recipe, BuiltInRecipe)
        seal = replay.seal_built_in(recipe, saved, prepared, splits)
    save_model(saved, recipe.card, seal, job.output(layout.MODEL))
    kept = history.epochs[saved["epoch"]]
    write_json(job.output(layout.CURVES), [recipe.curve_point(each) for each in history.epochs])
    figures = {
        "device": device,
        "ranks": trainer.world_size,
        "precision": trainer.precision,
        **({"batch_size": recipe.batch_size} if recipe.sets_batch_size else {}),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "epochs": len(history.epochs),
        "steps": trainer.global_step,
        "best_epoch": kept["epoch"],
    }
    scores = {name: value for name, value in kept.items() if name.startswith("val")}
    write_json(job.output(layout.metrics_file("fit")), figures | scores)
    print(f"Kept the weights of epoch {kept['epoch']} as {layout.MODEL}.")


def _device(params: Params, recipe: Recipe) -> str:
    """The kind of device to train on, once it is clear that `resources` can be met here."""
    resources = params.resources
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if launched != params.ranks and (launched > 1 or resources.nodes > 1):
        raise ConfigurationError(
            f"resources asks for {resources.nodes} nodes of {resources.devices} devices, but "
            f"{launched} ranks were started. Use a deployed run, or start `treadle stage fit` "
            f"with `torchrun --nnodes {resources.nodes} --nproc-per-node {resources.devices} "
            "--no-python` on each node."
        )
    if recipe.batch_size < (least := recipe.least_per_rank * params.ranks):
        raise ConfigurationError(
            f"A batch of {recipe.batch_size} leaves a rank too few samples. "
            f"Set trainer.batch_size to {least} or more."
        )
    gpus = 0 if resources.accelerator == "cpu" else torch.cuda.device_count()
    if gpus < resources.devices and (gpus or resources.accelerator in ("gpu", "cuda")):
        raise ConfigurationError(
            f"resources asks for {resources.devices} GPUs, and this machine has {gpus}. Send the "
            "run to a GPU worker, lower resources.devices, or set resources.accelerator to cpu."
        )
    return "cuda" if gpus else "cpu"


def _trainer(params: Params, recipe: Recipe, device: str, callbacks: list[Callback]) -> Trainer:
    options = params.trainer
    monitor, mode = recipe.monitor
    if options.patience:
        if monitor is None:
            raise ConfigurationError("trainer.patience needs a value to watch: set model.monitor.")
        callbacks = [EarlyStopping(monitor, patience=options.patience, mode=mode), *callbacks]
    return Trainer(
        accelerator=device,
        devices=params.resources.devices,
        num_nodes=params.resources.nodes,
        strategy=options.strategy if params.ranks > 1 else "auto",
        max_epochs=recipe.max_epochs,
        precision=options.precision,
        accumulate_grad_batches=options.accumulate_grad_batches,
        gradient_clip_val=options.gradient_clip_val,
        compile=options.compile,
        callbacks=callbacks,
        # A user's own Module may write to its logger, and may have a fault in validation.
        logger=params.data.recipe == "custom",
        num_sanity_val_steps=2 if params.data.recipe == "custom" else 0,
        enable_model_summary=False,
        default_root_dir=layout.WORK,
    )
