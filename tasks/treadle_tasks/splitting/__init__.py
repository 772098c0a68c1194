"""Dividing prepared samples into splits that stay put, and describing the training split."""

from pathlib import Path

import numpy as np

from treadle_tasks.data import Array, Json, Prepared, Role, Splits, columns
from treadle_tasks.errors import DataError, listing
from treadle_tasks.params import Split
from treadle_tasks.splitting import assignment, statistics
from treadle_tasks.splitting.stable import stable_split

__all__ = ["stable_split", "write"]


def write(prepared: Prepared, options: Split, folder: Path) -> Splits:
    """Write the splits and their summary into `folder`."""
    manifest = prepared.manifest
    summary: Json = {"recipe": manifest["recipe"], "split": options.model_dump()}
    if manifest["recipe"] == "custom":
        from treadle_tasks.splitting import custom  # imports torch

        return Splits.write(folder, summary | {"sizes": custom.sizes(prepared, options)})

    keys = _keys(prepared, options)
    roles = assignment.assign(prepared["role"], options, **keys)
    rows = {role.name.lower(): np.flatnonzero(roles == role) for role in Role}
    left_out = len(rows.pop("left_out"))
    sizes = {name: len(part) for name, part in rows.items()}
    _check_none_empty(sizes, left_out, options)
    summary |= {
        "task": manifest["task"],
        "target": manifest.get("target"),
        "rows": len(prepared),
        "sizes": sizes,
        "left_out": left_out,
        "classes": _class_counts(prepared, rows),
        "columns": statistics.column_summaries(prepared, rows["train"]),
        "preprocessing": statistics.preprocessing(prepared, rows["train"], options),
    }
    print("Split into " + ", ".join(f"{size:,} {name}" for name, size in sizes.items()) + ".")
    if left_out:
        print(f"Left out {left_out:,} samples whose inputs or group a held-out split also has.")
    keys.pop("time", None)
    return Splits.write(folder, summary, **rows, **keys)


def _keys(prepared: Prepared, options: Split) -> dict[str, Array]:
    """What a sample's split follows from. Its label is never part of it."""
    if prepared.manifest["recipe"] != "table":
        return {"identity": prepared["identity"]}
    inputs = statistics.input_columns(prepared, options)
    keys = {"identity": columns.row_identities(prepared, inputs)}
    for key, name in (("group", options.group), ("time", options.time)):
        if name is None:
            continue
        (position,) = columns.positions(prepared, [name], f"split.{key}")
        column, cells = prepared.manifest["columns"][position], prepared["inputs"][:, position]
        if key == "time" and column["kind"] == "category":
            raise DataError(f"split.time needs dates or numbers, and {name!r} holds categories.")
        if len(empty := np.flatnonzero(np.isnan(cells))):
            raise DataError(
                f"{prepared.origin(empty[0])}: {name!r} is empty, and split.{key} needs it. "
                "Fill it in, or remove the row."
            )
        keys[key] = cells if key == "time" else columns.row_identities(prepared, [column])
    return keys


def _check_none_empty(sizes: dict[str, int], left_out: int, options: Split) -> None:
    for name, size in sizes.items():
        if size == 0 and left_out:
            raise DataError(
                f"The {name} split is empty once {left_out:,} samples are left out whose inputs or "
                "group a held-out split also has. Add inputs that tell the samples apart."
            )
        if size == 0:
            units = "groups" if options.group else "times" if options.time else "distinct samples"
            change = "lower the shares" if name == "train" else f"raise split.{name}"
            raise DataError(
                f"The {name} split is empty: there are too few {units}. "
                f"Add data, {change}, or try another split.seed."
            )


def _class_counts(prepared: Prepared, rows: dict[str, Array]) -> dict[str, int]:
    classes = prepared.manifest["classes"]
    if not classes:
        return {}
    seen = prepared["targets"][prepared.items(rows["train"])]
    trained = np.bincount(seen, minlength=len(classes))
    if untrained := [name for name, count in zip(classes, trained, strict=True) if not count]:
        print(f"No training sample has the class {listing(untrained)}, so it cannot be learnt.")
    counts = np.bincount(prepared["targets"], minlength=len(classes))
    return dict(zip(classes, counts.tolist(), strict=True))
