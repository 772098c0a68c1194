"""The trainer's plain settings: their defaults, their checks and their older spellings."""

import dataclasses
import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from treadle.errors import ConfigurationError, UnsupportedArgumentError

_LIMITS = (
    "limit_train_batches",
    "limit_val_batches",
    "limit_test_batches",
    "limit_predict_batches",
)
_FLAGS = ("compile", "inference_mode", "sync_batchnorm", "use_distributed_sampler")
# The least value of each whole-number setting.
_LEAST = {
    "max_epochs": -1,
    "min_epochs": 0,
    "max_steps": -1,
    "min_steps": 0,
    "check_val_every_n_epoch": 1,
    "num_sanity_val_steps": -1,
    "accumulate_grad_batches": 1,
    "log_every_n_steps": 0,
    "reload_dataloaders_every_n_epochs": 0,
}
_EPOCHS_WITHOUT_A_LIMIT = 1000


@dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """docs/engine-reference.md describes each. A limit is a count (int) or a share (float)."""

    max_epochs: int | None = None
    min_epochs: int | None = None
    max_steps: int = -1
    min_steps: int | None = None
    max_time: timedelta | None = None
    limit_train_batches: int | float = 1.0
    limit_val_batches: int | float = 1.0
    limit_test_batches: int | float = 1.0
    limit_predict_batches: int | float = 1.0
    val_check_interval: int | float = 1.0
    check_val_every_n_epoch: int | None = 1
    num_sanity_val_steps: int = 2
    fast_dev_run: int | bool = False
    overfit_batches: int | float = 0.0
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    compile: bool = False
    deterministic: bool | str | None = None
    benchmark: bool | None = None
    inference_mode: bool = True
    sync_batchnorm: bool = False
    use_distributed_sampler: bool = True
    log_every_n_steps: int = 50
    reload_dataloaders_every_n_epochs: int = 0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(Settings):
            if getattr(self, field.name) is None and field.name != "check_val_every_n_epoch":
                setattr(self, field.name, field.default)
        self.max_time = _duration(self.max_time)
        self._check()
        if self.overfit_batches:
            self.limit_train_batches = self.limit_val_batches = self.overfit_batches
        if self.fast_dev_run:
            self.max_steps = count = int(self.fast_dev_run)
            self.max_epochs, self.max_time, self.num_sanity_val_steps = 1, None, 0
            self.val_check_interval, self.check_val_every_n_epoch = 1.0, 1
            for name in _LIMITS:
                setattr(self, name, count)
        if self.max_epochs is None and self.max_steps == -1 and self.max_time is None:
            self.max_epochs = _EPOCHS_WITHOUT_A_LIMIT

    def _check(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            fits = value is None or (_is_whole(value) and value >= least)
            self._require(name, fits, f"a whole number, {least} or more")
        for name in (*_LIMITS, "overfit_batches", "val_check_interval"):
            value = getattr(self, name)
            fits = value >= 0 if _is_whole(value) else isinstance(value, float) and 0 <= value <= 1
            self._require(name, fits, "a number of batches (int), or a share from 0.0 to 1.0")
        for name in _FLAGS:
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("val_check_interval", self.val_check_interval > 0, "a value above 0")
        if self.check_val_every_n_epoch is None:
            counted = _is_whole(self.val_check_interval)
            self._require(
                "val_check_interval", counted, "an int if check_val_every_n_epoch is None"
            )
        quick = self.fast_dev_run
        self._require("fast_dev_run", isinstance(quick, int) and quick >= 0, "True or a count")
        clip = self.gradient_clip_val
        fits = clip is None or (isinstance(clip, int | float) and clip >= 0)
        self._require("gradient_clip_val", fits, "a number, 0 or more")
        fits = self.gradient_clip_algorithm in (None, "norm", "value")
        self._require("gradient_clip_algorithm", fits, "'norm' or 'value'")
        fits = self.deterministic in (None, True, False, "warn")
        self._require("deterministic", fits, "True, False or 'warn'")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ConfigurationError(
                f"Trainer({name}={getattr(self, name)!r}) is not valid. Give {expected}."
            )


def refuse_unknown(given: Iterable[str], also_known: Iterable[str]) -> None:
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, [*known, *also_known], n=1)
            remedy = f"Did you mean {near[0]}?" if near else "Remove it."
            raise UnsupportedArgumentError(f"Trainer has no argument {name}. {remedy}")


def translate_lightning_1(arguments: dict[str, Any]) -> dict[str, Any]:
    """Lightning 1's spellings of five arguments, in Lightning 2's."""
    arguments = dict(arguments)
    if arguments.get("accelerator") in ("ddp", "dp"):
        arguments.update(strategy="ddp", accelerator="auto")
        if not arguments.get("gpus") and "gpus" in arguments:
            arguments["accelerator"] = "cpu"
    if "gpus" in arguments:
        gpus = arguments.pop("gpus")
        arguments.update(
            {"accelerator": "cuda", "devices": gpus}
            if gpus
            else {"accelerator": "cpu", **arguments}
        )
    if "weights_summary" in arguments:
        depth = arguments.pop("weights_summary")
        if depth not in (None, "top", "full"):
            raise ConfigurationError(f"weights_summary={depth!r}: give None, 'top' or 'full'.")
        arguments["enable_model_summary"] = "full" if depth == "full" else depth is not None
    if "checkpoint_callback" in arguments:
        given = arguments.pop("checkpoint_callback")
        if not isinstance(given, bool):
            raise ConfigurationError(
                "checkpoint_callback takes True or False. Use callbacks=[...]."
            )
        arguments["enable_checkpointing"] = given
    if "reload_dataloaders_every_epoch" in arguments:
        every = arguments.pop("reload_dataloaders_every_epoch")
        arguments["reload_dataloaders_every_n_epochs"] = int(bool(every))
    return arguments


def _is_whole(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _duration(given: Any) -> timedelta | None:
    try:
        if isinstance(given, str):
            days, hours, minutes, seconds = map(float, given.split(":"))
            return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        return given if given is None or isinstance(given, timedelta) else timedelta(**given)
    except (TypeError, ValueError):
        raise ConfigurationError(
            f"Trainer(max_time={given!r}) is not valid. Give 'DD:HH:MM:SS', a timedelta, or a "
            "dict such as {'hours': 2}."
        ) from None
