"""Where an unfinished fit keeps its state."""

import hashlib
import json
from pathlib import Path

from treadle.version import __version__
from treadle_tasks import dependencies, layout
from treadle_tasks.stages.runner import Job


def folder_for(job: Job, device: str) -> Path:
    """A folder named after all that shapes the weights, so that only an equal fit resumes there.

    The project's place does not count, so the folder can be taken to another machine.
    """
    sections = [job.params.record(name) for name in dependencies.SECTIONS[job.stage]]
    settings = [__version__, sections, job.params.ranks, device, job.inputs.fingerprint()]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    return layout.RESUME / digest.hexdigest()[:20]
