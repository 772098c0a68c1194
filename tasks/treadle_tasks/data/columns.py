"""How a prepared table names its columns and holds its cells.

Every cell is a float64: a number, a date's seconds since 1970, a category's code, or NaN.
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from treadle_tasks.data.formats import Array, Json, Prepared
from treadle_tasks.data.hashing import hash_bytes, mix
from treadle_tasks.errors import DataError, suggest

_SPACING = re.compile(r"[\s_-]+")
_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,14}")


def column_key(name: str) -> str:
    """A column's name without what people vary: letter case, spaces, hyphens and underscores."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def category_key(text: str) -> str:
    """A category's name without differences of case, spacing and a closing full stop."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if key.endswith(".") and key[-2:-1].isalpha():
        return key[:-1]
    # Programs write 7.0 for 7 in a column that has gaps.
    return key[:-2] if key.endswith(".0") and key[:-2].isdigit() else key


def category_code(key: str) -> float:
    """The cell for a category. It needs no vocabulary, so it is the same in every table."""
    if _WHOLE_NUMBER.fullmatch(key):
        return float(key)  # so that rows keep their split when a column of ids gains a letter
    return -1.0 - (hash_bytes(key.encode()) >> 12)


def positions(prepared: Prepared, names: Sequence[str], wanted_by: str) -> list[int]:
    """Where these columns are among the prepared inputs."""
    known = [column["name"] for column in prepared.manifest["columns"]]
    places = {column_key(name): at for at, name in enumerate(known)}
    for name in names:
        if column_key(name) not in places:
            raise DataError(
                f"{wanted_by} needs the column {name!r}, which is not among the inputs. "
                f"{suggest(name, known)}"
            )
    return [places[column_key(name)] for name in names]


def row_identities(prepared: Prepared, columns: list[Json]) -> Array:
    """A hash of each row's cells in these columns, whatever their order.

    An empty cell adds nothing, so a new column leaves alone the old rows that have no value in it.
    """
    names = [column["name"] for column in columns]
    total = np.zeros(len(prepared), np.uint64)
    for name, position in zip(names, positions(prepared, names, "The model"), strict=True):
        cells = prepared["inputs"][:, position] + 0.0  # -0.0
        total += np.where(np.isnan(cells), np.uint64(0), mix(cells, column_key(name)))
    return total
