"""The stage `setup`: the splits, and statistics taken from the training split alone."""

from treadle_tasks import layout, splitting
from treadle_tasks.data import Prepared
from treadle_tasks.stages.runner import Job


def run(job: Job) -> None:
    """Write data/splits."""
    splitting.write(Prepared(layout.PREPARED), job.params.split, job.output(layout.SPLITS))
