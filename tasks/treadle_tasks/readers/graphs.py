"""Point clouds in .npz files: positions `pos`, node features `x` if any, and node targets `y`."""

import warnings
import zipfile
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from treadle.solver import KNNGraph
from treadle_tasks.data import Array, Json, Prepared
from treadle_tasks.data.hashing import hash_bytes
from treadle_tasks.errors import DataError, listing
from treadle_tasks.params import Data
from treadle_tasks.readers.sources import Progress, Source, count_rows, finish, roles_of_files

_MAX_INFERRED_CLASSES = 50


def prepare(source: Path | None, options: Data, folder: Path) -> Prepared:
    """Join each point to its nearest ones, once."""
    assert source is not None
    manifest, files, arrays = _read(source, options.neighbours, {}, labelled=True)
    targets = arrays["targets"]
    values = np.unique(targets) if targets.shape[1] == 1 else None
    is_whole = targets.dtype.kind != "f"
    looks_like_classes = is_whole and values is not None and len(values) <= _MAX_INFERRED_CLASSES
    if options.task == "classification" or (options.task == "auto" and looks_like_classes):
        if values is None or len(values) < 2 or (values % 1).any():
            raise DataError(f"In {source}, `y` should be one whole number a node, of two or more.")
        arrays["targets"] = np.searchsorted(values, targets[:, 0])
        manifest |= {"task": "classification", "classes": [str(int(value)) for value in values]}
    else:
        arrays["targets"] = targets.astype(np.float64)
        manifest |= {"task": "regression", "classes": []}
    prepared = finish(folder, manifest, files, **arrays)
    print(f"Prepared {len(prepared):,} graphs of {len(targets):,} nodes for {manifest['task']}.")
    return prepared


def prepare_inputs(source: Path, options: Data, preprocessing: Json, folder: Path) -> Prepared:
    """Build graphs as those that a model was trained on."""
    dimensions = preprocessing["dimensions"]
    widths = {"pos": dimensions, "x": len(preprocessing["inputs"]["mean"]) - dimensions}
    manifest, files, arrays = _read(source, preprocessing["neighbours"], widths, labelled=False)
    return finish(folder, manifest, files, **arrays)


def _read(
    path: Path, neighbours: int, widths: dict[str, int], *, labelled: bool
) -> tuple[Json, list[str], dict[str, Array]]:
    source = Source(path)
    files = source.select([".npz"], "point clouds")
    progress = Progress("Building graphs from files", len(files))
    parts: dict[str, list[Array]] = defaultdict(list)
    counts = []
    for name in files:
        clouds = _load(source.root / name, labelled=labelled)
        for key, array in clouds.items():
            if widths.setdefault(key, array.shape[2]) != array.shape[2]:
                raise DataError(
                    f"{source.root / name}: `{key}` has {array.shape[2]} columns, and "
                    f"{'earlier files have' if labelled else 'the model takes'} {widths[key]}."
                )
        count, nodes, _ = clouds["pos"].shape
        if nodes < neighbours:
            raise DataError(
                f"{source.root / name} has {nodes} points a cloud, fewer than data.neighbours "
                f"({neighbours}). Lower that, or remove the file."
            )
        counts.append(count)
        for at in range(count):
            for key, array in _graph(clouds["pos"][at], clouds["x"][at], neighbours).items():
                parts[key].append(array)
            if labelled:
                parts["targets"].append(clouds["y"][at])
        progress.advance()
    offsets = np.cumsum([0, *map(len, parts["inputs"])])
    arrays = {key: np.concatenate(parts.pop(key)) for key in list(parts)} | count_rows(counts)
    arrays["row"][np.array(counts)[arrays["file"]] == 1] = 0
    arrays |= {"offsets": offsets, "role": roles_of_files(files)[arrays["file"]]}
    return {"recipe": "graphs", "dimensions": widths["pos"]}, files, arrays


def _graph(pos: Array, x: Array, neighbours: int) -> dict[str, Array]:
    inputs = np.concatenate([pos, x], axis=1, dtype=np.float64) + 0.0  # no -0.0
    points = torch.from_numpy(inputs[:, : pos.shape[1]])
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # from PyG's import
        graph = KNNGraph(pos=points, neighbours=neighbours, edge_attr=True)
    return {
        "inputs": inputs,
        "neighbours": graph.edge_index[1].view(len(pos), neighbours).numpy().astype(np.int32),
        "edge_lengths": np.linalg.norm(graph.edge_attr.numpy(), axis=1).mean(keepdims=True),
        "identity": np.array([hash_bytes(inputs.tobytes())], np.uint64),
    }


def _load(path: Path, *, labelled: bool) -> dict[str, Array]:
    """A file's arrays, each as (clouds, nodes, columns)."""
    needed = ("pos", "y") if labelled else ("pos",)
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            names = {name.lower(): name for name in file.files}
            found = {key: file[names[key]] for key in (*needed, "x") if key in names}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"{path} is truncated, or is not plain arrays of numbers ({error}). "
            "Write it with numpy.savez, one file for each size of cloud."
        ) from None
    if absent := [key for key in needed if key not in found]:
        raise DataError(f"{path} has no array `{absent[0]}`, only {listing(list(names))}.")
    if "x" not in found and (others := sorted(names.keys() - {"pos", "y"})):
        print(f"{path} has no features `x`. Passed over: {listing(others)}.")
    if found["pos"].ndim not in (2, 3) or 0 in found["pos"].shape:
        raise DataError(
            f"{path}: `pos` has the shape {found['pos'].shape}. "
            "It should be (nodes, axes), or (clouds, nodes, axes)."
        )
    shape = found["pos"].shape
    leading = shape[:-1]
    found.setdefault("x", np.zeros((*leading, 0)))
    for key, array in found.items():
        if array.dtype.kind not in "biuf":
            raise DataError(f"{path}: `{key}` holds {array.dtype}, and should hold numbers.")
        if leading not in (array.shape, array.shape[:-1]):
            raise DataError(
                f"{path}: `{key}` has the shape {array.shape}, and `pos` {shape}. "
                "Give one row of each for every node."
            )
        array = array[..., None] if array.shape == leading else array
        found[key] = array = array[None] if array.ndim == 2 else array
        if len(broken := np.argwhere(~np.isfinite(array))):
            cloud = f"cloud {broken[0][0]}, " if len(array) > 1 else ""
            raise DataError(
                f"{path}, {cloud}node {broken[0][1]}: `{key}` is not finite. Repair or remove it."
            )
    return found
