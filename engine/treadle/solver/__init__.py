"""Deep ensembles on tensors, labelled tensors and graphs, trained as one stacked model."""

from treadle.solver.ensemble import DeepEnsembleSupervisedSolver
from treadle.solver.feed_forward import FeedForward
from treadle.solver.graphs import KNNGraph, RadiusGraph, nearest_neighbours
from treadle.solver.labels import LabelTensor
from treadle.solver.problem import (
    AbstractProblem,
    Condition,
    InputTargetCondition,
    SupervisedProblem,
)
from treadle.solver.recipes import ScalarWeighting, TorchOptimizer, TorchScheduler
from treadle.solver.single import SupervisedSolver
from treadle.solver.trainer import SolverTrainer

__all__ = [
    "AbstractProblem",
    "Condition",
    "DeepEnsembleSupervisedSolver",
    "FeedForward",
    "InputTargetCondition",
    "KNNGraph",
    "LabelTensor",
    "RadiusGraph",
    "ScalarWeighting",
    "SolverTrainer",
    "SupervisedProblem",
    "SupervisedSolver",
    "TorchOptimizer",
    "TorchScheduler",
    "nearest_neighbours",
]
