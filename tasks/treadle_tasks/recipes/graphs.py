"""The recipe `graphs`: an ensemble of message-passing networks that predict for each node."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from treadle_tasks.data import Array, Json, Prepared
from treadle_tasks.errors import DataError
from treadle_tasks.recipes.ensemble import Encoder, EnsembleRecipe

_NODES_IN_EVALUATION = 4096


class GraphEncoder(Encoder):
    """Takes nodes (N, axes + features) and the row numbers of their neighbours (N, k).

    Each output row is a node: its scaled inputs, the offsets to its neighbours, and their row
    numbers. With k neighbours for every node, one tensor carries a whole batch of graphs.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, preprocessing: Json) -> None:
        super().__init__()
        for name, values in preprocessing["inputs"].items():
            self.constant(name, values)
        self.axes, self.edge_length = preprocessing["dimensions"], preprocessing["edge_length"]
        neighbours = preprocessing["neighbours"]
        self.parts = [len(self.mean), neighbours * self.axes, neighbours]
        self.width = sum(self.parts)

    def forward(self, nodes: Tensor, neighbours: Tensor) -> Tensor:
        positions = nodes[:, : self.axes]
        offsets = (positions[neighbours] - positions[:, None]) / self.edge_length
        parts = ((nodes - self.mean) / self.deviation, offsets.flatten(1), neighbours)
        return torch.cat([part.float() for part in parts], 1)


class _MessagePassing(nn.Module):
    def __init__(self, width: int, axes: int) -> None:
        super().__init__()
        self.own, self.other = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.edge, self.update = nn.Linear(axes, width, bias=False), nn.Linear(width, width)

    def forward(self, state: Tensor, offsets: Tensor, neighbours: Tensor) -> Tensor:
        edges = self.edge(offsets)
        others = self.other(state).index_select(0, neighbours).view_as(edges)
        change: Tensor = self.update(silu(self.own(state)[:, None] + others + edges).mean(1))
        return state + change


class GraphNetwork(nn.Module):
    """Takes what `GraphEncoder` gives. Each layer reaches one ring of neighbours further."""

    def __init__(self, encoder: GraphEncoder, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.parts, self.axes = encoder.parts, encoder.axes
        self.embed = nn.Linear(self.parts[0], width)
        self.layers = nn.ModuleList(_MessagePassing(width, self.axes) for _ in range(depth))
        self.head = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        inputs, offsets, neighbours = rows.split(self.parts, 1)
        offsets, neighbours = offsets.unflatten(1, (-1, self.axes)), neighbours.long().flatten()
        state = self.embed(inputs)
        for layer in self.layers:
            state = layer(state, offsets, neighbours)
        outputs: Tensor = self.head(state)
        return outputs


class GraphsRecipe(EnsembleRecipe):
    """Predicts a value or class for each point of a cloud."""

    batch_size_range = (1, 16)
    epoch_range = (10, 200)
    wanted_steps = 500

    def new_encoder(self) -> GraphEncoder:
        return GraphEncoder(self.card.preprocessing)

    def member(self, outputs: int) -> nn.Module:
        width, depth = self.size("width", 32), self.size("depth", 3)
        return GraphNetwork(self.new_encoder(), outputs, width, depth)

    def inputs(self, prepared: Prepared, rows: Array) -> tuple[Tensor, ...]:
        learnt = self.card.preprocessing
        shape = (prepared.manifest["dimensions"], prepared["inputs"].shape[1])
        if shape != (learnt["dimensions"], len(learnt["inputs"]["mean"])):
            raise DataError("These clouds have other axes or features than the model learnt.")
        if prepared["neighbours"].shape[1] != learnt["neighbours"]:
            raise DataError(f"The model needs data.neighbours to be {learnt['neighbours']}.")
        nodes = prepared.items(rows)
        # Stored row numbers count within a graph; in a batch they count from the batch's start.
        starts = np.arange(len(nodes)) - (nodes - prepared["offsets"][prepared.owners(rows)])
        neighbours = prepared["neighbours"][nodes] + starts[:, None]
        return torch.from_numpy(prepared["inputs"][nodes]), torch.from_numpy(neighbours)

    def example_inputs(self) -> tuple[Tensor, ...]:
        inputs, _, neighbours = self.new_encoder().parts
        return torch.zeros(2, inputs).double(), torch.zeros(2, neighbours).long()

    def evaluation_batch_size(self, prepared: Prepared) -> int:
        return max(1, _NODES_IN_EVALUATION * len(prepared) // len(prepared["inputs"]))
