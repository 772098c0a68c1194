"""`DataModule`: the loaders of a job, and the steps that make them."""

import argparse
import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any, Self

from treadle import arguments, checkpoint, hook_table
from treadle.attachment import Attached
from treadle.data import Shard
from treadle.hooks import DataHooks
from treadle.hyperparameters import Hyperparameters

STAGES = ("fit", "validate", "test", "predict")
_FLAGS = [f"has_setup_{stage}" for stage in STAGES]


@hook_table.default_hooks
class DataModule(DataHooks, Hyperparameters, Attached):
    """Override `prepare_data`, `setup` and the `*_dataloader` hooks."""

    has_prepared_data = False
    has_setup_fit = False
    has_setup_validate = False
    has_setup_test = False
    has_setup_predict = False
    _shards: Mapping[str, Shard] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        # Wrapping the class, and not each instance, keeps instances light and picklable.
        super().__init_subclass__(**options)
        for name in ("prepare_data", "setup", "teardown"):
            hook = getattr(cls, name)
            if hook_table.defines(cls, name) and getattr(hook, "records", None) is not hook:
                setattr(cls, name, _recording(name, hook))

    def prepare_data(self) -> None:
        self.record_call("prepare_data")

    def setup(self, stage: str | None = None) -> None:
        self.record_call("setup", stage)

    def record_call(self, hook: str, stage: str | None = None) -> None:
        """Update the `has_*` flags after `prepare_data`, `setup` or `teardown`."""
        if hook == "prepare_data":
            self.has_prepared_data = True
            return
        for name in STAGES:
            if stage is None or stage == name:
                setattr(self, f"has_setup_{name}", hook == "setup")

    def set_up_once(self, stage: str, shard: Shard) -> None:
        """Run `setup` unless it has run. What a trainer set up for another rank does not count."""
        if not getattr(self, f"has_setup_{stage}") or self._shards.get(stage, shard) != shard:
            hook_table.call(self, "setup", stage)
            self.record_call("setup", stage)
            self._shards = {**self._shards, stage: shard}

    def state_dict(self) -> dict[str, Any]:
        """State to keep in checkpoints."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    @classmethod
    def add_argparse_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add the constructor's arguments to `parser`, and return it."""
        arguments.add_to_parser(cls, parser)
        return parser

    @classmethod
    def from_argparse_args(cls, args: argparse.Namespace, **overrides: Any) -> Self:
        """Build an instance from parsed arguments."""
        return cls(**{**arguments.from_namespace(cls, args), **overrides})

    @classmethod
    def load_from_checkpoint(
        cls, checkpoint_path: str | os.PathLike[str], **overrides: Any
    ) -> Self:
        """Build an instance from the hyperparameters and state in a checkpoint."""
        saved = checkpoint.load(checkpoint_path)
        datamodule = cls._from_saved(
            saved.get("datamodule_hyper_parameters", {}),
            saved.get("datamodule_hparams_name", "kwargs"),
            overrides,
        )
        checkpoint.restore_datamodule(datamodule, saved)
        return datamodule


LightningDataModule = DataModule


def _recording(name: str, hook: hook_table.Hook) -> hook_table.Hook:
    """`hook`, made to update the flags. A missing stage means all stages."""
    parameters = list(inspect.signature(hook).parameters.values())[1:2]
    stage_name = parameters[0].name if parameters else "stage"
    default = parameters[0].default if parameters else None
    needs_stage = any(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) and (
        default is inspect.Parameter.empty
    )

    @functools.wraps(hook)
    def recorded(self: DataModule, *args: Any, **kwargs: Any) -> Any:
        if name != "prepare_data" and needs_stage and not args and stage_name not in kwargs:
            args = (None,)
        flags = {flag: getattr(self, flag) for flag in _FLAGS} if name == "setup" else {}
        try:
            result = hook(self, *args, **kwargs)
        finally:  # Only the outermost call counts: a bare `super().setup()` is not all stages.
            vars(self).update(flags)
        implied = default if isinstance(default, str) else None
        self.record_call(name, args[0] if args else kwargs.get(stage_name, implied))
        return result

    recorded.records = recorded  # type: ignore[attr-defined]
    return recorded
