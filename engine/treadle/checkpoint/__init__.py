"""Checkpoint files: plain data, written atomically behind the loop, and never unpickled."""

from treadle.checkpoint.files import FORMAT_VERSION, load, save
from treadle.checkpoint.weights import restore_datamodule, restore_module

__all__ = ["FORMAT_VERSION", "load", "restore_datamodule", "restore_module", "save"]
