"""Layers that hooks freeze or thaw during a fit, which a resumed fit must find the same way."""

from torch import nn

from treadle.checkpoint.weights import plain_key


class ModeChanges:
    """Only changes are kept, so that a user may still freeze other layers before resuming."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._at_start: dict[str, bool] | None = None
        self.restored: dict[str, bool] = {}
        """The changes in the checkpoint, to be made again when training begins."""

    def begin(self) -> None:
        self._at_start = self._flags()
        for name, part in self._module.named_modules():
            part.training = self.restored.get(f"{plain_key(name)}:training", part.training)
        for name, parameter in self._module.named_parameters():
            if (key := f"{plain_key(name)}:requires_grad") in self.restored:
                parameter.requires_grad_(self.restored[key])

    def changes(self) -> dict[str, bool]:
        if self._at_start is None:
            return self.restored
        return {key: on for key, on in self._flags().items() if on != self._at_start.get(key, on)}

    def _flags(self) -> dict[str, bool]:
        flags = {}
        for path, part in self._module.named_modules():
            path = plain_key(path)
            flags[f"{path}:training"] = part.training
            for name, parameter in part._parameters.items():
                if parameter is not None:
                    key = f"{path}.{name}" if path else name
                    flags[f"{key}:requires_grad"] = parameter.requires_grad
        return flags
