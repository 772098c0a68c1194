"""One file of a table, as named columns of cells, with the row numbers that a spreadsheet shows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle_tasks.data import Array
from treadle_tasks.data.columns import column_key
from treadle_tasks.errors import DataError

Cells = Any
"""An Arrow array. Text is trimmed, and a blank cell is null."""


HEADER_SEARCH_ROWS = 100
_MANY_ROWS = 500_000
_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")
_ROW_LABELS = ("", "Unnamed: 0", "__index_level_0__")  # as R and pandas save their index


@dataclass
class Sheet:
    """The columns of one file, by `column_key`."""

    path: Path
    names: dict[str, str]
    columns: dict[str, Cells]
    rows: Array
    separator: str | None

    def fault(self, key: str, index: int, problem: str) -> DataError:
        """An error about one cell."""
        value = self.columns[key][int(index)].as_py()
        content = "is empty" if value is None else f"holds {str(value)[:60]!r}"
        return DataError(
            f"{self.path}, row {self.rows[index]}: the column {self.names[key]!r} {content}, "
            f"{problem}"
        )

    def drop(self, key: str) -> None:
        """Forget a column's cells."""
        del self.columns[key]
        _give_memory_back(self.rows)


def _give_memory_back(rows: Array) -> None:
    """Arrow keeps what it has freed for a while, and a long table's peak would count it twice."""
    if len(rows) > _MANY_ROWS:
        pa.default_memory_pool().release_unused()


def find_header(grid: list[list[str]], wanted: Collection[str]) -> tuple[tuple[int, int], int]:
    """The score and index of the first widest row among those with the most wanted names."""

    def score(row: list[str]) -> tuple[int, int]:
        if matches := len({column_key(_unquoted(cell)) for cell in row}.intersection(wanted)):
            return matches, max(at for at, cell in enumerate(row) if cell.strip())
        return 0, sum(cell.strip()[:1].isalpha() for cell in row)

    scores = [score(row) for row in grid[:HEADER_SEARCH_ROWS]]
    return max(scores), scores.index(max(scores))


def _unquoted(name: str) -> str:
    return name.strip().strip('"').strip()


def make_sheet(
    path: Path, header: Sequence[str], raw: list[Cells], rows: Array, mark: str | None = None
) -> Sheet:
    """Name and tidy the columns, and drop empty rows. It takes the columns out of `raw`."""
    columns = []
    for _ in header:  # so that a large file is not held twice
        columns.append(_tidy(raw.pop(0)))
        _give_memory_back(rows)
    is_filled = np.zeros(len(rows), bool)
    for cells in columns:
        is_filled |= cells.is_valid().to_numpy(zero_copy_only=False)
    sheet = Sheet(path, {}, {}, rows[is_filled], mark)
    for position, (name, cells) in enumerate(zip(map(_unquoted, header), columns, strict=True)):
        key = column_key(name)
        if name in _ROW_LABELS and (name or position == 0 or cells.null_count == len(cells)):
            if cells.null_count < len(cells):
                print(f"{path}: column {position + 1} is taken as row labels, and not as an input.")
        elif not name:
            raise DataError(f"{path}: column {position + 1} has values but no name. Name it.")
        elif key in sheet.names:
            raise DataError(
                f"{path} has two columns named {sheet.names[key]!r} and {name!r}. Rename one."
            )
        else:
            sheet.names[key] = name
            sheet.columns[key] = cells if is_filled.all() else cells.filter(is_filled)
    _check_no_total(sheet)
    return sheet


def _check_no_total(sheet: Sheet) -> None:
    """A closing row of sums would pass for a sample, and a wild one."""
    for key, cells in sheet.columns.items() if len(sheet.rows) > 2 else ():
        if cells[-1].is_valid:
            is_total = str(cells[-1]).casefold().rstrip(":") in _TOTALS
            if is_total and pc.sum(pc.equal(cells, cells[-1])).as_py() == 1:
                raise sheet.fault(key, len(cells) - 1, "so the row is no sample. Remove it.")
            return


def _tidy(cells: Cells) -> Cells:
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_decimal(cells.type) and cells.type.scale > 0:
        cells = cells.cast(pa.string()).cast(pa.float64())  # rounded as the same text would be
    if pa.types.is_floating(cells.type):
        return pc.if_else(pc.is_nan(cells), None, cells)
    if pa.types.is_integer(cells.type):
        return cells
    if pa.types.is_duration(cells.type):
        return pc.divide(cells.cast(pa.duration("ms"), safe=False).cast(pa.int64()), 1000.0)
    try:
        text = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return cells  # an error only if the column is used
    is_blank = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(is_blank, None, text) if pc.any(is_blank).as_py() else text
