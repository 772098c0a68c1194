"""The stage `prepare_data`: from the source to a few memory-mappable files."""

from pathlib import Path

from treadle import storage
from treadle_tasks import layout, readers
from treadle_tasks.data import write_json
from treadle_tasks.stages.runner import Job


def run(job: Job) -> None:
    """Write data/prepared."""
    data = job.params.data
    source = None
    if data.source:
        source = layout.SOURCE_COPY if storage.is_remote(data.source) else Path(data.source)
    prepared = readers.for_recipe(data.recipe).prepare(source, data, job.output(layout.PREPARED))
    write_json(prepared.folder / "options.json", job.params.record("data"))
