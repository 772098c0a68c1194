"""What is to be learned: named conditions, each a set of inputs with their targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from treadle.errors import ConfigurationError
from treadle.solver.graphs import is_graph


class Condition:
    """`Condition(input=..., target=...)` gives an `InputTargetCondition`."""

    input: Any
    target: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Condition:
        if cls is not Condition:
            return super().__new__(cls)
        if args or set(kwargs) != {"input", "target"}:
            raise ConfigurationError(
                "Condition takes the keywords `input` and `target`, and nothing else: "
                "only supervised conditions are supported."
            )
        return super().__new__(InputTargetCondition)


class InputTargetCondition(Condition):
    """Inputs and the targets that they should give, one sample per row.

    `input` is a tensor, a `LabelTensor` or a list of graphs. For graphs, `target` has the shape
    (graphs, nodes, out) or (graphs, out), or is a list with one (nodes, out) tensor per graph.
    """

    def __init__(self, input: Any, target: Any) -> None:
        if is_graph(input):
            input = input.to_data_list() if hasattr(input, "to_data_list") else [input]
        if not _has_rows(input) and not _is_list_of(input, is_graph):
            raise ConfigurationError(
                "A condition's input must be a tensor with one row per sample or a list of "
                f"graphs, not {_describe(input)}. Convert arrays with torch.as_tensor."
            )
        per_graph = not isinstance(input, Tensor) and _is_list_of(target, _has_rows)
        if not _has_rows(target) and not per_graph:
            raise ConfigurationError(
                "A condition's target must be a tensor with one row per sample or, for graphs, "
                f"a list of tensors, not {_describe(target)}. Convert arrays with torch.as_tensor."
            )
        if len(input) != len(target):
            raise ConfigurationError(
                f"The input has length {len(input)} but the target has length {len(target)}: "
                "give one target per sample."
            )
        if len(input) == 0:
            raise ConfigurationError("A condition needs at least one sample.")
        self.input = input
        self.target = target

    def __len__(self) -> int:
        return len(self.input)


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _is_list_of(value: object, test: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(test, value))


def _describe(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {', '.join(sorted({type(item).__name__ for item in value}))}"
    return "a single number" if isinstance(value, Tensor) else type(value).__name__


class AbstractProblem:
    """Subclass it and set `conditions`, `output_variables` and, optionally, `input_variables`.

    Labelled data is matched to the variables by name. Where they are None, the labels of the
    first labelled condition take their place.
    """

    conditions: Mapping[str, Condition]
    output_variables: Sequence[str] | None
    input_variables: Sequence[str] | None = None

    def __init__(self) -> None:
        for name in ("conditions", "output_variables"):
            if not hasattr(self, name):
                raise IncompleteProblemError(
                    f"{type(self).__name__} must set the class attribute `{name}`"
                    + (", which may be None." if name == "output_variables" else ".")
                )

    @property
    def input_pts(self) -> dict[str, Any]:
        """The input of each condition."""
        return {name: condition.input for name, condition in self.conditions.items()}


class IncompleteProblemError(ConfigurationError, TypeError):
    """A problem's class lacks a required attribute."""


class SupervisedProblem(AbstractProblem):
    """A problem with one condition, named "data"."""

    def __init__(
        self,
        input_: Any,
        output_: Any,
        input_variables: Sequence[str] | None = None,
        output_variables: Sequence[str] | None = None,
    ) -> None:
        self.conditions = {"data": InputTargetCondition(input_, output_)}
        self.input_variables = input_variables
        self.output_variables = output_variables
