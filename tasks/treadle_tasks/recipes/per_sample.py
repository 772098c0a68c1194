"""What a user's `test_step` returns for each sample, which lets the gate pair two models."""

from collections import defaultdict
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import SequentialSampler

from treadle import Callback, DataModule, Module, Trainer
from treadle_tasks.data import Array, own_code
from treadle_tasks.data.hashing import hash_bytes, mix
from treadle_tasks.params.directions import direction
from treadle_tasks.recipes import sample_ids
from treadle_tasks.recipes.probing import as_array
from treadle_tasks.reports import measures
from treadle_tasks.reports.measures import VALUE

_PAIR = ("prediction", "target")
_UNNAMED = ""


class PerSample(Callback):
    """Keeps the results of the first test loader, and a hash of each sample's inputs."""

    def __init__(self) -> None:
        self._parts: defaultdict[str, list[Array]] = defaultdict(list)
        self._hashes: list[Array] = []
        self._batch: list[Array] = []
        self._target_at: int | None = None
        self._is_in_order = False
        self.has_keys = False
        """Whether the scores know samples by the keys of a `stable_split`."""

    def on_test_start(self, trainer: Trainer, module: Module) -> None:
        loaders = trainer.test_dataloaders
        first = loaders[0] if isinstance(loaders, list | tuple) else loaders
        sampler = getattr(getattr(first, "batch_sampler", None), "sampler", None)
        self._is_in_order = isinstance(sampler, SequentialSampler)

    def on_test_batch_start(
        self, trainer: Trainer, module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._parts or not batch_idx:  # Hashed before the step, which may change it.
            self._batch = sample_ids.column_hashes(batch)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        named = outputs if isinstance(outputs, Mapping) else {_UNNAMED: outputs}
        arrays = {
            str(name): as_array(value)
            for name, value in named.items()
            if isinstance(value, Tensor | np.ndarray)
            and (value.ndim == 1 or value.shape[1:] == (1,) or (name in _PAIR and value.ndim == 2))
        }
        if dataloader_idx or not arrays:
            return
        if not self._parts and "target" in arrays:
            # A sample stays the same one when its label is corrected.
            self._target_at = sample_ids.place_of(arrays["target"], self._batch)
        for name, array in arrays.items():
            self._parts[name].append(array)
        self._hashes.append(sample_ids.identities(self._batch, self._target_at))

    def scores(self, logged: Mapping[str, float], keys: list[Array]) -> dict[str, Array]:
        """The results as the gate takes them; empty if there are none.

        `keys` are those of the three parts of a `stable_split`, if one was made.
        """
        inputs = np.concatenate([sample_ids.NONE, *self._hashes])
        arrays = {
            name: np.concatenate(parts)
            for name, parts in self._parts.items()
            if len(parts) == len(self._hashes) and len({one.shape[1:] for one in parts}) == 1
        }
        found = {}
        if set(_PAIR) <= arrays.keys() and not (found := _predictions(arrays)):
            print(
                "The prediction and target that test_step returns are neither one class nor finite "
                "numbers for each sample. For the gate, return a metric's value for each sample."
            )
        rows = len(found.get("target", inputs)) or max(map(len, arrays.values()), default=0)
        for name, array in arrays.items():
            if name not in _PAIR and array.dtype.kind in "biuf" and len(array) == rows:
                values = array.ravel().astype(np.float64)
                if metric := _metric_of(name, float(values.mean()), logged):
                    found[VALUE + metric] = values
        if not found:
            return {}
        self.has_keys = bool(keys) and self._is_in_order and len(keys[2]) == rows
        if self.has_keys and len(np.unique(keys[2])) == rows:
            inputs = keys[2]
        elif len(inputs) != rows:  # These match no other model's, so rows are paired by position.
            salt = hash_bytes(*(one.tobytes() for one in found.values()))
            inputs = mix(np.arange(rows), str(salt))
        key = keys[2] if self.has_keys else inputs
        return found | {"own_id": inputs, "id": key, "seen_id": key, "group": key}

    def seen(self, data: DataModule) -> Array:
        """The hashes of the samples to train and validate on, from one pass over them."""
        found = [sample_ids.NONE]
        for hook in ("train_dataloader", "val_dataloader"):
            given = getattr(data, hook)() if own_code.overrides(data, hook) else []
            for loader in given if isinstance(given, list | tuple) else [given]:
                # A stream may never end.
                if isinstance(getattr(loader, "dataset", None), Sized):
                    batches = map(sample_ids.column_hashes, loader)
                    found += [sample_ids.identities(one, self._target_at) for one in batches]
        return np.concatenate(found)


def figures(scores: Mapping[str, Array], logged: Mapping[str, float]) -> dict[str, float]:
    """The metrics that the scores give, beside those that the Module has logged."""
    found = {
        name.removeprefix(VALUE): float(values.mean())
        for name, values in scores.items()
        if name.startswith(VALUE)
    }
    if "prediction" in scores:
        target = scores["target"].astype(int) if "classes" in scores else scores["target"]
        ours = measures.figures(target, scores["prediction"])
        # The Module's own loss need not be ours, nor its other metrics.
        for name, own in {"loss": np.nan, **found, **logged}.items():
            if measures.CONSTANT + name in ours and not np.isclose(ours[name], own, rtol=1e-4):
                del ours[name], ours[measures.CONSTANT + name]
        found = ours | found
    return {name: value for name, value in found.items() if name not in logged}


def short_name(name: str) -> str:
    """A logged name without its stage."""
    prefixes = ("val_", "val/", "valid_", "validation_", "test_", "test/")
    return name.removeprefix(next((one for one in prefixes if name.startswith(one)), ""))


def _metric_of(name: str, mean: float, logged: Mapping[str, float]) -> str | None:
    """The metric that these are the values of. A step may return other things, such as labels."""
    alike = [key for key, value in logged.items() if np.isclose(value, mean, rtol=1e-4, atol=0)]
    name = short_name(name)
    if name in logged:
        return name if name in alike else None
    if alike and (name == _UNNAMED or direction(name) == direction(alike[0]) is not None):
        return alike[0]
    return name if direction(name) and np.isfinite(mean) else None


def _predictions(arrays: dict[str, Array]) -> dict[str, Array]:
    """Class numbers with probabilities, or numbers with numbers."""
    prediction, target = (arrays[name].reshape(len(arrays[name]), -1) for name in _PAIR)
    if len(prediction) != len(target) or not all(
        one.dtype.kind in "biuf" and np.isfinite(one).all() for one in (prediction, target)
    ):
        return {}
    if target.shape[1] > 1 and np.isin(target, (0, 1)).all():
        if (target.sum(1) != 1).any():  # Several labels for a sample.
            return {}
        target = target.argmax(1)[:, None]
    has_labels = target.shape[1] == 1 and target.min() >= 0 and not (target % 1.0).any()
    values = torch.from_numpy(prediction.astype(np.float64))
    is_share = bool(values.min() >= 0 and values.max() <= 1)
    if has_labels and values.shape[1] > max(1, target.max()):
        is_normal = is_share and np.allclose(values.sum(1), 1, atol=1e-2)
        values = values if is_normal else values.softmax(1)
    elif has_labels and values.shape[1] == 1 and prediction.dtype.kind != "f" and values.min() >= 0:
        classes = int(max(values.max(), target.max())) + 1
        values = torch.nn.functional.one_hot(values[:, 0].long(), classes).float()
    elif has_labels and values.shape[1] == 1 and target.max() <= 1:
        chance = values if is_share else values.sigmoid()
        values = torch.cat([1 - chance, chance], 1)
    elif prediction.shape == target.shape:
        return {"prediction": values.numpy(), "target": target.astype(np.float64)}
    else:
        return {}
    names = np.arange(values.shape[1]).astype(str)
    return {
        "prediction": values.numpy(),
        "target": names[target[:, 0].astype(int)],
        "classes": names,
    }
