"""Checks that several of the solver's public calls make on their arguments."""

from __future__ import annotations

import operator
from typing import Any

from treadle.errors import ConfigurationError


def is_whole(value: Any) -> bool:
    """Whether `value` is an integer of Python, NumPy or torch, and no truth value."""
    try:
        operator.index(value)
    except TypeError:
        return False
    return not isinstance(value, bool)


def check_switches(**switches: object) -> None:
    """Each must be True, False or None: a string such as "no" would count as true."""
    for name, value in switches.items():
        if value not in (True, False, None):
            raise ConfigurationError(f"{name} must be True or False, not {value!r}.")
