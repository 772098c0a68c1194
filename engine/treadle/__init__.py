"""Treadle's loop engine.

Names load on first use, so that processes which need only `treadle.storage` or `treadle.errors`
do not pay for importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle.version import __version__

if TYPE_CHECKING:
    from treadle.callbacks.base import Callback
    from treadle.datamodule import DataModule, LightningDataModule
    from treadle.module import LightningModule, Module
    from treadle.randomness import seed_everything
    from treadle.trainer import Trainer

__all__ = [
    "Callback",
    "DataModule",
    "LightningDataModule",
    "LightningModule",
    "Module",
    "Trainer",
    "__version__",
    "seed_everything",
]

_HOMES = {
    "Callback": "callbacks.base",
    "DataModule": "datamodule",
    "LightningDataModule": "datamodule",
    "LightningModule": "module",
    "Module": "module",
    "Trainer": "trainer",
    "seed_everything": "randomness",
}
_SUBPACKAGES = {"callbacks", "checkpoint", "data", "loggers", "profilers", "solver", "utilities"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f"treadle.{_HOMES[name]}"), name)
        if name in _SUBPACKAGES:
            return import_module(f"treadle.{name}")
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBPACKAGES})
