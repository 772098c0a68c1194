"""Noticing what a user's code writes outside `data_dir`, at the paths that it names."""

import ast
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle import storage
from treadle_tasks import dependencies, layout
from treadle_tasks.data.formats import Json


@contextmanager
def watching(options: Json, but: Path) -> Iterator[list[str]]:
    """A list that, after the block, names the paths at which it has written, `but` for one folder.

    Watching the whole project would blame the code for whatever else goes on there.
    """
    code = dependencies.own_code([options["datamodule"].rpartition(".")[0]], Path())
    texts = {*_texts(options["args"]), *(text for name in code for text in _constants(name))}
    beside = {Path(), *(Path(name).parent for name in code)}
    paths = {os.path.normpath(top / text) for top in beside for text in texts if _is_path(text)}
    before = {path: _state(Path(path), but) for path in paths}
    written: list[str] = []
    yield written
    written += sorted(path for path in paths if _state(Path(path), but) != before[path])


def _constants(name: str) -> list[str]:
    nodes = ast.walk(ast.parse(Path(name).read_bytes()))
    return [one.value for one in nodes if isinstance(one, ast.Constant) and type(one.value) is str]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_path(text: str) -> bool:
    return bool(text.strip("./")) and len(text) < 200 and text.isprintable()


def _state(path: Path, but: Path) -> object:
    with suppress(OSError):
        if path.is_file():
            return path.stat().st_size, path.stat().st_mtime_ns
        is_ours = but.resolve().is_relative_to(path.resolve()) or path == layout.WORK
        if path.is_dir() and not (is_ours or path.is_absolute() or ".." in path.parts):
            return [one for one in storage.walk(path) if "__pycache__" not in one.name] or None
    return None
