"""Tables: CSV, TSV, Parquet or Excel, as one file or a folder of them."""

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

_MAX_CLASSES = 1000
_MAX_INFERRED_CLASSES = 10
_CHUNK_CELLS = 1 << 20


def prepare(source: Path | None, options: Data, folder: Path) -> Prepared:
    """Give every column a kind, and store every cell as a number."""
    assert source is not None and options.target is not None
    table = _Table(source, {column_key(options.target): options.target}, options)
    target = column_key(options.target)
    forced = {column_key(name): kind for name, kind in options.columns.items()}
    known = {key: name for sheet in table.sheets for key, name in sheet.names.items()}
    for name in options.columns:
        if column_key(name) not in known and options.columns[name] != "ignore":
            raise DataError(
                f"data.columns names {name!r}, and {source} has no such column. "
                f"{suggest(name, known.values())}"
            )
    used = {key: name for key, name in known.items() if forced.get(key) != "ignore"}
    if target not in used or len(used) < 2:
        raise DataError(f"{source} needs its target and another column, and neither ignored.")
    table.require(used, "Other files have it. Add it, or set its kind to ignore in data.columns.")

    columns = {key: Column(table.sheets, key) for key in used}
    progress = Progress("Examining columns", len(columns))
    kinds = {}
    for key, column in columns.items():
        is_value = key == target and options.task == "regression"
        kinds[key] = "number" if is_value else forced.get(key) or column.infer_kind()
        progress.advance()
    if kinds[target] == "date":
        raise DataError(f"The target {options.target!r} holds dates. Predict a number of days.")
    label = columns[target]
    if kinds[target] == "category":
        del columns[target]
    cells, described = table.convert(columns, kinds, {}, target)
    described.pop(target, None)
    targets, classes = _targets(label, cells.pop(target, None), options, target in forced)

    is_labelled = ~np.isnan(targets)
    if not is_labelled.all():
        if not options.drop_unlabelled or not is_labelled.any():
            raise label.fault(
                int(is_labelled.argmin()),
                "but it is the target. Fill it in, or set data.drop_unlabelled to leave out "
                "such rows.",
            )
        print(f"Left out {(~is_labelled).sum():,} rows that have no {label.name!r}.")
    task = "classification" if classes else "regression"
    manifest = {"task": task, "target": label.name, "classes": classes}
    targets = targets[is_labelled].astype(np.int64) if classes else targets[is_labelled, None]
    prepared = table.write(folder, manifest, cells, described, is_labelled, targets=targets)
    print(f"Prepared {len(prepared):,} rows for the {task} of {label.name!r}.")
    for kind in ("number", "category", "date"):
        if names := [column["name"] for column in described.values() if column["kind"] == kind]:
            print(f"  {kind}: {listing(names)}")
    return prepared


def prepare_inputs(source: Path, options: Data, preprocessing: Json, folder: Path) -> Prepared:
    """Read a model's input columns as the kinds that it learnt; others are not needed."""
    learnt = {column_key(column["name"]): column for column in preprocessing["columns"]}
    table = _Table(source, {key: column["name"] for key, column in learnt.items()}, options)
    cells, described = table.convert(
        {key: Column(table.sheets, key) for key in learnt},
        {key: column["kind"] for key, column in learnt.items()},
        learnt,
    )
    for key, column in learnt.items():
        if column.get("categories"):
            is_known = np.isin(cells[key], list(column["categories"].values())) | np.isnan(
                cells[key]
            )
            if unseen := int((~is_known).sum()):
                print(
                    f"In {column['name']!r}, {unseen:,} of {len(is_known):,} rows have a category "
                    "that the model has not learnt; it goes by their other columns."
                )
    return table.write(folder, {}, cells, described, np.ones(table.size, bool))


class _Table:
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


def _targets(
    column: Column, values: Array | None, options: Data, is_forced: bool
) -> tuple[Array, list[str]]:
    """Values or class numbers, NaN where there is none, and the class names."""
    if values is None:
        targets, classes = column.classes(literal=is_forced)
    else:
        distinct = np.unique(values[~np.isnan(values)])
        is_few = len(distinct) <= min(_MAX_INFERRED_CLASSES, len(values) // 5)
        looks_like_classes = is_few and (distinct % 1 == 0).all() and not is_forced
        if options.task == "regression" or (options.task == "auto" and not looks_like_classes):
            return values, []
        targets = np.where(np.isnan(values), np.nan, np.searchsorted(distinct, values))
        classes = [f"{value:.15g}" for value in distinct[: _MAX_CLASSES + 1] + 0.0]
    if len(classes) == 1:
        raise DataError(f"The target {column.name!r} is always {classes[0]!r}: nothing to learn.")
    if len(classes) > _MAX_CLASSES:
        raise DataError(
            f"The target {column.name!r} has more than {_MAX_CLASSES:,} classes, which is the "
            "limit. Check data.target, or set data.task to regression."
        )
    return targets, classes
