"""Creating a project, and keeping its pipeline files in step with its parameters."""

from treadle_tasks.project.creation import create
from treadle_tasks.project.refreshing import refresh

__all__ = ["create", "refresh"]
