"""Dividing a module's weights over the ranks with FSDP2, and making it ordinary again."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.checkpoint.shards import is_sharded
from treadle.containers import map_tensors
from treadle.distributed.strategy import Strategy
from treadle.errors import ConfigurationError
from treadle.hook_table import Hook

# Smaller blocks stay with their parent: each block costs two messages per step.
_LEAST_BLOCK_PARAMETERS = 100_000
_MESH_NUMBERS = count()
_CHANGED_BY_FSDP = [name for name in vars(nn.Module()) if name == "_parameters" or "_hooks" in name]


class _Root(nn.Module):
    """FSDP gathers weights around `forward`, but a module is entered through its steps."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, step: Hook, *arguments: Any) -> Any:
        return step(*arguments)


class Sharding:
    """Blocks of a `ModuleList` or `Sequential` are gathered one at a time, the rest together."""

    def __init__(self, module: nn.Module, strategy: Strategy) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if scalars := [name for name, p in module.named_parameters() if not p.ndim]:
            raise ConfigurationError(
                f"strategy='fsdp' cannot divide the scalar parameter {scalars[0]}. "
                "Give it the shape (1,)."
            )
        self._module, self._root = module, _Root(module)
        self._whole = dict(module.named_parameters())
        for parameter in self._whole.values():  # FSDP cuts rows, and refuses channels-last.
            parameter.data = parameter.data.contiguous()
        self._before = [(part, type(part), _attributes(part)) for part in module.modules()]
        # torch caches by equal meshes, and would hand back one with an earlier run's connections.
        names = (f"ranks-{next(_MESH_NUMBERS)}",)
        device_type, shape = strategy.root_device.type, (strategy.world_size,)
        mesh = init_device_mesh(device_type, shape, mesh_dim_names=names)
        uses = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
        for block in (*_blocks(module, uses), self._root):
            whole = [p for p in block.parameters() if not is_sharded(p)]
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
            for parameter in whole:  # FSDP moved them to the device to cut them.
                parameter.data = parameter.data.cpu()

    def entered(self, step: Hook) -> Hook:
        """`step`, with the weights gathered as it needs them."""
        return lambda *arguments: self._root(step, *arguments)

    @torch.no_grad()
    def gather(self, optimizers: Sequence[Optimizer]) -> None:
        """Bring the trained values back to the original parameters. Every rank calls this."""
        originals = {}
        for name, parameter in self._module.named_parameters():
            originals[parameter] = self._whole[name].copy_(_whole(parameter))
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for place, parameter in enumerate(group["params"]):
                    group["params"][place] = original = originals[parameter]
                    if parameter in optimizer.state:
                        state = optimizer.state.pop(parameter)
                        optimizer.state[original] = map_tensors(state, _whole)

    def close(self) -> None:
        """Put the original parameters, classes and hooks back."""
        for part, cls, attributes in self._before:
            part.__class__ = cls
            vars(part).update(attributes)
            for name in [name for name in vars(part) if name.startswith("__composable")]:
                del vars(part)[name]


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor().cpu() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name].copy() for name in _CHANGED_BY_FSDP}


def _blocks(module: nn.Module, uses: Counter[int]) -> Iterator[nn.Module]:
    """The outermost members of lists. One with tied weights stays with the root."""
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential)
        parameters = list(child.parameters())
        if listed and not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
            large = sum(p.numel() for p in parameters) >= _LEAST_BLOCK_PARAMETERS
            if large and all(uses[id(p)] == 1 for p in parameters):
                yield child
        else:
            yield from _blocks(child, uses)
