"""Keeping buffers equal over ranks. Gradients do that for parameters; here rank 0's are copied."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from treadle.distributed.strategy import Strategy


class BufferSync:
    def __init__(self, module: nn.Module, strategy: Strategy) -> None:
        self._strategy = strategy
        owners = [part for part in module.modules() if part._buffers] if strategy.connected else []
        # Running statistics do not affect training, so they can wait until something reads them.
        self._norms = [part for part in owners if isinstance(part, _NormBase)]
        self._others = [part for part in owners if not isinstance(part, _NormBase)]

    def before_step(self) -> None:
        self._strategy.copy_from_rank_zero(_saved_buffers(self._others))

    def before_evaluation(self) -> None:
        self._strategy.copy_from_rank_zero(_saved_buffers([*self._norms, *self._others]))


def _saved_buffers(parts: Sequence[nn.Module]) -> Iterator[Tensor]:
    for part in parts:
        for name, buffer in part._buffers.items():
            if buffer is not None and name not in part._non_persistent_buffers_set:
                yield buffer
