"""Layers that hooks freeze or thaw during a fit, which a resumed fit must find the same way."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from treadle.checkpoint.weights import plain_key


class ModeChanges:
    """Only changes are kept, so that a user may still freeze other layers before resuming."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._at_start: dict[str, bool] | None = None
        self.fixed: dict[str, bool] | None = None
        """The changes to report, while the live flags are not those of training."""

    def begin(self) -> None:
        self._at_start, changes, self.fixed = self._flags(), self.fixed or {}, None
        for name, part in self._module.named_modules():
            part.training = changes.get(f"{plain_key(name)}:training", part.training)
        for name, parameter in self._module.named_parameters():
            if (key := f"{plain_key(name)}:requires_grad") in changes:
                parameter.requires_grad_(changes[key])

    def changes(self) -> dict[str, bool]:
        if self.fixed is not None or self._at_start is None:
            return self.fixed or {}
        return {key: on for key, on in self._flags().items() if on != self._at_start.get(key, on)}

    @contextmanager
    def held(self) -> Iterator[None]:
        self.fixed = self.changes()
        try:
            yield
        finally:
            self.fixed = None

    def _flags(self) -> dict[str, bool]:
        modules, parameters = self._module.named_modules(), self._module.named_parameters()
        return {
            **{f"{plain_key(name)}:training": part.training for name, part in modules},
            **{f"{plain_key(name)}:requires_grad": p.requires_grad for name, p in parameters},
        }
