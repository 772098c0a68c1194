"""Bring what DVC tracks in step with the parameters, the source and the installed version."""

import contextlib
from pathlib import Path

from treadle import storage
from treadle.version import __version__
from treadle_tasks import dependencies, layout, params, yaml_editing
from treadle_tasks.dependencies import ADDED, pinned_source
from treadle_tasks.errors import DataError
from treadle_tasks.params import Params

_SOURCES = (dependencies.SOURCE_VARIABLE, layout.SOURCE_COPY.as_posix())


def refresh(root: Path = Path()) -> list[str]:
    """Pin an S3 source as it is now and update the stages' dependencies. Returns what changed."""
    root = root.resolve()
    settings = params.load(root)
    return [
        *_pin_version(root),
        *_pin_source(root, settings.data.source),
        *_declare_dependencies(root, settings),
    ]


def _pin_version(root: Path) -> list[str]:
    pin = root / layout.VERSION_PIN
    if not pin.exists() or (old := pin.read_text().strip()) == __version__:
        return []
    storage.write_bytes(pin, f"{__version__}\n".encode())
    return [f"Treadle {__version__} replaces {old} in {layout.VERSION_PIN}."]


def _pin_source(root: Path, source: str | None) -> list[str]:
    pin, copy, pinned = root / layout.SOURCE_PIN, root / layout.SOURCE_COPY, pinned_source(root)
    url = source.rstrip("/") if source and storage.is_remote(source) else None
    if url is None:
        if pinned is None or (source and (root / source).is_relative_to(copy)):
            return []
        _drop_pin(root)
        return [f"{pinned} is no longer pinned."]
    if not storage.exists(url):
        raise DataError(f"There is nothing at {url}. Check data.source in {layout.PARAMS}.")
    if pinned is None and (pin.exists() or copy.exists()):
        raise DataError(f"An S3 source is kept in {copy}, which is in use. Move that away first.")

    from treadle_tasks.integrity.cache import opened

    before = pin.read_bytes() if pinned else None
    try:
        with contextlib.chdir(root), opened() as cache:
            if pinned == url:
                cache.repo.update([str(layout.SOURCE_PIN)])
            else:
                _drop_pin(root)
                pin.parent.mkdir(exist_ok=True)
                cache.repo.imp_url(url, out=str(layout.SOURCE_COPY))
    except Exception as error:  # DVC lets those of s3fs and botocore through
        if pinned != url:
            _drop_pin(root)  # a partial copy would block the next try
        raise DataError(f"Cannot pin {url}: {error.__cause__ or error}") from error
    return [] if pin.read_bytes() == before else [f"Pinned {url} in {layout.SOURCE_PIN}."]


def _drop_pin(root: Path) -> None:
    copy = root / layout.SOURCE_COPY
    (storage.remove_tree if copy.is_dir() else storage.remove)(copy)
    storage.remove(root / layout.SOURCE_PIN)


def _declare_dependencies(root: Path, settings: Params) -> list[str]:
    """Add what a stage now reads, and drop what it no longer can. Users' own entries stay."""
    document = dependencies.read_pipeline(root, yaml_editing.editor())
    notes = []
    for stage in layout.STAGES:
        entry = document["stages"][stage]
        declared, added = entry.setdefault("deps", []), entry.get("meta", {}).get(ADDED, [])
        needed = dependencies.files(stage, settings, root)
        for path in [path for path in declared if path not in needed]:
            if path in added or (path in _SOURCES and stage == "prepare_data"):
                declared.remove(path)
                notes.append(f"The stage {stage} no longer depends on {path}.")
        new = [path for path in dict.fromkeys(needed) if path not in declared]
        declared.extend(new)
        notes += [f"The stage {stage} now depends on {path}." for path in new]
        named = dependencies.named_files(stage, settings, root)
        if (ours := [path for path in named if path in added or path in new]) != added:
            entry.setdefault("meta", {})[ADDED] = ours
    if notes:
        yaml_editing.save(document, root / layout.PIPELINE)
    return notes
