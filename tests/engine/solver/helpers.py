"""Problems, quiet trainers, and the plain loop that a member is compared with."""

import copy

import torch
from torch import nn

from treadle.solver import (
    AbstractProblem,
    Condition,
    DeepEnsembleSupervisedSolver,
    KNNGraph,
    SolverTrainer,
    SupervisedProblem,
)

QUIET = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "logger": False,
    "accelerator": "cpu",
}


def trainer_for(solver, **options):
    return SolverTrainer(solver=solver, **{"max_epochs": 2, **QUIET, **options})


def fit(x, y, members, trainer=None, **options):
    """Train in the data's own order. Returns the trainer, whose `solver` is the solver."""
    solver = DeepEnsembleSupervisedSolver(SupervisedProblem(x, y), members, **options)
    trainer = trainer_for(solver, **{"shuffle": False, **(trainer or {})})
    trainer.train()
    return trainer


def problem_of(inputs=None, outputs=None, **pairs):
    class Problem(AbstractProblem):
        input_variables = inputs
        output_variables = outputs
        conditions = {name: Condition(input=x, target=y) for name, (x, y) in pairs.items()}  # noqa: RUF012

    return Problem()


def table(rows=20, inputs=4, outputs=2):
    return torch.randn(rows, inputs), torch.randn(rows, outputs)


def point_clouds(sizes):
    return [
        KNNGraph(x=torch.randn(n, 5), pos=torch.rand(n, 2), neighbours=3, edge_attr=True)
        for n in sizes
    ]


def in_batches(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def alone(member, batches, epochs=2, optimizer=torch.optim.Adam, loss=None, clip=None, **options):
    """A copy of `member` after a plain PyTorch loop, and its loss at each step."""
    member, loss = copy.deepcopy(member), loss or nn.MSELoss()
    optimizer, losses = optimizer(member.parameters(), **options), []
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            value = loss(member(x.clone()), y)
            value.backward()
            if clip:
                clip(member.parameters())
            optimizer.step()
            losses.append(value.item())
    return member, losses


def assert_same_weights(members, expected, tolerance=2e-5):
    for member, other in zip(members, expected, strict=True):
        torch.testing.assert_close(
            member.state_dict(), other.state_dict(), atol=tolerance, rtol=tolerance
        )
