"""The recipe `custom`: the user's own Module and DataModule."""

import math
from pathlib import Path
from typing import Any

from treadle import DataModule, Module, Trainer, seed_everything
from treadle.errors import ConfigurationError
from treadle_tasks.data import Json, Prepared, Splits, own_code
from treadle_tasks.recipes.base import Recipe

_LOADERS = {"validate": "val_dataloader", "test": "test_dataloader"}


class CustomRecipe(Recipe):
    """Builds the classes that params.yaml names."""

    @property
    def monitor(self) -> tuple[str | None, str]:
        return self.model_options["monitor"], self.model_options["mode"]

    def default_batch_size(self) -> int:
        return 32

    def default_epochs(self) -> int:
        return 10

    def module(self) -> Module:
        return own_code.build(self.model_options["module"], Module, self.model_options["args"], {})

    def datamodule(self, data_dir: Path, stage: str, ranks: int = 1) -> DataModule:
        """The DataModule, set up under one seed so that every stage draws the same splits."""
        if self.batch_size % ranks:
            raise ConfigurationError(
                f"trainer.batch_size ({self.batch_size}) is split evenly over {ranks} ranks. "
                f"Make it a multiple of {ranks}."
            )
        options, seed = self.card.params["data"], self.card.params["split"]["seed"]
        seed_everything(seed, verbose=False)
        data = own_code.datamodule(options, data_dir, self.batch_size // ranks, seed)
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
        self, model: Path, prepared: Prepared, stage: str, device: str
    ) -> dict[str, float]:
        """What the Module logs in `validate` or `test`, without the stage's prefix."""
        # Many DataModules make their validation set only when they are set up for fitting.
        data = self.datamodule(
            prepared.folder / own_code.FILES, "fit" if stage == "validate" else stage
        )
        module, step = self.module(), "validation_step" if stage == "validate" else "test_step"
        if not (own_code.overrides(module, step) and own_code.overrides(data, _LOADERS[stage])):
            print(f"Nothing to {stage}: that needs {step} and {_LOADERS[stage]}.")
            return {}
        data.record_call("setup", stage)
        # The Trainer restores the Module after its `setup`, and the DataModule's state too.
        run = getattr(self.trainer(device), stage)
        results = run(module, datamodule=data, ckpt_path=str(model), verbose=False)
        logged = {name: float(value) for result in results for name, value in result.items()}
        metrics: dict[str, float] = {}
        for name, value in sorted(logged.items()):
            short = name
            for prefix in ("val_", "val/", "valid_", "validation_", "test_", "test/"):
                short = short.removeprefix(prefix) if short == name else short
            if not math.isfinite(value):
                raise ConfigurationError(f"The Module logged {name} = {value} in {stage}.")
            metrics[name if short in logged or short in metrics else short] = value
        return metrics

    def trainer(self, device: str) -> Trainer:
        """A quiet Trainer for using the model on one device."""
        return Trainer(
            accelerator=device,
            devices=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
