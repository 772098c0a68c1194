"""Matching labelled inputs, targets and outputs to a problem's variables by name."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle.errors import ConfigurationError
from treadle.solver.graphs import is_graph
from treadle.solver.labels import LabelTensor, as_names, labelled, labels_of, matched
from treadle.solver.problem import AbstractProblem, InputTargetCondition

_RESERVED_NAMES = ("train", "val", "test")


class Variables:
    """The names of a problem's columns. Inside the loop, data is plain and in this order."""

    def __init__(self, problem: AbstractProblem) -> None:
        self.inputs = as_names(problem.input_variables or (), "input variables") or None
        self.outputs = as_names(problem.output_variables or (), "output variables") or None
        #: What members find labelled: attributes of a graph, or under "x" a tensor input.
        self.input_labels: dict[str, list[str]] = {}
        for condition in conditions_of(problem).values():
            source, target = condition.input, condition.target
            attributes = {"x": source} if isinstance(source, Tensor) else source[0].to_dict()
            for key, value in attributes.items():
                if labels := labels_of(value):
                    self.input_labels.setdefault(key, (key == "x" and self.inputs) or labels)
            first_target = target if isinstance(target, Tensor) else target[0]
            self.outputs = self.outputs or labels_of(first_target)
        self.inputs = self.input_labels.get("x", self.inputs)

    def plain_input(self, value: Any) -> Any:
        if not is_graph(value):
            return matched(value, self.inputs, "the input")
        keys = [key for key, item in value._store._mapping.items() if isinstance(item, LabelTensor)]
        value = copy.copy(value) if keys else value
        for key in keys:
            names = self.inputs if key == "x" else self.input_labels.get(key)
            value[key] = matched(value[key], names, f"the input's `{key}`")
        return value

    def plain_output(self, value: Any, what: str) -> Any:
        return matched(value, self.outputs, what)

    def relabel(self, value: Any) -> Any:
        """Undo `plain_input`, for members that pick their columns by name."""
        if not self.input_labels:
            return value
        if isinstance(value, Tensor):
            return labelled(value, self.input_labels["x"])
        value = copy.copy(value)
        for key, names in self.input_labels.items():
            if key in value:
                value[key] = labelled(value[key], names)
        return value


def conditions_of(problem: AbstractProblem) -> Mapping[str, InputTargetCondition]:
    if not isinstance(problem, AbstractProblem):
        raise ConfigurationError(
            f"problem must be an instance of a subclass of AbstractProblem, not {problem!r}."
        )
    conditions: Any = problem.conditions
    if not isinstance(conditions, Mapping) or not conditions:
        raise ConfigurationError("A problem's `conditions` must map at least one name to one.")
    for name, condition in conditions.items():
        if not isinstance(condition, InputTargetCondition):
            raise ConfigurationError(
                f"Condition {name!r} is a {type(condition).__name__}: "
                "make it with Condition(input=..., target=...)."
            )
        if name in _RESERVED_NAMES:
            raise ConfigurationError(
                f"A condition cannot be named {name!r}, because {name}_loss is the loss over all "
                "conditions. Rename it."
            )
    return conditions
