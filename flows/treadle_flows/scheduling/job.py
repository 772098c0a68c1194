"""What a sender tells a worker about one stage."""

from typing import Any
from uuid import UUID

from pydantic import BaseModel

REJECTED = "Rejected"
"""The name of the failed state of a run that its worker can never carry out."""
DAMAGED = "Damaged"
"""That of a run whose inputs were damaged or missing in the remote."""


class Job(BaseModel):
    """One node's part in one attempt at a stage. It is stored on the server: no credentials."""

    id: str
    """Shared by the nodes of an attempt."""
    sender: UUID
    stage: str
    fingerprint: str
    """Of the stage's inputs, as the sender sees them."""
    store: str
    remote: dict[str, Any]
    folder: str
    """In the store: holds the inputs, and takes the result."""
    accelerator: str
    devices: int
    nodes: int
    node: int = 0

    @property
    def inputs(self) -> str:
        """The archive of the project's files."""
        return f"{self.folder}/inputs.tar.gz"

    @property
    def result(self) -> str:
        """The stage's lock entry, written last."""
        return f"{self.folder}/result.json"

    @property
    def uncached_outputs(self) -> str:
        """The archive of outputs that DVC does not push."""
        return f"{self.folder}/outputs.tar.gz"
