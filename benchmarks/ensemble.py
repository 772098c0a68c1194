"""Deep ensembles beside PINA 0.2.6: the same members, data and trainer arguments on both.

A step's figure is its time over whole epochs after the first, so it leaves out setting up and
compiling; a whole fit's includes making the solver and the trainer. Progress, logs and checkpoints
are off on both sides. The targets of 15×, 35× and 4× are for ten narrow members against PINA's
defaults; any other target is 1×.

"PINA, tuned" has fused Adam and `barebones=True`, and one thread where steps are small. It is not
compiled, which makes it slower.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import lightning
import pina
import pina.graph
import pina.optim
import pina.problem.zoo
import pina.solver
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import GCNConv
from torch_geometric.utils import to_dense_batch

import treadle
import treadle.solver
from benchmarks import ensemble_by_hand
from benchmarks.harness import HEADER, OURS, Row, compare, seconds
from benchmarks.workloads import NO_EXTRAS
from treadle.solver import FeedForward

PEER, TUNED, BY_HAND = "PINA", "PINA, tuned", "by hand"
LEAST_SECONDS = 0.6


@dataclass(frozen=True)
class Library:
    callback: type
    label_tensor: Any
    knn_graph: Any
    problem: Any
    solver: Any
    trainer: Any


LIBRARIES = {
    OURS: Library(
        treadle.Callback,
        treadle.solver.LabelTensor,
        treadle.solver.KNNGraph,
        treadle.solver.SupervisedProblem,
        treadle.solver.DeepEnsembleSupervisedSolver,
        treadle.solver.SolverTrainer,
    ),
    PEER: Library(
        lightning.Callback,
        pina.LabelTensor,
        pina.graph.KNNGraph,
        pina.problem.zoo.SupervisedProblem,
        pina.solver.DeepEnsembleSupervisedSolver,
        pina.Trainer,
    ),
}


def _with_fused_adam(models: list[nn.Module], **options: Any) -> Any:
    recipes = [pina.optim.TorchOptimizer(torch.optim.Adam, lr=1e-3, fused=True) for _ in models]
    return LIBRARIES[PEER].solver(models=models, optimizers=recipes, **options)


LIBRARIES[TUNED] = replace(
    LIBRARIES[PEER],
    solver=_with_fused_adam,
    trainer=partial(pina.Trainer, barebones=True, log_every_n_steps=0),
)


class GraphNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(5, width)
        self.convolution = GCNConv(width, width)
        self.decoder = nn.Linear(width, 1)

    def forward(self, graphs: Any) -> Tensor:
        hidden = self.convolution(self.encoder(graphs.x).tanh(), graphs.edge_index)
        return to_dense_batch(self.decoder(hidden.tanh()), graphs.batch)[0]


class ResidualNetwork(nn.Module):
    """A user's own class, of ordinary layers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU())
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)
        )
        self.decoder = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.encoder(x)
        return self.decoder(hidden + self.block(hidden))


def tensors(library: Library, samples: int) -> Any:
    return library.problem(torch.randn(samples, 2), torch.randn(samples, 1))


def labelled_tensors(library: Library, samples: int) -> Any:
    x = library.label_tensor(torch.randn(samples, 2), ["p", "q"])
    return library.problem(x, library.label_tensor(torch.randn(samples, 1), ["u"]), x.labels, ["u"])


def graphs(library: Library, samples: int, nodes: int = 20) -> Any:
    inputs = [
        library.knn_graph(x=torch.rand(nodes, 5), pos=pos, neighbours=3, edge_attr=True)
        for pos in torch.rand(samples, nodes, 2)
    ]
    return library.problem(inputs, torch.rand(samples, nodes, 1))


@dataclass(frozen=True)
class Case:
    name: str
    members: int
    member: Callable[[], nn.Module]
    problem: Callable[[Library, int], Any] = tensors
    batch_size: int = 20
    steps_per_epoch: int = 20
    compile: bool = False
    target: float = 1
    by_hand: Callable[[list[nn.Module]], ensemble_by_hand.Step] | None = None
    is_large: bool = False
    #: If set, the figure is for a whole fit of this many epochs, with a fifth held out to validate.
    whole_epochs: int = 0

    def materials(self, library: Library) -> tuple[Any, list[nn.Module]]:
        torch.manual_seed(0)
        samples = self.batch_size * self.steps_per_epoch * (5 if self.whole_epochs else 4) // 4
        return self.problem(library, samples), [self.member() for _ in range(self.members)]


@contextmanager
def _threads(one: bool) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1 if one else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _fit(case: Case, name: str, device: str, materials: Any, **options: Any) -> None:
    library, (problem, members) = LIBRARIES[name], materials
    solver = library.solver(
        problem=problem, models=members, use_lt=case.problem is labelled_tensors
    )
    with _threads(one=name == TUNED and not case.is_large):
        library.trainer(
            solver=solver,
            batch_size=case.batch_size,
            compile=case.compile and name == OURS,
            accelerator=device,
            devices=1,
            **NO_EXTRAS,
            **options,
        ).train()


def seconds_per_step(case: Case, name: str, device: str) -> float:
    library, marks = LIBRARIES[name], []

    class Clock(library.callback):
        def on_train_epoch_end(self, trainer: Any, solver: Any) -> None:
            if device == "cuda":
                torch.cuda.synchronize()
            marks.append(time.perf_counter())
            trainer.should_stop = marks[-1] - marks[0] > LEAST_SECONDS

    _fit(case, name, device, case.materials(library), max_epochs=1_000_000, callbacks=[Clock()])
    return (marks[-1] - marks[0]) / ((len(marks) - 1) * case.steps_per_epoch)


def seconds_per_fit(case: Case, name: str, device: str) -> float:
    options = {"max_epochs": case.whole_epochs, "train_size": 0.8, "val_size": 0.2}
    materials = case.materials(LIBRARIES[name])
    return seconds(partial(_fit, case, name, device, materials, **options), device)


def seconds_per_step_by_hand(case: Case, device: str) -> float:
    assert case.by_hand is not None
    problem, members = case.materials(LIBRARIES[OURS])
    step, data = case.by_hand([member.to(device) for member in members]), problem.conditions["data"]
    batches = []
    for start in range(0, len(data), case.batch_size):
        x, y = (side[start : start + case.batch_size] for side in (data.input, data.target))
        x = x.clone() if isinstance(x, Tensor) else Batch.from_data_list(x)
        batches.append((x.to(device), y.clone().to(device)))

    def epoch() -> None:
        for batch in batches:
            step(*batch)

    times: list[float] = []
    with _threads(one=True):
        while sum(times[1:]) < LEAST_SECONDS:
            times.append(seconds(epoch, device))
    return sum(times[1:]) / (len(times[1:]) * len(batches))


def cases() -> Iterator[Case]:
    narrow, wide = partial(FeedForward, 2, 1), partial(FeedForward, 2, 1, 256)
    on_graphs = partial(Case, problem=graphs, batch_size=5, steps_per_epoch=10)
    small_gcn, name, hand = partial(GraphNetwork, 10), "Ensemble of 10", ensemble_by_hand
    yield Case(f"{name}, width 20", 10, narrow, target=15, by_hand=hand.batched)
    yield Case(
        f"{name}, width 20, compiled", 10, narrow, compile=True, target=35, by_hand=hand.compiled
    )
    yield on_graphs(
        "Graph ensemble of 10, width 10", 10, small_gcn, target=4, by_hand=hand.batched_graphs
    )
    yield Case(f"{name}, labelled", 10, narrow, labelled_tensors, target=15)
    yield Case(
        f"{name}, residual with norms and dropout", 10, partial(ResidualNetwork, 20), target=15
    )
    yield Case(f"{name}, one step per epoch", 10, narrow, steps_per_epoch=1)
    yield Case(f"{name}, width 256", 10, wide)
    for count in (2, 50):
        yield Case(f"Ensemble of {count}, width 20", count, narrow)
        yield on_graphs(f"Graph ensemble of {count}, width 10", count, small_gcn)
    large = {"is_large": True, "steps_per_epoch": 3}
    yield Case(f"{name}, width 256, batch 1,024", 10, wide, batch_size=1024, **large)
    yield on_graphs(
        "Graph ensemble of 10, 2,000 nodes",
        10,
        partial(GraphNetwork, 32),
        problem=partial(graphs, nodes=2000),
        **large,
    )
    short, shortest = ({"steps_per_epoch": n, "whole_epochs": n} for n in (4, 1))
    yield Case("Whole fit of 16 steps, ensemble of 10", 10, narrow, **short)
    yield on_graphs("Whole fit of 16 steps, graph ensemble of 2", 2, small_gcn, **short)
    yield Case("Whole fit of one step, ensemble of 10", 10, narrow, **shortest)
    yield on_graphs("Whole fit of one step, graph ensemble of 2", 2, small_gcn, **shortest)


def rows(device: str, containing: str = "") -> Iterator[Row]:
    for case in (case for case in cases() if containing in case.name):
        is_whole = bool(case.whole_epochs)
        names = [OURS, PEER, TUNED] if case.by_hand or case.is_large else [OURS, PEER]
        timing = seconds_per_fit if is_whole else seconds_per_step
        contestants: dict[str, Callable[[], float]] = {
            name: partial(timing, case, name, device) for name in names
        }
        if case.by_hand:
            contestants[BY_HAND] = partial(seconds_per_step_by_hand, case, device)
        yield compare(
            case.name,
            "ms" if is_whole else "µs/step",
            contestants,
            targets={name: case.target if name == PEER else 1 for name in names[1:]},
            rounds=9 if is_whole else 5 if case.by_hand else 3,
            warm_up=is_whole,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--containing", default="", help="run only workloads with this in the name")
    print(HEADER)
    for row in rows(**vars(parser.parse_args())):
        print(*row.lines(), sep="\n", flush=True)
