"""A fully connected network."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

from treadle.errors import ConfigurationError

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
        hidden = [inner_size] * n_layers if layers is None else list(layers)
        sizes = [input_dimensions, *hidden, output_dimensions]
        if not all(hasattr(size, "__index__") and size > 0 for size in sizes):
            raise ConfigurationError(f"Layer sizes must be whole numbers above 0: got {sizes}.")
        activations = list(func) if isinstance(func, Sequence) else [func] * len(hidden)
        if len(activations) != len(hidden):
            raise ConfigurationError(
                f"func lists {len(activations)} activations for {len(hidden)} hidden layers."
            )
        if any(isinstance(activation, nn.Module) for activation in activations):
            raise ConfigurationError("func takes a class, such as nn.ReLU, not an instance of it.")
        self.input_dimension = input_dimensions
        self.output_dimension = output_dimensions
        self.model = nn.Sequential()
        for (inputs, outputs), activation in zip(
            pairwise(sizes), [*activations, None], strict=True
        ):
            self.model.append(nn.Linear(inputs, outputs, bias=bias))
            if activation is not None:
                self.model.append(activation())

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.model(x)
        return output
