"""The stage `prepare_data`: from the source to a few memory-mappable files."""

from pathlib import Path

from treadle import storage
from treadle_tasks import layout, readers
from treadle_tasks.data import write_json
from treadle_tasks.stages.runner import Job


def run(job: Job) -> None:
    """Write data/prepared."""
    data = job.params.data
    source = local_source(data.source, job.staging) if data.source else None
    prepared = readers.for_recipe(data.recipe).prepare(source, data, job.output(layout.PREPARED))
    write_json(prepared.folder / "options.json", job.params.record("data"))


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
