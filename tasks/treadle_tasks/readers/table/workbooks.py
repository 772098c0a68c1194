"""Excel and OpenDocument workbooks: finding the sheet with the table, and reading its cells."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineWorkbook, SheetTypeEnum

from treadle_tasks.errors import DataError, listing, suggest
from treadle_tasks.readers.table.sheets import (
    HEADER_SEARCH_ROWS,
    Cells,
    Sheet,
    find_header,
    make_sheet,
)

_LIKE_THOUSANDS = re.compile(r"\.\d{3}$")


def read(path: Path, wanted: Collection[str], name: str | None) -> Sheet:
    """Read the sheet `name`, or else the one whose header has the `wanted` column keys."""
    # From an open file, the format follows from the contents and not from the ending.
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        titles = [one.name for one in book.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
        if name is not None and name not in titles:
            raise DataError(f"{path} has no sheet {name!r}. {suggest(name, titles)}")
        pages = {
            title: book.get_sheet_by_name(title, load_merged_cells=False)
            for title in titles
            if name in (None, title)
        }
    tops = {
        title: page.to_python(skip_empty_area=False, nrows=HEADER_SEARCH_ROWS)
        for title, page in pages.items()
    }
    grids = {title: [list(map(_text, row)) for row in top] for title, top in tops.items() if top}
    if not grids:
        raise DataError(f"{path} is empty.")
    headers = {title: find_header(grid, wanted) for title, grid in grids.items()}
    best = max(headers, key=headers.__getitem__)
    rivals = [title for title, (score, _) in headers.items() if score[0] == headers[best][0][0] > 0]
    if len(rivals) > 1:
        raise DataError(f"In {path}, {listing(rivals)} could each be the table. Set data.sheet.")
    rows, at = pages[best].to_python(skip_empty_area=False), headers[best][1]
    columns = [_column(cells[1:]) for cells in zip(*rows[at:], strict=True)]
    return make_sheet(path, grids[best][at], columns, np.arange(at + 2, len(rows) + 1))


def _column(cells: Sequence[object]) -> Cells:
    values = [None if cell == "" else cell for cell in cells]
    if set(map(type, values)) <= {float, int, type(None)}:
        numbers = pa.array(values, pa.float64())
        try:
            return numbers.cast(pa.int64())
        except pa.ArrowInvalid:
            return numbers
    # Among numbers typed as text, a stored 1.234 must not pass for a thousand and more.
    texts = [
        f"{text}0" if isinstance(cell, float) and _LIKE_THOUSANDS.search(text) else text
        for cell, text in zip(cells, map(_text, cells), strict=True)
    ]
    return pa.array(texts, pa.string())


def _text(cell: object) -> str:
    """A workbook stores every number as a float, the id 7 too."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
