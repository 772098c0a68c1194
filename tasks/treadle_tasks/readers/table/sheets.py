"""One file of a table, as named columns of cells, with the row numbers that a spreadsheet shows."""

import csv
import io
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from treadle_tasks.data import Array
from treadle_tasks.data.columns import column_key
from treadle_tasks.errors import DataError, listing, suggest
from treadle_tasks.params import Data
from treadle_tasks.readers.sources import Progress

Cells = Any
"""An Arrow array. Text is trimmed, and a blank cell is null."""

_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *_PARQUET, *_WORKBOOKS)

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_ROWS = 100
_BLOCK_BYTES = 1 << 24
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


def read(path: Path, wanted: Collection[str], options: Data) -> Sheet:
    """Read a file whose header has the `wanted` column keys, which is how the header is found."""
    try:
        if path.suffix.lower() in _PARQUET:
            return _read_parquet(path)
        if path.suffix.lower() in _WORKBOOKS:
            return _read_workbook(path, wanted, options.sheet)
        return _read_delimited(path, wanted, options.encoding)
    except DataError:
        raise
    except (OSError, ValueError, LookupError, ImportError, csv.Error, zipfile.BadZipFile) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise DataError(
                f"{path} is not {options.encoding} text. Save it as UTF-8, or set data.encoding "
                "to its own, such as cp1252 or utf-16."
            ) from None
        raise DataError(f"{path} cannot be read as a table: {error}") from None


def _read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(path).read()
    return _sheet(path, table.column_names, table.columns, np.arange(1, len(table) + 1))


def _read_workbook(path: Path, wanted: Collection[str], name: str | None) -> Sheet:
    import pandas

    frames = pandas.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    if name is not None and name not in frames:
        raise DataError(f"{path} has no sheet {name!r}. {suggest(name, frames)}")
    grids = {
        title: [["" if pandas.isna(cell) else str(cell) for cell in row] for row in frame.values]
        for title, frame in frames.items()
        if name in (None, title) and len(frame)
    }
    if not grids:
        raise DataError(f"{path} is empty.")
    headers = {title: _find_header(grid, wanted) for title, grid in grids.items()}
    best = max(headers, key=headers.__getitem__)
    rivals = [title for title, (score, _) in headers.items() if score[0] == headers[best][0][0] > 0]
    if len(rivals) > 1:
        raise DataError(f"In {path}, {listing(rivals)} could each be the table. Set data.sheet.")
    grid, at = grids[best], headers[best][1]
    columns = [pa.array(column[1:], pa.string()) for column in zip(*grid[at:], strict=True)]
    return _sheet(path, grid[at], columns, np.arange(at + 2, len(grid) + 1))


def _read_delimited(path: Path, wanted: Collection[str], encoding: str) -> Sheet:
    with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as file:
        lines = [line.removeprefix("\ufeff") for line in islice(file, _HEADER_SEARCH_ROWS)]
    if not "".join(lines).strip():
        raise DataError(f"{path} is empty.")
    grids = {mark: list(csv.reader(lines, delimiter=mark)) for mark in _SEPARATORS}
    headers = {mark: _find_header(grid, wanted) for mark, grid in grids.items()}
    separator = max(headers, key=lambda mark: headers[mark][0])
    at = headers[separator][1]
    header, below = grids[separator][at], [row for row in grids[separator][at + 1 :] if any(row)]
    if not below and len(lines) < _HEADER_SEARCH_ROWS:
        return _sheet(path, header, [pa.array([], pa.string())] * len(header), np.arange(0))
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
    sheet = _sheet(path, header, columns, rows, separator)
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


def _find_header(grid: list[list[str]], wanted: Collection[str]) -> tuple[tuple[int, int], int]:
    """The score and index of the first widest row among those with the most wanted names."""

    def score(row: list[str]) -> tuple[int, int]:
        if matches := len({column_key(_unquoted(cell)) for cell in row}.intersection(wanted)):
            return matches, max(at for at, cell in enumerate(row) if cell.strip())
        return 0, sum(cell.strip()[:1].isalpha() for cell in row)

    scores = [score(row) for row in grid[:_HEADER_SEARCH_ROWS]]
    return max(scores), scores.index(max(scores))


def _unquoted(name: str) -> str:
    return name.strip().strip('"').strip()


def _sheet(
    path: Path, header: Sequence[str], raw: list[Cells], rows: Array, mark: str | None = None
) -> Sheet:
    columns = [_tidy(raw.pop(0)) for _ in header]  # so that a large file is not held twice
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
    if pa.types.is_floating(cells.type):
        return pc.if_else(pc.is_nan(cells), None, cells)
    if pa.types.is_integer(cells.type) or pa.types.is_nested(cells.type):
        return cells
    if pa.types.is_duration(cells.type):
        return pc.divide(cells.cast(pa.duration("ms"), safe=False).cast(pa.int64()), 1000.0)
    text = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    is_blank = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(is_blank, None, text) if pc.any(is_blank).as_py() else text
