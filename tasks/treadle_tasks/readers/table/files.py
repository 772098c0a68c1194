"""Opening a table's file by its ending."""

import csv
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
from python_calamine import CalamineError

from treadle_tasks.errors import DataError
from treadle_tasks.params import Data
from treadle_tasks.readers.table import delimited, workbooks
from treadle_tasks.readers.table.sheets import Sheet, make_sheet

_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *_PARQUET, *_WORKBOOKS)
_UNREADABLE = (OSError, ValueError, LookupError, csv.Error, zlib.error, CalamineError)


def read(path: Path, wanted: Collection[str], options: Data) -> Sheet:
    """Read a file whose header has the `wanted` column keys, which is how the header is found."""
    try:
        if path.suffix.lower() in _PARQUET:
            return _read_parquet(path)
        if path.suffix.lower() in _WORKBOOKS:
            return workbooks.read(path, wanted, options.sheet)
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
    names, columns, rows = table.column_names, table.columns, np.arange(1, len(table) + 1)
    del table  # so that each column is freed once it has been tidied
    return make_sheet(path, names, columns, rows)
