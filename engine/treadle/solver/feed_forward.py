"""A fully connected network."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from treadle.errors import ConfigurationError
from treadle.solver.arguments import is_whole

Activation = Callable[[], nn.Module] | None


class FeedForward(nn.Module):
    """`n_layers` hidden layers of `inner_size` units, or of the sizes in `layers`.

    `func` makes the activation after each hidden layer; a list gives one per layer, None for none.
    """

    def __init__(
        self,
        input_dimensions: int,
        output_dimensions: int,
        inner_size: int = 20,
        n_layers: int = 2,
        func: Activation | Sequence[Activation] = nn.Tanh,
        layers: Sequence[int] | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if not is_whole(n_layers) or n_layers < 0:
            raise ConfigurationError(f"n_layers={n_layers!r} must be a whole number, 0 or more.")
        if layers is not None and not isinstance(layers, Iterable):
            raise ConfigurationError(f"layers={layers!r} must be a list of sizes, as in [64, 32].")
        hidden = [inner_size] * n_layers if layers is None else list(layers)
        sizes = [input_dimensions, *hidden, output_dimensions]
        if not all(is_whole(size) and size > 0 for size in sizes):
            raise ConfigurationError(f"Layer sizes must be whole numbers above 0: got {sizes}.")
        activations = list(func) if isinstance(func, list | tuple) else [func] * len(hidden)
        if len(activations) != len(hidden):
            raise ConfigurationError(
                f"func lists {len(activations)} activations for {len(hidden)} hidden layers."
            )
        self.input_dimension = input_dimensions
        self.output_dimension = output_dimensions
        self.model = nn.Sequential()
        for (inputs, outputs), activation in zip(
            pairwise(sizes), [*activations, None], strict=True
        ):
            self.model.append(nn.Linear(inputs, outputs, bias=bias))
            if activation is not None:
                self.model.append(_made(activation))

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.model(x)
        return output


def _made(activation: Any) -> nn.Module:
    with suppress(TypeError):
        if not isinstance(activation, nn.Module) and isinstance(layer := activation(), nn.Module):
            return layer
    raise ConfigurationError(f"func takes a class, such as nn.ReLU, not {activation!r}.")
