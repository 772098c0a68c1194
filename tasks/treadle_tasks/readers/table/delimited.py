"""CSV and its relatives: finding the separator, and parsing with every row accounted for."""

import csv
import io
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from treadle_tasks.data import Array
from treadle_tasks.errors import DataError
from treadle_tasks.readers.sources import Progress
from treadle_tasks.readers.table.sheets import (
    HEADER_SEARCH_ROWS,
    Cells,
    Sheet,
    find_header,
    make_sheet,
)

_SEPARATORS = ",;\t|"
_BLOCK_BYTES = 1 << 24


def read(path: Path, wanted: Collection[str], encoding: str) -> Sheet:
    """Read a text table whose header has the `wanted` column keys."""
    with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as file:
        lines = [line.removeprefix("\ufeff") for line in islice(file, HEADER_SEARCH_ROWS)]
    if not "".join(lines).strip():
        raise DataError(f"{path} is empty.")
    grids = {mark: list(csv.reader(lines, delimiter=mark)) for mark in _SEPARATORS}
    headers = {mark: find_header(grid, wanted) for mark, grid in grids.items()}
    separator = max(headers, key=lambda mark: headers[mark][0])
    at = headers[separator][1]
    header, below = grids[separator][at], [row for row in grids[separator][at + 1 :] if any(row)]
    if not below and len(lines) < HEADER_SEARCH_ROWS:
        return make_sheet(path, header, [pa.array([], pa.string())] * len(header), np.arange(0))
    # Some programs end the header, or else every row, with a separator.
    if below and all(
        len(row) == len(header) + 1 and not row[-1].strip() for row in below[:-1] or below
    ):
        header = [*header, ""]
    elif below and not header[-1].strip() and len(below[0]) == len(header) - 1:
        header = header[:-1]

    top = csv.reader(lines, delimiter=separator)
    list(islice(top, at + 1))
    # Arrow counts lines while it skips and records afterwards; a spreadsheet counts records.
    columns, rows = _parse(path, encoding, separator, len(header), top.line_num, at + 1)
    sheet = make_sheet(path, header, columns, rows, separator)
    _check_quotes(sheet, separator, len(header))
    return sheet


def _parse(
    path: Path, encoding: str, separator: str, width: int, lines_above: int, rows_above: int
) -> tuple[list[Cells], Array]:
    blank: list[int] = []
    ragged: list[tuple[int, int]] = []

    def on_other_width(row: Any) -> str:
        number = row.number - lines_above + rows_above
        if not row.text.replace(separator, "").strip():
            blank.append(number)
            return "skip"
        ragged.append((number, row.actual_columns))
        return "error"

    names = [str(position) for position in range(width)]
    try:
        reader = pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False,  # with threads, Arrow cannot number the rows
                block_size=_BLOCK_BYTES,
                skip_rows=lines_above,
                column_names=names,
                encoding=encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_other_width,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
        blocks = []
        progress = Progress(f"Reading {path.name}, in MiB", max(1, path.stat().st_size >> 20))
        for block in reader:
            blocks.append(block)
            progress.advance(_BLOCK_BYTES >> 20)
        table = pa.Table.from_batches(blocks, reader.schema)
    except pa.ArrowInvalid:
        if not ragged:
            raise
        raise DataError(
            f"{path}, row {ragged[0][0]}: it has {ragged[0][1]} cells, and the header has {width}. "
            f"Complete or remove the row, and put quotes around cells that contain {separator!r}."
        ) from None
    rows = np.arange(len(table) + len(blank)) + rows_above + 1
    return table.columns, np.delete(rows, np.array(blank, int) - rows_above - 1)


def _check_quotes(sheet: Sheet, separator: str, width: int) -> None:
    """A quote that is never closed takes whole rows into one cell, which parses without error."""
    for key, cells in sheet.columns.items():
        for index in pc.indices_nonzero(pc.match_substring(cells, "\n")).to_pylist():
            inner = [line for line in cells[index].as_py().splitlines()[1:] if line]
            whole = sum(line.count(separator) == width - 1 for line in inner)
            if whole >= max(len(inner) - 1, 1 if width > 2 else 3):
                raise sheet.fault(key, index, "and further rows with it. Close its quote.")
