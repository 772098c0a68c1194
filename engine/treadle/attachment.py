"""The link from a module or data module back to its trainer."""

import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.trainer import Trainer


class Attached:
    """Gives a `trainer` attribute that keeps nothing alive, and is neither copied nor pickled."""

    _trainer_reference: "weakref.ref[Trainer] | None" = None

    @property
    def trainer(self) -> Any:
        """The trainer that last ran this object, while anyone holds it; else `None`."""
        return self._trainer_reference and self._trainer_reference()

    @trainer.setter
    def trainer(self, trainer: "Trainer | None") -> None:
        self._trainer_reference = None if trainer is None else weakref.ref(trainer)

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__() or {}
        return {key: state[key] for key in state if key not in ("_trainer_reference", "_run")}
