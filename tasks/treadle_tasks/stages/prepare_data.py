"""The stage `prepare_data`: from the source to a few memory-mappable files."""

import os
from pathlib import Path

from treadle import storage
from treadle_tasks import layout, readers
from treadle_tasks.data import Prepared, write_json
from treadle_tasks.errors import DataError, listing
from treadle_tasks.stages.runner import Job


def run(job: Job) -> None:
    """Write data/prepared."""
    data = job.params.data
    source = local_source(data.source, job.staging) if data.source else None
    prepared = readers.for_recipe(data.recipe).prepare(source, data, job.output(layout.PREPARED))
    if source is not None and not data.torchvision:
        _refuse_ignored(job, source, prepared)
    write_json(prepared.folder / "options.json", job.params.record("data"))


def _refuse_ignored(job: Job, source: Path, prepared: Prepared) -> None:
    top = Path(os.path.abspath(source))  # noqa: PTH100  As DVC has it, with links left alone.
    paths = (Path(path) for path in job.inputs.ignored())
    names = {path.relative_to(top).as_posix() for path in paths if path.is_relative_to(top)}
    if names and job.params.data.recipe == "custom":
        names &= {entry.name for entry in storage.walk(prepared.folder / "files")}
    elif names:
        names &= set(prepared.files)
    if names:
        raise DataError(
            f"The source has {listing(sorted(names), 5)}, which .dvcignore hides, so changes there "
            "would go unnoticed. Move that out of the source, or remove the pattern."
        )


def local_source(source: str, scratch: Path) -> Path:
    """Where `data.source` is on this machine."""
    if not storage.is_remote(source):
        return Path(source)
    if layout.SOURCE_COPY.is_dir():
        return layout.SOURCE_COPY
    # The copy of a single object has lost its name, whose ending tells its format.
    named = scratch / Path(source).name
    named.symlink_to(layout.SOURCE_COPY.resolve())
    return named
