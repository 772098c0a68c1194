"""The sections and keys of params.yaml."""

import re
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from treadle.errors import ConfigurationError
from treadle_tasks.errors import suggest
from treadle_tasks.layout import outputs
from treadle_tasks.params.directions import direction

RecipeName = Literal["images", "table", "graphs", "custom"]
ColumnKind = Literal["number", "category", "date", "ignore"]

_FLAG_WORDS = {"yes": True, "on": True, "no": False, "off": False}


def _flag_from_word(value: object) -> object:
    # DVC reads YAML 1.2, where these words are text; people mean them as YAML 1.1 does.
    return _FLAG_WORDS.get(value.lower(), value) if isinstance(value, str) else value


def _text_from_integer(value: object) -> object:
    return str(value) if type(value) is int else value


def _list_from_text(value: object) -> object:
    return [value] if isinstance(value, str) else [] if value is None else value


def _check_mode(name: str | None, mode: str) -> None:
    if name and mode != "auto" and direction(name) not in (None, mode):
        raise ValueError(
            f"mode is {mode}, but {'more' if mode == 'min' else 'less'} {name} is better. Set mode "
            f"to auto. If you do mean {mode}, log the value under a name that starts with neg_"
        )


def _check_import_path(value: str) -> str:
    if not re.fullmatch(r"[^\W\d]\w*(\.\w+)*[.:]\w+", value):
        raise ValueError("should be an import path such as my_model.Classifier")
    return value.replace(":", ".")


Flag = Annotated[bool, BeforeValidator(_flag_from_word)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_text_from_integer)]
Patterns = Annotated[list[Name], BeforeValidator(_list_from_text)]
ImportPath = Annotated[str, AfterValidator(_check_import_path)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(gt=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Auto = Literal["auto"]


class Section(BaseModel):
    """A part of params.yaml: no unknown key, no value converted to another type."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True
    )


class Data(Section):
    """What `prepare_data` reads, and how."""

    recipe: RecipeName = "images"
    source: Name | None = None
    # images
    torchvision: Name | None = None
    image_size: Annotated[int, Field(ge=4, le=1024)] | Auto = "auto"
    # table and graphs
    task: Literal["auto", "regression", "classification"] = "auto"
    # table
    target: Name | None = None
    columns: dict[Name, ColumnKind] = {}
    drop_unlabelled: Flag = False
    decimal: Literal["auto", ".", ","] = "auto"
    date_order: Literal["auto", "day_first", "month_first"] = "auto"
    encoding: Name = "utf-8"
    sheet: Name | None = None
    # graphs
    neighbours: Annotated[int, Field(ge=1, le=256)] = 8
    # custom
    datamodule: ImportPath | None = None
    args: dict[str, JsonValue] = {}
    learnt: Patterns = []
    converted: Patterns = []


class Split(Section):
    """How `setup` divides the samples."""

    validation: Share = 0.1
    test: Share = 0.1
    seed: Seed = 0
    group: Name | None = None
    time: Name | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test leave nothing to train on; lower them")
        if self.group and self.time:
            raise ValueError("set either group or time, not both")
        return self


class Model(Section):
    """What `fit` trains."""

    width: Count | Auto = "auto"
    depth: Count | Auto = "auto"
    init_from: Name | None = None
    # images
    backbone: Name = "cnn"
    pretrained: Flag | Name = False
    flip: Flag = True
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.04
    # table and graphs
    members: Annotated[int, Field(ge=2)] = 5
    # custom
    module: ImportPath | None = None
    args: dict[str, JsonValue] = {}
    monitor: Name | None = "val_loss"
    mode: Literal["auto", "min", "max"] = "min"

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        _check_mode(self.monitor, self.mode)
        if self.monitor and self.mode == "auto" and direction(self.monitor) is None:
            raise ValueError(f"is more {self.monitor} better? Set mode to max or min")
        return self


class Optimizer(Section):
    """The optimizer and the course of its rate, for the built-in recipes."""

    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: Positive = 3e-3
    weight_decay: NonNegative = 0.05
    schedule: Literal["one_cycle", "constant"] = "one_cycle"


class Training(Section):
    """The section `trainer`."""

    max_epochs: Count | Auto = "auto"
    batch_size: Count | Auto = "auto"
    shuffle: Flag = True
    seed: Seed = 0
    precision: Annotated[
        Literal["auto", "32", "32-true", "bf16-mixed", "16-mixed"],
        BeforeValidator(_text_from_integer),
    ] = "auto"
    patience: Count | None = None
    accumulate_grad_batches: Count = 1
    gradient_clip_val: Positive | None = None
    strategy: Literal["ddp", "fsdp"] = "ddp"
    compile: Flag = False


class Resources(Section):
    """Where `fit` runs. No stage becomes stale when this changes."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: Count = 1
    nodes: Count = 1
    pool: Name = "auto"
    evaluate_on_pool: Flag = False
    wait_seconds: Positive = 900
    checkpoint_seconds: Positive = 120


class Promotion(Section):
    """When a nightly run's model replaces the champion."""

    metric: Name = "auto"
    mode: Literal["auto", "min", "max"] = "auto"
    floor: float | None = None
    tolerance: NonNegative = 0.01
    max_drop: NonNegative = 0.05
    max_row_loss: Annotated[float, Field(ge=0, le=1)] = 0.2
    warm_start: Flag = False
    notify: Name | None = None
    keep: Count = 10

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        _check_mode(self.metric, self.mode)
        return self


METRICS = {
    "classification": (
        "accuracy", "balanced_accuracy", "auc", "average_precision", "macro_f1", "loss",
        "calibration_error",
    ),
    "regression": ("r2", "rmse", "mae", "median_error", "loss"),
}  # fmt: skip
"""What the built-in recipes report, by task."""


# Keys that only some recipes read. Setting one for another recipe is an error, not a no-op.
_RECIPE_KEYS: dict[tuple[RecipeName, ...], tuple[str, ...]] = {
    ("images",): (
        "data.torchvision", "data.image_size",
        "model.backbone", "model.pretrained", "model.flip", "model.shift",
    ),
    ("table",): (
        "data.target", "data.columns", "data.drop_unlabelled", "data.decimal",
        "data.date_order", "data.encoding", "data.sheet", "split.group", "split.time",
    ),
    ("graphs",): ("data.neighbours",),
    ("table", "graphs"): ("data.task", "model.members"),
    ("images", "table", "graphs"): (
        "model.width", "model.depth", "split.validation", "split.test", "trainer.shuffle",
        "optimizer.name", "optimizer.lr", "optimizer.weight_decay", "optimizer.schedule",
    ),
    ("custom",): (
        "data.datamodule", "data.args", "data.learnt", "data.converted",
        "model.module", "model.args", "model.monitor", "model.mode",
    ),
}  # fmt: skip

_PATH_KEYS = ("source", "pretrained", "init_from")

_REQUIRED_KEYS: dict[RecipeName, tuple[str, ...]] = {
    "images": ("data.source",),
    "table": ("data.source", "data.target"),
    "graphs": ("data.source",),
    "custom": ("data.datamodule", "model.module"),
}


class Params(Section):
    """The whole of params.yaml."""

    data: Data
    split: Split
    model: Model
    optimizer: Optimizer
    trainer: Training
    resources: Resources
    promotion: Promotion

    @property
    def ranks(self) -> int:
        """The number of processes that `fit` trains in."""
        return self.resources.devices * self.resources.nodes

    def record(self, section: str) -> dict[str, Any]:
        """A section as outputs keep it: the keys that the recipe reads, and no absolute path."""
        unread = self._unread_keys()
        return {
            name: Path(value).name if name in _PATH_KEYS and str(value).startswith("/") else value
            for name, value in getattr(self, section).model_dump().items()
            if f"{section}.{name}" not in unread
        }

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        recipe = self.data.recipe
        for key in _REQUIRED_KEYS[recipe]:
            if not self._is_set(key):
                raise ValueError(f"the recipe {recipe!r} needs {key}")
        source = Path(self.data.source) if self.data.source else None
        if source and any(source in p.parents or source.is_relative_to(p) for p in outputs()):
            raise ValueError("data.source holds the stages' outputs. Move the data to data/raw")
        for key, readers in self._unread_keys().items():
            if self._is_set(key):
                raise ValueError(
                    f"{key} is not read by the recipe {recipe!r}. Remove it, "
                    f"or set data.recipe to {' or '.join(readers)}"
                )
        if self.trainer.batch_size != "auto" and self.trainer.batch_size < self.ranks:
            raise ValueError(
                f"trainer.batch_size ({self.trainer.batch_size}) is split over "
                f"{self.ranks} ranks, so it must be at least {self.ranks}"
            )
        self.check_metric("classification" if recipe == "images" else self.data.task)
        return self

    def check_metric(self, task: str | None) -> None:
        """Stop if the test stage of a built-in recipe will not report `promotion.metric`."""
        known = METRICS.get(task or "auto") or dict.fromkeys(chain(*METRICS.values()))
        name = self.promotion.metric
        if self.data.recipe != "custom" and name not in ("auto", *known):
            kind = f" for {task}" if task in METRICS else ""
            raise ConfigurationError(
                f"promotion.metric is {name!r}, which the test stage does not report{kind}. "
                + suggest(name, known)
            )

    def _unread_keys(self) -> dict[str, tuple[RecipeName, ...]]:
        return {
            key: readers
            for readers, keys in _RECIPE_KEYS.items()
            for key in keys
            if self.data.recipe not in readers
        }

    def _is_set(self, key: str) -> bool:
        section_name, name = key.split(".")
        section = getattr(self, section_name)
        return bool(getattr(section, name) != type(section).model_fields[name].default)
