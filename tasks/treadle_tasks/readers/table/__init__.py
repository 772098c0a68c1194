"""Tables: CSV, TSV, Parquet or Excel, as one file or a folder of them."""

from pathlib import Path

import numpy as np

from treadle_tasks.data import Array, Json, Prepared
from treadle_tasks.data.columns import column_key
from treadle_tasks.errors import DataError, listing, suggest
from treadle_tasks.params import Data
from treadle_tasks.readers.sources import Progress
from treadle_tasks.readers.table.columns import Column
from treadle_tasks.readers.table.whole import Table

_MAX_CLASSES = 1000
_MAX_INFERRED_CLASSES = 10


def prepare(source: Path | None, options: Data, folder: Path) -> Prepared:
    """Give every column a kind, and store every cell as a number."""
    assert source is not None and options.target is not None
    table = Table(source, {column_key(options.target): options.target}, options)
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
    table = Table(source, {key: column["name"] for key, column in learnt.items()}, options)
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
