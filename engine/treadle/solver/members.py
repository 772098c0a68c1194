"""The networks that a user hands to a solver."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from treadle.errors import ConfigurationError


def unwrapped_members(models: Any) -> list[nn.Module]:
    """`models`, checked, and taken out of any `torch.compile` wrappers."""
    if not isinstance(models, Sequence | nn.ModuleList) or len(models) == 0:
        raise ConfigurationError("models must be a list of one or more torch.nn.Module objects.")
    members: dict[int, nn.Module] = {}
    # No wrapper can exist before the compiler has been imported, which takes seconds.
    wrapper = getattr(sys.modules.get("torch._dynamo"), "OptimizedModule", ())
    for position, model in enumerate(models):
        while isinstance(model, wrapper):
            model = model._orig_mod
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"models[{position}] is {model!r}, not a torch.nn.Module.")
        if id(model) in members:
            raise ConfigurationError(
                f"models[{position}] is the same object as an earlier member. Make each one "
                "separately, as in [FeedForward(2, 1) for _ in range(10)]."
            )
        members[id(model)] = model
    return list(members.values())


def compiled_wrappers(members: Sequence[nn.Module]) -> nn.ModuleList:
    """A wrapper compiles its member when first called; training compiles the whole step instead."""
    wrappers: list[Any] = [torch.compile(member) for member in members]
    return nn.ModuleList(wrappers)
