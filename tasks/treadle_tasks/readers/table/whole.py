"""All of a source's files as one table: read, converted and stored."""

import re
from pathlib import Path

import numpy as np

from treadle_tasks.data import Array, ArrayWriter, Json, Prepared
from treadle_tasks.data.columns import column_key
from treadle_tasks.errors import DataError, listing, suggest
from treadle_tasks.params import Data
from treadle_tasks.readers.sources import Progress, Source, finish, roles_of_files
from treadle_tasks.readers.table import files
from treadle_tasks.readers.table.columns import Column
from treadle_tasks.readers.table.numbers import read_numbers
from treadle_tasks.readers.table.sheets import Sheet

_CHUNK_CELLS = 1 << 20


class Table:
    """All files of a source."""

    def __init__(self, path: Path, wanted: dict[str, str], options: Data) -> None:
        source = Source(path)
        is_text_file = path.is_file() and path.suffix.lower() in ("", ".txt", ".dat", ".data")
        self._files = source.names if is_text_file else source.select(files.ENDINGS, "tables")
        self._options = options
        progress = Progress("Reading files", len(self._files))
        self.sheets: list[Sheet] = []
        for name in self._files:
            self.sheets.append(files.read(source.root / name, wanted, options))
            progress.advance()
        self.require(wanted, None)
        partitions = {key for name in self._files for key in re.findall(r"([^/=]+)=[^/]*/", name)}
        if lost := sorted(key for key in partitions if column_key(key) not in self.sheets[0].names):
            print(f"Not used, as only the folders' names have them: {listing(lost)}.")
        self.size = sum(len(sheet.rows) for sheet in self.sheets)
        if not self.size:
            raise DataError(f"{path} has a header and no rows.")

    def require(self, wanted: dict[str, str], remedy: str | None) -> None:
        """Make sure that every file has these columns."""
        for sheet in self.sheets:
            for key, name in wanted.items():
                if key not in sheet.names:
                    advice = remedy or suggest(name, sheet.names.values())
                    raise DataError(f"{sheet.path} has no column {name!r}. {advice}")

    def convert(
        self,
        columns: dict[str, Column],
        kinds: dict[str, str],
        learnt: Json,
        target: str | None = None,
    ) -> tuple[dict[str, Array], dict[str, Json]]:
        """Each column's cells and description. `learnt` has a model's own descriptions, if any."""
        cells = self._numbers([column for key, column in columns.items() if kinds[key] == "number"])
        described = {}
        progress = Progress("Converting columns", len(columns))
        for key, column in columns.items():
            known = learnt.get(key, {})
            if kinds[key] == "date":
                cells[key], details = column.dates(self._options.date_order, known.get("order"))
            elif kinds[key] == "category":
                cells[key], details = column.categories()
            else:
                details = column.unit(known.get("unit"))
            described[key] = {"name": column.name, "kind": kinds[key], **details}
            if key != target:  # whose cells an error may yet quote
                column.release()
            progress.advance()
        return cells, described

    def _numbers(self, columns: list[Column]) -> dict[str, Array]:
        by_file = [[column.numbers[at] for column in columns] for at in range(len(self.sheets))]
        by_column = zip(*read_numbers(by_file, self._options.decimal), strict=True)
        return {
            column.key: np.concatenate(parts) if len(parts) > 1 else parts[0]
            for column, parts in zip(columns, by_column, strict=True)
        }

    def write(
        self,
        folder: Path,
        manifest: Json,
        cells: dict[str, Array],
        described: dict[str, Json],
        kept: Array,
        **arrays: Array,
    ) -> Prepared:
        """Store the kept rows, each row's cells together."""
        step = max(1, _CHUNK_CELLS // len(described))
        with ArrayWriter(folder / "inputs.npy", float, (int(kept.sum()), len(described))) as inputs:
            for start in range(0, self.size, step):
                part = slice(start, start + step)
                inputs.append(np.stack([cells[key][part] for key in described], 1)[kept[part]])
        sizes = [len(sheet.rows) for sheet in self.sheets]
        file = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[kept]
        row = np.concatenate([sheet.rows for sheet in self.sheets]).astype(np.int32)[kept]
        role = roles_of_files(self._files)[file]
        manifest = {"recipe": "table", **manifest, "columns": list(described.values())}
        return finish(folder, manifest, self._files, file=file, row=row, role=role, **arrays)
