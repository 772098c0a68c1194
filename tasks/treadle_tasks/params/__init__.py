"""params.yaml, typed and checked before any work starts."""

from treadle_tasks.params.loading import load, parse_overrides, write_overrides
from treadle_tasks.params.schema import (
    ColumnKind,
    Data,
    Model,
    Optimizer,
    Params,
    Promotion,
    RecipeName,
    Resources,
    Split,
    Training,
)

__all__ = [
    "ColumnKind",
    "Data",
    "Model",
    "Optimizer",
    "Params",
    "Promotion",
    "RecipeName",
    "Resources",
    "Split",
    "Training",
    "load",
    "parse_overrides",
    "write_overrides",
]
