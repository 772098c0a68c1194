"""Opening a table's file by its ending."""

import csv
import math
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa

from treadle_tasks.errors import DataError, listing, suggest
from treadle_tasks.params import Data
from treadle_tasks.readers.table import delimited
from treadle_tasks.readers.table.sheets import (
    HEADER_SEARCH_ROWS,
    Cells,
    Sheet,
    find_header,
    make_sheet,
)

_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *_PARQUET, *_WORKBOOKS)
_UNREADABLE = (
    OSError,
    ValueError,
    LookupError,
    ImportError,
    SyntaxError,  # a workbook's broken XML
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
)


def read(path: Path, wanted: Collection[str], options: Data) -> Sheet:
    """Read a file whose header has the `wanted` column keys, which is how the header is found."""
    try:
        if path.suffix.lower() in _PARQUET:
            return _read_parquet(path)
        if path.suffix.lower() in _WORKBOOKS:
            return _read_workbook(path, wanted, options.sheet)
        return delimited.read(path, wanted, options.encoding)
    except DataError:
        raise
    except _UNREADABLE as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise DataError(
                f"{path} is not {options.encoding} text. Save it as UTF-8, or set data.encoding "
                "to its own, such as cp1252 or utf-16."
            ) from None
        raise DataError(f"{path} cannot be read as a table: {error}") from None


def _read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(path).read()
    return make_sheet(path, table.column_names, table.columns, np.arange(1, len(table) + 1))


def _read_workbook(path: Path, wanted: Collection[str], name: str | None) -> Sheet:
    import pandas

    frames = pandas.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    if name is not None and name not in frames:
        raise DataError(f"{path} has no sheet {name!r}. {suggest(name, frames)}")
    grids = {
        title: [[_text(cell) for cell in row] for row in frame.values[:HEADER_SEARCH_ROWS]]
        for title, frame in frames.items()
        if name in (None, title) and len(frame)
    }
    if not grids:
        raise DataError(f"{path} is empty.")
    headers = {title: find_header(grid, wanted) for title, grid in grids.items()}
    best = max(headers, key=headers.__getitem__)
    rivals = [title for title, (score, _) in headers.items() if score[0] == headers[best][0][0] > 0]
    if len(rivals) > 1:
        raise DataError(f"In {path}, {listing(rivals)} could each be the table. Set data.sheet.")
    cells, at = frames[best].values, headers[best][1]
    columns = [_workbook_column(column.tolist()) for column in cells[at + 1 :].T]
    return make_sheet(path, grids[best][at], columns, np.arange(at + 2, len(cells) + 1))


def _workbook_column(cells: list[object]) -> Cells:
    texts = [_text(cell) for cell in cells]
    if any(isinstance(cell, str) and re.search(r"\d", cell) for cell in cells):
        # Among numbers typed as text, a stored 1.234 must not pass for a thousand and more.
        texts = [
            f"{text}0" if isinstance(cell, float) and re.search(r"\.\d{3}$", text) else text
            for cell, text in zip(cells, texts, strict=True)
        ]
    return pa.array(texts, pa.string())


def _text(cell: object) -> str:
    return "" if isinstance(cell, float) and math.isnan(cell) else str(cell)
