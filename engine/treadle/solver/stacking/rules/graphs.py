"""Rules for PyTorch Geometric's layers and functions."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, fx

from treadle.solver.graphs import graph_library
from treadle.solver.stacking import kernels
from treadle.solver.stacking.program import Program, Value
from treadle.solver.stacking.rules.layers import apply_linear
from treadle.solver.stacking.rules.registry import ndim, on_first, only_first_is_stacked, rule


@rule(layers="graph.GCNConv")
def _graph_convolution(program: Program, node: fx.Node) -> Value | None:
    layer = program.layer(node)
    if not only_first_is_stacked(program, node) or ndim(program, node) != 2:
        return None
    edges = program.example(node.args[1] if len(node.args) > 1 else node.kwargs["edge_index"])
    is_edge_list = type(edges) is Tensor and edges.layout == torch.strided
    if not is_edge_list or layer.aggr not in ("add", "sum") or layer.flow != "source_to_target":
        return None
    normalise = None
    if layer.normalize:
        options = {"improved": layer.improved, "add_self_loops": layer.add_self_loops}
        gcn_norm = graph_library("torch_geometric.nn.conv.gcn_conv").gcn_norm
        normalise = program.constant(functools.partial(gcn_norm, **options))
    x = apply_linear(program, layer.lin, program.columns(node.args[0]))
    arguments = normalise, x.node, program.stack(layer.bias), *program.given(node.args[1:])
    result = program.call(kernels.graph_convolution, *arguments, **program.given(node.kwargs))
    return Value(result, columns_of=x.columns_of)


@rule(operations="graph.to_dense_batch")
def _dense_batch(program: Program, node: fx.Node) -> Value | None:
    if not only_first_is_stacked(program, node):
        return None
    function, x = program.constant(node.target), program.stacked(node.args[0])
    options = program.given(node.args[1:])
    dense = program.call(kernels.dense_batch, function, x, *options, **program.given(node.kwargs))
    return Value(dense, stacked=(True, False))


@rule(operations="graph.global_add_pool graph.global_mean_pool graph.global_max_pool")
def _graph_pooling(program: Program, node: fx.Node) -> Value | None:
    """These pool along the last axis but one, whatever comes before it."""
    if not only_first_is_stacked(program, node) or ndim(program, node) != 2:
        return None
    return Value(on_first(program, node, program.stacked(node.args[0])))
