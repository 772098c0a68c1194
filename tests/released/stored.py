"""The archives that make.py wrote, for each release."""

import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CHECKPOINTS = "checkpoints"


def archives():
    return sorted(HERE.glob("*/*.tar.xz"))


def name_of(archive):
    return archive.name.removesuffix(".tar.xz")


def projects(*, only=None, quick=None):
    """Stored projects as parameters. With `quick`, those that it does not name are soaks."""
    chosen = []
    for archive in archives():
        name = name_of(archive)
        if name != CHECKPOINTS and (only is None or name in only):
            label = f"{archive.parent.name}-{name}"
            is_quick = quick is None or name in quick or label in quick
            chosen.append(
                pytest.param(archive, id=label, marks=() if is_quick else pytest.mark.soak)
            )
    return chosen


def unpack(archive, folder):
    """Returns the project's folder."""
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return folder / name_of(archive)
