"""The limit for the headline ensembles: bare steps on stacked weights, written for one network.

Nothing is logged, checked or shuffled, and batches are ready. Each function returns a step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm

Step = Callable[[Any, Tensor], object]


def _stacked(members: Sequence[nn.Module]) -> list[Tensor]:
    """Weights as (members, out, in) and biases as (members, out, 1), in the members' order."""
    each = zip(*(member.parameters() for member in members), strict=True)
    stacks = [torch.stack(own).detach() for own in each]
    return [stack.view(*stack.shape[:2], -1).requires_grad_() for stack in stacks]


def _summed_loss(outputs: Tensor, y: Tensor) -> Tensor:
    return nn.functional.mse_loss(outputs, y.view(1, 1, -1).expand_as(outputs)) * len(outputs)


def _feed_forward_loss(stacks: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
    w1, b1, w2, b2, w3, b3 = stacks
    hidden = torch.baddbmm(b1, w1, x.T.expand(len(w1), -1, -1)).tanh()
    return _summed_loss(torch.baddbmm(b3, w3, torch.baddbmm(b2, w2, hidden).tanh()), y)


def _graph_loss(stacks: list[Tensor], graphs: Any, y: Tensor) -> Tensor:
    w1, b1, b2, w2, w3, b3 = stacks  # GCNConv registers its bias first.
    nodes = len(graphs.x)
    edges, weights = gcn_norm(graphs.edge_index, None, nodes)
    adjacency = weights.new_zeros(nodes, nodes).index_put_(tuple(edges), weights, True)
    hidden = torch.baddbmm(b1, w1, graphs.x.T.expand(len(w1), -1, -1)).tanh()
    hidden = (torch.bmm(w2, hidden) @ adjacency + b2).tanh()
    return _summed_loss(torch.baddbmm(b3, w3, hidden), y)


def _moments(stacks: list[Tensor]) -> list[list[Tensor]]:
    return [[torch.zeros_like(stack) for stack in stacks] for _ in range(2)]


def _with_fused_adam(loss: Callable[..., Tensor], members: Sequence[nn.Module]) -> Step:
    stacks = _stacked(members)
    means, squares = _moments(stacks)
    count = stacks[0].new_zeros(())
    options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
    # The kernel itself: the optimizer's Python would weigh on so small a step.
    update = partial(torch._fused_adam_, amsgrad=False, maximize=False, **options)

    def step(x: Any, y: Tensor) -> None:
        gradients = [part.contiguous() for part in torch.autograd.grad(loss(stacks, x, y), stacks)]
        with torch.no_grad():
            update(stacks, gradients, means, squares, [], [count.add_(1)] * len(stacks))

    return step


def batched(members: Sequence[nn.Module]) -> Step:
    return _with_fused_adam(_feed_forward_loss, members)


def batched_graphs(members: Sequence[nn.Module]) -> Step:
    return _with_fused_adam(_graph_loss, members)


def compiled(members: Sequence[nn.Module]) -> Step:
    """Forward, backward and Adam as one graph."""
    stacks = [stack.detach() for stack in _stacked(members)]
    means, squares = _moments(stacks)
    count = stacks[0].new_zeros(())

    @torch.compile(fullgraph=True)
    def step(x: Tensor, y: Tensor) -> None:
        gradients = torch.func.grad(_feed_forward_loss)(stacks, x, y)
        count.add_(1)
        for stack, gradient, mean, square in zip(stacks, gradients, means, squares, strict=True):
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient * gradient, 0.001)
            spread = (square / (1 - 0.999**count)).sqrt() + 1e-8
            stack.sub_(1e-3 * mean / (1 - 0.9**count) / spread)

    return step
