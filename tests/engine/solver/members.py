"""Networks that the solver's tests use as members."""

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GATConv, GCNConv, SAGEConv, global_mean_pool
from torch_geometric.utils import to_dense_batch


class Residual(nn.Module):
    def __init__(self, scale=0.5):
        super().__init__()
        self.scale = scale
        self.lift = nn.Linear(4, 8)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.gain = nn.Parameter(torch.rand(8))
        self.register_buffer("shift", torch.randn(4))
        self.head = nn.Linear(12, 2)

    def forward(self, x):
        h = F.gelu(self.lift(x - self.shift))
        for block in self.blocks:
            h = h + self.scale * torch.tanh(block(h)) * self.gain
        return self.head(torch.cat([h, x], dim=1))


class Reshaping(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(4, 12)
        self.mix = nn.Parameter(torch.randn(3, 3))
        self.inner = nn.Linear(3, 5)

    def forward(self, x):
        h = self.wide(x)
        h = h.view(h.size(0), 4, -1) @ self.mix
        a, b = self.inner(h).softmax(dim=1).transpose(1, 2).chunk(2, dim=2)
        return (a * b).flatten(1)[:, 1:7].reshape(x.shape[0], 2, 3).mean(2)


class Categories(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(3, 3, **options)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        category = (x[:, 0] > 0).long() + (x[:, 0] > 1).long()
        return self.head(torch.cat([self.table(category), x[:, 1:]], -1))


class ShapeBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x if x.dim() == 2 else x.flatten(1))


class TypeBranch(ShapeBranch):
    """A symbolic trace takes the wrong branch here, without an error."""

    def forward(self, x):
        return self.layer(x) * (1.002 if isinstance(x, torch.Tensor) else 1)


class PartlyWithoutGradients(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        with torch.no_grad():
            offset = self.a(x)
        return self.a(x) * self.b(x) + offset


class Aliasing(ShapeBranch):
    def forward(self, x):
        h = self.layer(x)
        kept = h
        h += 1
        return kept * 2


class ValueBranch(ShapeBranch):
    def forward(self, x):
        h = self.layer(x)
        return h if h.sum() > 0 else 2 * h


class Counting(ShapeBranch):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return self.layer(x) * (1 + 0.1 * self.calls)


class ChangingItsInput(ShapeBranch):
    def forward(self, x):
        return self.layer(x.mul_(2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 2, 2))[0][:, -1]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.b.weight = self.a.weight
        self.unused = nn.Linear(2, 2)
        self.head.bias.requires_grad_(False)

    def forward(self, x):
        return self.head(self.a(self.b(self.a(x).relu()).tanh()))


def layers(*middle):
    return nn.Sequential(nn.Linear(4, 8, bias=False), *middle, nn.Linear(8, 2))


def convolutional():
    return nn.Sequential(
        nn.Linear(4, 16),
        nn.Unflatten(1, (1, 4, 4)),
        nn.Conv2d(1, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 1, groups=2),
        nn.GroupNorm(2, 4),
        nn.PReLU(4),
        nn.Flatten(),
        nn.Linear(16, 2),
    )


def attention():
    encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return layers(nn.Unflatten(1, (2, 4)), encoder, nn.Flatten())


BATCHED, MAPPED, IN_TURN = "stacked (batched layers", "stacked (vmap", "in turn"

# Each takes (rows, 4) and gives (rows, 2). Beside it is what the log must say of it.
TENSOR_MEMBERS = {
    "one layer": (lambda: nn.Linear(4, 2), BATCHED),
    "batch norm": (lambda: layers(nn.BatchNorm1d(8), nn.ReLU()), BATCHED),
    "norms": (lambda: layers(nn.LayerNorm(8), nn.SiLU(), nn.RMSNorm(8), nn.PReLU()), BATCHED),
    "gelus": (lambda: layers(nn.GELU(), nn.LayerNorm(8, bias=False), nn.GELU("tanh")), BATCHED),
    "axes": (lambda: layers(nn.Softmax(1), nn.Linear(8, 16), nn.GLU(1)), BATCHED),
    "convolutional": (convolutional, BATCHED),
    "residual": (Residual, BATCHED),
    "reshaping": (Reshaping, BATCHED),
    "embedding": (Categories, BATCHED),
    "tied, frozen and unused": (Tied, BATCHED),
    "attention": (attention, BATCHED),
    "shape branch": (ShapeBranch, MAPPED),
    "type branch": (TypeBranch, MAPPED),
    "no_grad": (PartlyWithoutGradients, MAPPED),
    "aliasing": (Aliasing, MAPPED),
    "padding row": (lambda: Categories(padding_idx=2), IN_TURN),
    "cumulative batch norm": (lambda: layers(nn.BatchNorm1d(8, momentum=None)), IN_TURN),
    "value branch": (ValueBranch, IN_TURN),
    "counting": (Counting, IN_TURN),
    "changing its input": (ChangingItsInput, IN_TURN),
    "recurrent": (Recurrent, IN_TURN),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), IN_TURN),
}


class NodeNetwork(nn.Module):
    def __init__(self, features=5, convolution=GCNConv, dense=True):
        super().__init__()
        self.dense = dense
        self.embed = nn.Linear(features, 6)
        self.convolution = convolution(6, 6)
        self.head = nn.Linear(6, 1)

    def forward(self, graphs):
        h = self.convolution(self.embed(graphs.x).tanh(), graphs.edge_index)
        h = self.head(h.tanh())
        return to_dense_batch(h, graphs.batch)[0] if self.dense else h


class WholeGraphNetwork(NodeNetwork):
    def forward(self, graphs):
        graphs.x = self.convolution(self.embed(graphs.x), graphs.edge_index).relu()
        return self.head(global_mean_pool(graphs.x, graphs.batch))


class CheckingNetwork(NodeNetwork):
    def forward(self, graphs):
        if graphs.num_nodes < 1:
            raise ValueError("no nodes")
        return super().forward(graphs)


GRAPH_MEMBERS = {
    "GCN": (NodeNetwork, BATCHED),
    "GCN in rows": (lambda: NodeNetwork(dense=False), BATCHED),
    "SAGE": (lambda: NodeNetwork(convolution=SAGEConv), BATCHED),
    "GAT": (lambda: NodeNetwork(convolution=GATConv), BATCHED),
    "branching GCN": (CheckingNetwork, MAPPED),
    "pooled": (WholeGraphNetwork, BATCHED),
}
