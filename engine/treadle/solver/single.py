"""The solver for a single network."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from treadle.solver.ensemble import DeepEnsembleSupervisedSolver
from treadle.solver.losses import LossFunction
from treadle.solver.problem import AbstractProblem
from treadle.solver.recipes import ScalarWeighting, TorchOptimizer, TorchScheduler


class SupervisedSolver(DeepEnsembleSupervisedSolver):
    """One network on its own: its output has no member axis."""

    def __init__(
        self,
        problem: AbstractProblem,
        model: nn.Module,
        loss: LossFunction | None = None,
        optimizer: TorchOptimizer | None = None,
        scheduler: TorchScheduler | None = None,
        weighting: ScalarWeighting | None = None,
        use_lt: bool = True,
    ) -> None:
        super().__init__(problem, [model], loss, optimizer, scheduler, weighting, use_lt)
        del self.hparams["ensemble_dim"]

    @property
    def model(self) -> Any:
        return self.models[0]

    def forward(self, x: Any) -> Tensor:  # type: ignore[override]
        return super().forward(x, 0)

    def _outputs(self, x: Any) -> Tensor:
        return self._through_forward(x)[None]
