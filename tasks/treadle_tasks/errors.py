"""Errors of the stages, and a helper for their wording."""

from collections.abc import Iterable
from difflib import get_close_matches

from treadle.errors import TreadleError


class DataError(TreadleError, ValueError):
    """The user's data cannot be used as it is."""


class StageError(TreadleError, RuntimeError):
    """A stage cannot run, or cannot vouch for its result."""


class DamageError(StageError):
    """Something from DVC's cache or a remote does not match its hash, or is gone."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or else the first few of them."""
    names = list(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Known names: {listing(names)}."


def listing(names: list[str], limit: int = 20) -> str:
    """Names joined by commas, cut short when there are many."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
