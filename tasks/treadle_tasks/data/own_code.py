"""Loading a class that params.yaml or a checkpoint names by its import path."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any, TypeVar

from treadle import DataModule, Module
from treadle.errors import ConfigurationError
from treadle_tasks.data.formats import Json
from treadle_tasks.errors import suggest
from treadle_tasks.layout import CODE_ROOTS

T = TypeVar("T")

FILES = "files"
"""The folder within prepared data that a DataModule gets as its `data_dir`."""

_PASSED = {
    "data_dir": "data.source",
    "batch_size": "trainer.batch_size",
    "split_seed": "split.seed",
}


def datamodule(
    options: Json, data_dir: Path, batch_size: int = 32, split_seed: int = 0
) -> DataModule:
    """The DataModule that the section `data` names. With a `data_dir` it counts as prepared."""
    offered = {"data_dir": str(data_dir), "batch_size": batch_size, "split_seed": split_seed}
    for name, place in _PASSED.items():
        if name in options["args"]:
            raise ConfigurationError(f"Treadle passes {name} itself: set {place}, not data.args.")
    data = build(options["datamodule"], DataModule, options["args"], offered)
    data.has_prepared_data = takes(type(data), "data_dir")
    return data


def takes(cls: type, argument: str) -> bool:
    """Whether a constructor names this argument."""
    return argument in inspect.signature(cls).parameters


def overrides(instance: Module | DataModule, hook: str) -> bool:
    """Whether the user's class has this hook of its own."""
    base = Module if isinstance(instance, Module) else DataModule
    return getattr(type(instance), hook, None) not in (None, getattr(base, hook, None))


def build(path: str, base: type[T], arguments: Json, offered: Json) -> T:
    """An instance of the class at `path`. Of `offered`, it gets what its constructor names."""
    cls = _find(path)
    # A checkpoint from elsewhere must not be able to call just anything.
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise ConfigurationError(
            f"{path} is not a subclass of treadle.{base.__name__}. For code written for "
            "Lightning, change its import to `import treadle as L`."
        )
    signature = inspect.signature(cls)
    given = {name: value for name, value in offered.items() if takes(cls, name)}
    try:
        signature.bind(**given | arguments)
    except TypeError as error:
        raise ConfigurationError(
            f"The args in params.yaml do not fit {cls.__name__}{signature}: {error}."
        ) from None
    return cls(**given | arguments)


def _find(path: str) -> Any:
    module_name, _, name = path.rpartition(".")
    roots = [str(root.resolve()) for root in CODE_ROOTS]
    sys.path[:0] = [root for root in roots if root not in sys.path]
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigurationError(
            f"Cannot import {path}: there is no {module_name.replace('.', '/')}.py "
            f"in {Path.cwd()}, and no such package is installed."
        ) from None
    if not hasattr(module, name):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise ConfigurationError(f"{module.__file__} has no {name!r}. {suggest(name, classes)}")
    return getattr(module, name)
