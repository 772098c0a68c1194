"""model.ckpt: weights, a card with all that is needed to use them, and a seal."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch

from treadle import checkpoint
from treadle.errors import CheckpointError
from treadle.version import __version__
from treadle_tasks.data import Json, Prepared, Splits
from treadle_tasks.params import Params
from treadle_tasks.recipes.seal import Seal

_FORMAT = 2  # Format 1 has no seal.
_KEY = "treadle_model"
_SEAL = "treadle_seal"
# What only resuming needs. Some of it holds paths and times, which would differ between runs.
_TRAINING_STATE = ("callbacks", "optimizer_states", "lr_schedulers", "loops", "treadle")


@dataclass(frozen=True)
class Card:
    """A model's recipe, parameters, class names and preprocessing, as plain data."""

    recipe: str
    task: str | None
    target: str | None
    classes: list[str]
    preprocessing: Json
    sizes: dict[str, int]
    params: dict[str, Json]
    version: str = __version__

    @classmethod
    def describe(cls, params: Params, prepared: Prepared, splits: Splits) -> Self:
        """The card of the model that `fit` is about to train."""
        summary = splits.summary
        if summary["recipe"] != params.data.recipe:
            raise CheckpointError("The prepared data is of another recipe. Run `dvc repro`.")
        sections = {name: params.record(name) for name in ("model", "optimizer", "trainer")}
        data = {key: value for key, value in prepared.options.items() if key != "source"}
        return cls(
            recipe=summary["recipe"],
            task=summary.get("task"),
            target=summary.get("target"),
            classes=list(summary.get("classes", ())),
            preprocessing=summary.get("preprocessing", {}),
            sizes=summary["sizes"],
            params={"data": data, "split": summary["split"], **sections},
        )


def save_model(saved: Json, card: Card, seal: Seal, path: Path) -> None:
    """Publish a training checkpoint. Its bytes hold no time and no path."""
    kept = {key: value for key, value in saved.items() if key not in _TRAINING_STATE}
    kept["state_dict"] = {
        key: value.clone() if isinstance(value, torch.Tensor) else value
        for key, value in saved["state_dict"].items()
    }
    kept[_KEY] = json.loads(json.dumps({"format": _FORMAT, **asdict(card)}))
    kept[_SEAL] = dict(vars(seal))
    checkpoint.save(kept, path)


def load_model(path: Path) -> tuple[Json, Card]:
    """A published checkpoint and its card."""
    saved = checkpoint.load(path)
    if _KEY not in saved:
        raise CheckpointError(
            f"{path} has weights but no preprocessing. Use a model.ckpt that the stage fit wrote."
        )
    fields = dict(saved[_KEY])
    if fields.pop("format") > _FORMAT:
        raise CheckpointError(f"{path} was written by Treadle {fields['version']}. Upgrade to it.")
    return saved, Card(**fields)


def seal_of(saved: Json) -> Seal | None:
    """A published checkpoint's seal, if it has one."""
    return Seal(**saved[_SEAL]) if _SEAL in saved else None
