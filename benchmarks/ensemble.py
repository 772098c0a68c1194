"""Deep ensembles beside PINA 0.2.6: the same members, data and trainer arguments on both.

A figure is the time per training step over whole epochs after the first, so it leaves out setting
up and compiling. Progress, logs and checkpoints are off on both sides, and PINA is not compiled.
The targets of 15×, 35× and 4× are for ten narrow members; at any other size the target is 1×.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning
import pina
import pina.graph
import pina.problem.zoo
import pina.solver
import torch
from torch import Tensor, nn
from torch_geometric.nn import GCNConv
from torch_geometric.utils import to_dense_batch

import treadle
import treadle.solver
from benchmarks.harness import HEADER, OURS, Row, compare
from benchmarks.workloads import NO_EXTRAS
from treadle.solver import FeedForward

PEER = "PINA"
LEAST_SECONDS = 0.8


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


def seconds_per_step(case: Case, name: str, device: str) -> float:
    library, marks = LIBRARIES[name], []

    class Clock(library.callback):
        def on_train_epoch_end(self, trainer: Any, solver: Any) -> None:
            if device == "cuda":
                torch.cuda.synchronize()
            marks.append(time.perf_counter())
            trainer.should_stop = marks[-1] - marks[0] > LEAST_SECONDS

    torch.manual_seed(0)
    solver = library.solver(
        problem=case.problem(library, case.batch_size * case.steps_per_epoch),
        models=[case.member() for _ in range(case.members)],
        use_lt=case.problem is labelled_tensors,
    )
    library.trainer(
        solver=solver,
        batch_size=case.batch_size,
        compile=case.compile and name == OURS,
        max_epochs=1_000_000,
        accelerator=device,
        devices=1,
        callbacks=[Clock()],
        **NO_EXTRAS,
    ).train()
    return (marks[-1] - marks[0]) / ((len(marks) - 1) * case.steps_per_epoch)


def cases() -> Iterator[Case]:
    narrow, wide = partial(FeedForward, 2, 1), partial(FeedForward, 2, 1, 256)
    on_graphs = partial(Case, problem=graphs, batch_size=5, steps_per_epoch=10)
    for count in (10, 2, 50):
        eager, compiled, graph = (15, 35, 4) if count == 10 else (1, 1, 1)
        name = f"Ensemble of {count}"
        yield Case(f"{name}, width 20", count, narrow, target=eager)
        yield Case(f"{name}, width 20, compiled", count, narrow, compile=True, target=compiled)
        yield Case(f"{name}, width 256", count, wide)
        name = f"Graph ensemble of {count}"
        yield on_graphs(f"{name}, width 10", count, partial(GraphNetwork, 10), target=graph)
        yield on_graphs(f"{name}, width 128", count, partial(GraphNetwork, 128))
    name = "Ensemble of 10"
    yield Case(f"{name}, labelled", 10, narrow, labelled_tensors, target=15)
    yield Case(
        f"{name}, residual with norms and dropout", 10, partial(ResidualNetwork, 20), target=15
    )
    yield Case(f"{name}, one step per epoch", 10, narrow, steps_per_epoch=1)
    yield Case(f"{name}, width 256, batch 1,024", 10, wide, batch_size=1024, steps_per_epoch=3)
    yield on_graphs(
        "Graph ensemble of 10, 2,000 nodes",
        10,
        partial(GraphNetwork, 32),
        problem=partial(graphs, nodes=2000),
        steps_per_epoch=2,
    )


def rows(device: str, containing: str = "") -> Iterator[Row]:
    for case in (case for case in cases() if containing in case.name):
        contestants = {name: partial(seconds_per_step, case, name, device) for name in LIBRARIES}
        targets = {PEER: case.target}
        yield compare(case.name, "µs/step", contestants, targets=targets, rounds=3, warm_up=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--containing", default="", help="run only workloads with this in the name")
    print(HEADER)
    for row in rows(**vars(parser.parse_args())):
        print(*row.lines(), sep="\n", flush=True)
