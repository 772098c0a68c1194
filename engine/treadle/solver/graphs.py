"""Graphs built from point clouds. PyTorch Geometric is imported only once one is made."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.errors import ConfigurationError
from treadle.solver.arguments import is_whole
from treadle.solver.labels import plain


def graph_library(name: str) -> Any:
    """Import a module that the `graph` extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"Graphs need the `graph` extra (PyTorch Geometric and SciPy), and {name} cannot be "
            "imported. Install it with: pip install 'treadle[graph]'"
        ) from error


class MissingExtraError(ConfigurationError, ImportError):
    """An optional dependency is not installed."""


def is_graph(value: object) -> bool:
    # Nobody can hold a graph before the library has been imported.
    library = sys.modules.get("torch_geometric.data")
    return library is not None and isinstance(value, library.Data)


def nearest_neighbours(pos: Tensor, neighbours: int) -> Tensor:
    """Edges (2, nodes × neighbours) from each point to its nearest ones, itself included."""
    tree = _search_tree(pos)
    if not is_whole(neighbours) or not 1 <= neighbours <= tree.n:
        raise ConfigurationError(
            f"neighbours={neighbours!r} must be a whole number from 1 to the graph's "
            f"{tree.n} nodes."
        )
    centres = np.arange(tree.n, dtype=np.int64)
    nearest = tree.query(tree.data, k=neighbours)[1].reshape(tree.n, neighbours)
    # Among points that coincide, the search may have picked others than the centre itself.
    crowded_out = (nearest != centres[:, None]).all(axis=1)
    nearest[crowded_out, 0] = centres[crowded_out]
    return torch.from_numpy(np.stack([centres.repeat(neighbours), nearest.ravel()]))


class KNNGraph:
    """A PyTorch Geometric `Data` with edges from each point to its `neighbours` nearest points.

    A point counts among its own neighbours; `loop=False` then removes that edge. With
    `edge_attr=True` each edge carries the absolute difference of its ends' positions, or the
    result of `custom_edge_func(pos, edge_index)`. Other keywords become attributes of the graph.
    """

    def __new__(cls, pos: Tensor, neighbours: int, **options: Any) -> Any:
        return _graph(pos, nearest_neighbours(pos, neighbours).numpy(), **options)


class RadiusGraph:
    """Like `KNNGraph`, with edges between all points at most `radius` apart."""

    def __new__(cls, pos: Tensor, radius: float, **options: Any) -> Any:
        tree = _search_tree(pos)
        if not isinstance(radius, Real | Tensor) or not radius >= 0:
            raise ConfigurationError(f"radius={radius!r} must be a number, 0 or more.")
        pairs = tree.query_pairs(radius, output_type="ndarray").T
        edges = np.concatenate([pairs, pairs[::-1], np.tile(np.arange(tree.n), (2, 1))], axis=1)
        return _graph(pos, edges[:, np.lexsort(edges[::-1])], **options)


def _search_tree(pos: Tensor) -> Any:
    if not isinstance(pos, Tensor) or pos.ndim != 2 or 0 in pos.shape:
        found = f"shape {tuple(pos.shape)}" if isinstance(pos, Tensor) else type(pos).__name__
        raise ConfigurationError(f"pos must be a tensor of shape (nodes, axes), not {found}.")
    points = plain(pos).detach().to("cpu", torch.float64).numpy()
    if not np.isfinite(points).all():
        node = int(np.isfinite(points).all(axis=1).argmin())
        raise ConfigurationError(f"pos is not finite at node {node}. Remove or repair that node.")
    return graph_library("scipy.spatial").cKDTree(points)


def _graph(
    pos: Tensor,
    edges: np.ndarray,
    x: Tensor | None = None,
    edge_attr: bool = False,
    custom_edge_func: Callable[[Tensor, Tensor], Tensor] | None = None,
    loop: bool = True,
    undirected: bool = False,
    **attributes: Any,
) -> Any:
    data = graph_library("torch_geometric.data")
    if x is not None and not (isinstance(x, Tensor) and x.ndim):
        raise ConfigurationError(
            f"x must be a tensor with one row per node, not {type(x).__name__}."
        )
    if x is not None and len(x) != len(pos):
        raise ConfigurationError(
            f"x has {len(x)} rows but pos has {len(pos)}: give one row of each per node."
        )
    if not isinstance(edge_attr, bool):
        raise ConfigurationError(
            "edge_attr must be True or False. Compute your own with custom_edge_func."
        )
    if not loop:
        edges = edges[:, edges[0] != edges[1]]
    if undirected:
        edges = np.unique(np.concatenate([edges, edges[::-1]], axis=1), axis=1)
    edge_index = torch.from_numpy(np.ascontiguousarray(edges)).to(pos.device, torch.int64)
    features = (custom_edge_func or _offsets)(pos, edge_index) if edge_attr else None
    return data.Data(x=x, edge_index=edge_index, edge_attr=features, pos=pos, **attributes)


def _offsets(pos: Tensor, edge_index: Tensor) -> Tensor:
    ends = plain(pos)[edge_index]
    return (ends[0] - ends[1]).abs()
