"""What the recipes `table` and `graphs` share: a deep ensemble behind a fixed encoder."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from treadle import Module
from treadle.solver import (
    DeepEnsembleSupervisedSolver,
    SupervisedProblem,
    TorchOptimizer,
    TorchScheduler,
)
from treadle_tasks.data import Array, Prepared
from treadle_tasks.recipes.base import BuiltInRecipe
from treadle_tasks.recipes.card import Card
from treadle_tasks.recipes.optimization import OneCycle, optimizer_choice


class _WithConstants(nn.Module):
    def constant(self, name: str, values: Any, dtype: torch.dtype = torch.float64) -> None:
        """Keep figures from the card, as a tensor that follows the module to its device."""
        self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)


class Encoder(_WithConstants):
    """Turns raw inputs into the one float32 tensor that members take. It learns nothing."""

    width: int


class EnsembleRecipe(BuiltInRecipe):
    """Trains members side by side. Their disagreement is a prediction's spread."""

    @cached_property
    def encoder(self) -> Encoder:
        """For training batches, which are encoded on the CPU."""
        return self.new_encoder()

    @abstractmethod
    def new_encoder(self) -> Encoder:
        """The encoder for the card's preprocessing."""

    @abstractmethod
    def member(self, outputs: int) -> nn.Module:
        """One network, with fresh weights."""

    def size(self, name: str, default: int) -> int:
        """`model.width` or `model.depth`."""
        return default if self.model_options[name] == "auto" else int(self.model_options[name])

    def module(self) -> Module:
        classes, options = len(self.card.classes), self.card.params["optimizer"]
        outputs = classes or len(self.card.preprocessing["targets"]["mean"])
        # The problem only states shapes: the samples come from `batch`.
        target = torch.zeros(2, dtype=torch.int64) if classes else torch.zeros(2, outputs)
        kind, arguments = optimizer_choice(options)
        cycle = TorchScheduler(OneCycle, interval="step", total_steps=self.total_steps)
        return DeepEnsembleSupervisedSolver(
            SupervisedProblem(torch.zeros(2, self.encoder.width), target),
            [self.member(outputs) for _ in range(self.model_options["members"])],
            loss=nn.CrossEntropyLoss() if classes else nn.MSELoss(),
            optimizers=TorchOptimizer(kind, **arguments),
            schedulers=cycle if options["schedule"] == "one_cycle" else None,
        )

    def predictor(self, module: Module) -> nn.Module:
        assert isinstance(module, DeepEnsembleSupervisedSolver)
        return _MeanAndSpread(self.new_encoder(), list(module.members), self.card)

    def batch(self, prepared: Prepared, rows: Array) -> tuple[Tensor, Tensor]:
        targets = prepared["targets"][prepared.items(rows)]
        if moments := self.card.preprocessing.get("targets"):
            targets = ((targets - moments["mean"]) / moments["deviation"]).astype("float32")
        return self.encoder(*self.inputs(prepared, rows)), torch.from_numpy(targets)


class _MeanAndSpread(_WithConstants):
    mean: Tensor
    deviation: Tensor

    def __init__(self, encoder: Encoder, members: list[nn.Module], card: Card) -> None:
        super().__init__()
        self.encoder, self.members = encoder, nn.ModuleList(members)
        self.classifies = bool(card.classes)
        for name, values in card.preprocessing.get("targets", {}).items():
            self.constant(name, values)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(*inputs)
        outputs = torch.stack([member(features) for member in self.members])
        outputs = outputs.softmax(-1) if self.classifies else outputs * self.deviation + self.mean
        return outputs.mean(0), outputs.std(0)
