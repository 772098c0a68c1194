"""What has changed among a stage's inputs."""

from typing import NamedTuple

from treadle_tasks.errors import StageError, listing

DRIVEN = "TREADLE_DRIVEN"
"""Set for stages whose DVC is Treadle's own process, which checks their inputs itself."""


class Changes(NamedTuple):
    """Files by their paths, and parameters by their file and key."""

    files: list[str]
    values: list[tuple[str, str]]

    def __str__(self) -> str:
        values = [f"the section `{key}` of {file}" for file, key in self.values]
        return listing([*self.files, *dict.fromkeys(values)], 5)

    def refuse(self, stage: str) -> None:
        """DVC hashes a stage's inputs after it has run, so any change would falsify the lock."""
        if any(self):
            raise StageError(
                f"The inputs of {stage} changed while it ran: {self}. "
                "Its result is not recorded; run it again."
            )
