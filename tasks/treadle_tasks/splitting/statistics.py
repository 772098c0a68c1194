"""What a model's preprocessing takes from the data: from the training split, and nothing else."""

import numpy as np

from treadle_tasks.data import Array, Json, Prepared, columns
from treadle_tasks.errors import DataError
from treadle_tasks.params import Split

_CHUNK_BYTES = 1 << 24
_MAX_CATEGORIES = 128
_DAY = 86_400.0
_CYCLES = (_DAY, 7 * _DAY, 365.2425 * _DAY)


def preprocessing(prepared: Prepared, train: Array, options: Split) -> Json:
    """The figures that the recipe's model needs in order to take raw inputs."""
    manifest = prepared.manifest
    if manifest["recipe"] == "images":
        return {"shape": list(prepared["inputs"].shape[1:]), **_moments(prepared["inputs"], train)}
    if manifest["recipe"] == "graphs":
        found: Json = {
            "dimensions": manifest["dimensions"],
            "neighbours": prepared["neighbours"].shape[1],
            "edge_length": float(prepared["edge_lengths"][train].mean()) or 1.0,
            "inputs": _moments(prepared["inputs"], prepared.items(train)),
        }
    else:
        inputs = input_columns(prepared, options)
        places = columns.positions(prepared, [column["name"] for column in inputs], "The model")
        found = {"columns": [_encoding(prepared, position, train) for position in places]}
    if manifest["task"] == "regression":
        found["targets"] = _moments(prepared["targets"], prepared.items(train))
    return found


def input_columns(prepared: Prepared, options: Split) -> list[Json]:
    """The columns that a model sees. A group key is not one: its test values are all unseen."""
    group = columns.positions(prepared, [options.group] if options.group else [], "split.group")
    inputs = [column for at, column in enumerate(prepared.manifest["columns"]) if at not in group]
    if not inputs:
        raise DataError("The table has no column to predict from, besides the group.")
    return sorted(inputs, key=lambda column: columns.column_key(column["name"]))


def column_summaries(prepared: Prepared, train: Array) -> list[Json]:
    """Each column's kind and distribution, for comparing one night's table with another's."""
    summaries = []
    for position, column in enumerate(prepared.manifest.get("columns", [])):
        cells = _present(prepared["inputs"][train, position])
        summary = {key: column[key] for key in ("name", "kind", "unit") if key in column}
        summary["missing"] = 1 - len(cells) / len(train)
        if column["kind"] == "category":
            common = _common_categories(column, cells)
            summary["shares"] = {name: count / len(cells) for name, count in common.items()}
        elif len(cells):
            summary |= {"mean": float(cells.mean()), "std": float(cells.std())}
        summaries.append(summary)
    return summaries


def _encoding(prepared: Prepared, position: int, train: Array) -> Json:
    column = prepared.manifest["columns"][position]
    cells = _present(prepared["inputs"][train, position])
    encoding = {key: value for key, value in column.items() if key != "categories"}
    encoding["has_missing"] = len(cells) < len(train)
    if column["kind"] == "category":
        common = sorted(_common_categories(column, cells))
        if not common:
            print(
                f"The column {column['name']!r} has no value twice, so nothing is learnt from it."
            )
        return encoding | {"categories": {name: column["categories"][name] for name in common}}
    if not len(cells):
        cells = np.zeros(1)
    bins = int(np.clip(len(train) // 250, 1, 24))
    low, centre, high = np.quantile(cells, [0.16, 0.5, 0.84])
    encoding |= {
        "centre": float(centre),
        "scale": float(max((high - low) / 2, cells.std() / 2)) or 1.0,
        "edges": np.unique(np.quantile(cells, np.linspace(0, 1, bins + 1))).tolist(),
    }
    if column["kind"] == "date":
        # A cycle says something only if the data has been through it, and not always at one point.
        encoding["cycles"] = [
            cycle for cycle in _CYCLES if np.ptp(cells) >= 0.9 * cycle and np.ptp(cells % cycle) > 0
        ]
    return encoding


def _common_categories(column: Json, cells: Array) -> dict[str, int]:
    """The most frequent categories with their counts. One seen once, like an id, is not learnt."""
    codes, counts = np.unique(cells, return_counts=True)
    named = {code: name for name, code in column["categories"].items()}
    kept = np.isin(codes, list(named)) & (counts > 1)
    codes, counts = codes[kept], counts[kept]
    order = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
    return {named[codes[at]]: int(counts[at]) for at in order}


def _present(cells: Array) -> Array:
    return np.sort(cells[~np.isnan(cells)])


def _moments(values: Array, rows: Array) -> Json:
    """Mean and standard deviation along the last axis, read in chunks."""
    width = values.shape[-1]
    step = max(1, _CHUNK_BYTES // (8 * values[0].size))
    origin = values[rows[0]].reshape(-1, width)[0].astype(np.float64)  # against cancellation
    sums, squares, count = np.zeros(width), np.zeros(width), 0
    for start in range(0, len(rows), step):
        chunk = values[rows[start : start + step]].reshape(-1, width)
        centred = np.subtract(chunk.T, origin[:, None], order="C")
        sums += centred.sum(axis=1)
        squares += np.square(centred, out=centred).sum(axis=1)
        count += len(chunk)
    deviation = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
    return {
        "mean": (origin + sums / count).tolist(),
        "deviation": np.where(deviation > 0, deviation, 1.0).tolist(),
    }
