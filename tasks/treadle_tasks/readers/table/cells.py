"""What the readers of numbers, dates and categories share."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle_tasks.data import Array
from treadle_tasks.readers.table.sheets import Cells

_MARKERS = (
    "na",
    "n/a",
    "n.a.",
    "nan",
    "nat",
    "null",
    "#n/a",
    "<na>",
    "\\n",
    "-",
    "--",
    "–",
    "—",
    "?",
    ".",
)
_MISSING = pa.array(
    [form for word in _MARKERS for form in (word, word.upper(), word.title())] + ["NaN", "NaT"],
    pa.large_string(),
)
_NOTHING = pa.array(["None", "none", "NONE"], pa.large_string())  # among categories, it is one


def is_text(cells: Cells) -> bool:
    """Whether the cells are text, as opposed to numbers that a file stored as such."""
    return bool(pa.types.is_large_string(cells.type))


def without_markers(cells: Cells, *, none_too: bool = True) -> Cells:
    """The cells, with null where people wrote that there is no value."""
    if not is_text(cells):
        return cells
    is_marker = pc.is_in(cells, pa.concat_arrays([_MISSING, _NOTHING]) if none_too else _MISSING)
    return pc.if_else(is_marker, None, cells) if pc.any(is_marker).as_py() else cells


def matching(texts: Cells, pattern: str) -> Array:
    """Which texts match a pattern from start to end."""
    found: Array = pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(
        zero_copy_only=False
    )
    return found


class Distinct:
    """A column's distinct texts, so that each is examined once however often it occurs."""

    def __init__(self, cells: Cells) -> None:
        encoded = cells.cast(pa.large_string()).dictionary_encode()
        self.texts = encoded.dictionary
        self._indices: Array = encoded.indices.fill_null(len(self.texts)).to_numpy()
        self.counts = np.bincount(self._indices, minlength=len(self.texts) + 1)[:-1]

    def spread(self, values: Array, blank: float = np.nan) -> Array:
        """From a value for each distinct text to one for each cell."""
        return np.append(values, blank)[self._indices]

    def first(self, chosen: Array) -> int:
        """The first cell whose text is among the chosen."""
        return int(np.append(chosen, False)[self._indices].argmax())
