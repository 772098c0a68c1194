import pickle
import subprocess
import sys
import tracemalloc

import pytest
import torch
from torch_geometric.data import Batch, Data

from tests.engine.solver.helpers import point_clouds
from treadle.errors import ConfigurationError
from treadle.solver import KNNGraph, LabelTensor, RadiusGraph, nearest_neighbours
from treadle.solver.graph_store import GraphStore


def test_edges_run_from_each_centre_to_its_nearest():
    pos = torch.rand(30, 3)
    graph = KNNGraph(x=torch.rand(30, 2), pos=pos, neighbours=4, edge_attr=True)
    centres, neighbours = graph.edge_index
    assert isinstance(graph, Data)
    assert torch.equal(centres, torch.arange(30).repeat_interleave(4))
    assert torch.equal(neighbours.view(30, 4), torch.cdist(pos, pos).argsort(1)[:, :4])
    assert torch.equal(graph.edge_attr, (pos[centres] - pos[neighbours]).abs())


@pytest.mark.parametrize("neighbours", [1, 2, 9])
def test_a_node_counts_among_its_own_when_points_coincide(neighbours):
    centres, found = nearest_neighbours(torch.zeros(9, 2), neighbours)
    assert (centres == found).view(9, neighbours).sum(1).tolist() == [1] * 9


def test_options_and_radius():
    pos = torch.tensor([[0.0], [1.0], [3.0]])
    edges = KNNGraph(pos, 2, loop=False, undirected=True).edge_index
    assert edges.T.tolist() == [[0, 1], [1, 0], [1, 2], [2, 1]]
    edges = RadiusGraph(pos, 1.0).edge_index
    assert edges.T.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1], [2, 2]]


def test_memory_is_not_quadratic():
    pos = torch.rand(100_000, 2)  # All distances would take 40 GB.
    KNNGraph(pos[:5], 3)
    tracemalloc.start()
    graph = KNNGraph(pos, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert graph.num_edges == 300_000
    assert peak < 50e6


def test_batching_keeps_labels():
    x, pos = LabelTensor(torch.rand(2, 6, 2), ["a", "b"]), LabelTensor(torch.rand(2, 6, 1), "t")
    graphs = [KNNGraph(x=x[i], pos=pos[i], neighbours=2, edge_attr=True) for i in range(2)]
    batch = Batch.from_data_list(graphs).to("cpu").clone()
    assert (batch.x.labels, batch.pos.labels) == (["a", "b"], ["t"])
    assert batch[1].x.labels == ["a", "b"]


class Bipartite(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "link_index":
            return torch.tensor([[self.num_nodes], [2]])
        return super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "summary" else super().__cat_dim__(key, value, *args, **kwargs)


@pytest.mark.parametrize("batch_size", [1, 2, 3, 7])
def test_cut_batches_equal_collated_ones(batch_size):
    graphs = [
        Bipartite(
            **graph.to_dict(),
            link_index=torch.randint(2, (2, i % 3)),
            summary=torch.rand(4),
            root_index=torch.tensor(1),
            weight=0.5 * i,
            name=f"graph {i}",
        )
        for i, graph in enumerate(point_clouds([5, 3, 9, 4, 4, 7]))
    ]
    rows = torch.tensor([4, 0, 5, 2, 2])
    store = pickle.loads(pickle.dumps(GraphStore(graphs)))
    for batch, part in zip(
        store.batches(rows, batch_size, "cpu"), rows.split(batch_size), strict=True
    ):
        expected = Batch.from_data_list([graphs[i] for i in part])
        assert (batch.num_graphs, batch.num_nodes) == (expected.num_graphs, expected.num_nodes)
        assert isinstance(batch, Bipartite)
        for found, wanted in [(batch, expected), (batch[len(part) - 1], expected[len(part) - 1])]:
            found, wanted = found.to_dict(), wanted.to_dict()
            assert found.pop("name") == wanted.pop("name")
            torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: KNNGraph(torch.rand(3, 2), 4), "from 1 to the graph's 3 nodes"),
        (lambda: KNNGraph(torch.rand(3), 1), r"shape \(nodes, axes\)"),
        (lambda: KNNGraph(torch.rand(3, 2), 1, x=torch.rand(4, 1)), "x has 4 rows but pos has 3"),
        (lambda: KNNGraph(torch.tensor([[0.0], [torch.nan]]), 1), "not finite at node 1"),
        (lambda: GraphStore([*point_clouds([4]), Data(x=torch.rand(2, 5))]), "Graph 1 has"),
        (lambda: GraphStore([Data(x=torch.rand(2, n)) for n in (1, 2)]), "`x` cannot be batched"),
    ],
)
def test_bad_graphs(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


def test_import_is_light_and_a_missing_extra_is_named():
    script = """
import sys, torch
from treadle.solver import KNNGraph
assert not {"torch_geometric", "torch._dynamo", "scipy"} & sys.modules.keys()
sys.modules["torch_geometric"] = None
KNNGraph(pos=torch.rand(4, 2), neighbours=2)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'treadle[graph]'" in result.stderr.splitlines()[-1]
