"""The recipe `custom`: the user's own Module and DataModule."""

import copy
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle import Callback, DataModule, Module, Trainer, seed_everything
from treadle.errors import ConfigurationError
from treadle_tasks import dependencies
from treadle_tasks.data import Array, Json, Prepared, Splits, own_code, stable_keys
from treadle_tasks.params.directions import direction
from treadle_tasks.recipes import per_sample
from treadle_tasks.recipes.base import Recipe

_LOADERS = {"validate": "val_dataloader", "test": "test_dataloader"}


class Evaluation(NamedTuple):
    """What a Module gave on one split."""

    metrics: dict[str, float]
    scores: dict[str, Array]
    """For each test sample, if the test step returns anything for them."""
    recorder: per_sample.PerSample


class CustomRecipe(Recipe):
    """Builds the classes that params.yaml names."""

    @property
    def monitor(self) -> tuple[str | None, str]:
        name, mode = self.model_options["monitor"], self.model_options["mode"]
        return name, (direction(name or "") or "min") if mode == "auto" else mode

    def default_batch_size(self) -> int:
        return 32

    def default_epochs(self) -> int:
        return 10

    def module(self) -> Module:
        return own_code.build(self.model_options["module"], Module, self.model_options["args"], {})

    def code_files(self, home: Path = Path()) -> list[str]:
        """The project's files behind the two classes."""
        classes = self.card.params["data"]["datamodule"], self.model_options["module"]
        return dependencies.own_code([name.rpartition(".")[0] for name in classes], home)

    def restored(
        self, saved: Json, data: DataModule | None = None, stage: str = "predict"
    ) -> Module:
        """The Module's own `setup` runs first: beside `data`, or else if it can do without."""
        module = self.module()
        if not own_code.overrides(module, "setup"):
            module.configure_model()
        elif data is not None:
            self.set_up(module, data, stage)
        else:
            try:
                self.set_up(module)
            except Exception:  # The replay tells whether what it would have done matters.
                return super().restored(saved)
        return self._with_weights(module, saved)

    def set_up(
        self, module: Module, data: DataModule | None = None, stage: str = "predict"
    ) -> None:
        """Have a Trainer set the Module up, and run no batch. `data` must be set up already."""
        data = DataModule() if data is None else copy.copy(data)
        short = "val" if stage == "validate" else stage
        data.record_call("setup", stage)
        vars(data).update({f"{short}_dataloader": list, "teardown": None})
        limit: dict[str, Any] = {f"limit_{short}_batches": 0}
        getattr(self.trainer("cpu", **limit), stage)(module, datamodule=data)

    def datamodule(
        self, data_dir: Path, stage: str, ranks: int = 1, seed: int | None = None
    ) -> DataModule:
        """The DataModule, set up under one seed so that every stage draws the same splits."""
        if self.batch_size % ranks:
            raise ConfigurationError(
                f"trainer.batch_size ({self.batch_size}) is split evenly over {ranks} ranks. "
                f"Make it a multiple of {ranks}."
            )
        seed = self.card.params["split"]["seed"] if seed is None else seed
        seed_everything(seed, verbose=False)
        stable_keys.latest.clear()
        data = own_code.datamodule(
            self.card.params["data"], data_dir, self.batch_size // ranks, seed
        )
        if not data.has_prepared_data:
            data.prepare_data()
        data.setup(stage)
        return data

    def curve_point(self, logged: Json) -> Json:
        """With one value under a fixed name, for dvc.yaml to plot whatever the Module logs."""
        return logged | {"monitored": logged.get(self.monitor[0] or "loss")}

    def fit_data(self, prepared: Prepared, splits: Splits, ranks: int) -> dict[str, Any]:
        data = self.datamodule(prepared.folder / own_code.FILES, "fit", ranks)
        self.sets_batch_size = own_code.takes(type(data), "batch_size")
        if not self.sets_batch_size:
            print(f"{type(data).__name__} takes no batch_size, so trainer.batch_size is not used.")
        return {"datamodule": data}

    def evaluate(
        self,
        model: Path | None,
        data: DataModule,
        stage: str,
        device: str,
        batches: int | None = None,
    ) -> Evaluation:
        """What the Module logs in `validate` or `test`, without the stage's prefix."""
        module, step = self.module(), "validation_step" if stage == "validate" else "test_step"
        recorder = per_sample.PerSample()
        if not (own_code.overrides(module, step) and own_code.overrides(data, _LOADERS[stage])):
            print(f"Nothing to {stage}: that needs {step} and {_LOADERS[stage]}.")
            return Evaluation({}, {}, recorder)
        data.record_call("setup", stage)
        # The Trainer restores the Module after its `setup`, and the DataModule's state too.
        run = getattr(self.trainer(device, [recorder], limit_test_batches=batches), stage)
        results = run(module, datamodule=data, ckpt_path=model and str(model), verbose=False)
        logged = {name: float(value) for result in results for name, value in result.items()}
        metrics: dict[str, float] = {}
        for name, value in sorted(logged.items()):
            short = per_sample.short_name(name)
            if not math.isfinite(value) and model:
                raise ConfigurationError(f"The Module logged {name} = {value} in {stage}.")
            metrics[name if short in logged or short in metrics else short] = value
        scores = recorder.scores(metrics, stable_keys.latest)
        return Evaluation(metrics | per_sample.figures(scores, metrics), scores, recorder)

    def seen(self, found: Evaluation, data_dir: Path) -> Array:
        """The samples to train and validate on, as `seen_id` in the scores knows them."""
        if found.recorder.has_keys:
            return np.concatenate(stable_keys.latest[:2])
        return found.recorder.seen(self.datamodule(data_dir, "fit"))

    def trainer(
        self, device: str, callbacks: list[Callback] | None = None, **limits: Any
    ) -> Trainer:
        """A quiet Trainer for using the model on one device."""
        return Trainer(
            accelerator=device,
            devices=1,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            **limits,
        )
