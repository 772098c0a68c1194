"""Where an unfinished fit keeps its state."""

import hashlib
import json
from pathlib import Path
from typing import Any

from treadle import Callback
from treadle.version import __version__
from treadle_tasks import dependencies, layout
from treadle_tasks.stages.runner import Job, check_before_saving


class Guard(Callback):
    """Lets no state be written once an input has changed, so not even a kill leaves any behind."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Rank 0 stays in this process, and the others have no use for the job.

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Fail the stage instead."""
        if trainer.is_global_zero:
            check_before_saving(self._job)


def folder_for(job: Job, device: str) -> Path:
    """A folder named after all that shapes the weights, so that only an equal fit resumes there.

    The project's place does not count, so the folder can be taken to another machine.
    """
    sections = [job.params.record(name) for name in dependencies.SECTIONS[job.stage]]
    settings = [__version__, sections, job.params.ranks, device, job.inputs.fingerprint()]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    return layout.RESUME / digest.hexdigest()[:20]
