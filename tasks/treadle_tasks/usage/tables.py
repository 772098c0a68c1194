"""Writing columns as the kind of table that a file's name asks for. Text stays text."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from treadle.errors import ConfigurationError
from treadle_tasks.data import Array

Writer = Callable[[dict[str, Array], IO[bytes]], None]

_WORKBOOK_ROWS = 1_048_575
_FORMULA = r"^[=+\-@\t\r]"
_SIGNED_NUMBER = r"^[+-][\d.]*$"


def writer_for(name: str) -> Writer:
    """The writer for a file's ending."""
    writers: dict[str, Writer] = {
        ".csv": partial(_write_delimited, separator=","),
        ".tsv": partial(_write_delimited, separator="\t"),
        ".parquet": _write_parquet,
        ".xlsx": _write_workbook,
    }
    if (ending := Path(name).suffix.lower()) not in writers:
        raise ConfigurationError(f"--output should end in {', '.join(writers)}; {name} does not.")
    return writers[ending]


def _write_delimited(columns: dict[str, Array], file: IO[bytes], separator: str) -> None:
    import pyarrow.csv

    def defused(cells: pa.Array) -> pa.Array:
        """With an apostrophe before text that a spreadsheet would run as a formula."""
        if not pa.types.is_string(cells.type):
            return cells
        marked = pc.replace_substring_regex(cells, f"({_FORMULA})", r"'\1")
        return pc.if_else(pc.match_substring_regex(cells, _SIGNED_NUMBER), cells, marked)

    names = defused(pa.array(list(columns))).to_pylist()
    table = pa.table([defused(pa.array(column)) for column in columns.values()], names)
    pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(delimiter=separator))


def _write_parquet(columns: dict[str, Array], file: IO[bytes]) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pa.table(columns), file)


def _write_workbook(columns: dict[str, Array], file: IO[bytes]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if len(next(iter(columns.values()))) > _WORKBOOK_ROWS:
        raise ConfigurationError(f"A sheet holds {_WORKBOOK_ROWS:,} rows. Write .csv or .parquet.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        text.data_type = "s"  # openpyxl takes text that starts with = for a formula
        return text

    for row in (columns, *zip(*(column.tolist() for column in columns.values()), strict=True)):
        sheet.append([cell(value) for value in row])
    book.save(file)
