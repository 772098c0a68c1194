"""Helpers for scripts that run on several ranks."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def is_rank_zero() -> bool:
    """Whether this process is rank 0, or the only one."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def rank_zero_only(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result | None]:
    """Make a function do nothing on other ranks."""

    @functools.wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        return function(*args, **kwargs) if is_rank_zero() else None

    return guarded
