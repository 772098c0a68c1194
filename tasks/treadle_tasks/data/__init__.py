"""The formats of data/prepared and data/splits. Only `own_code` imports torch."""

from treadle_tasks.data.formats import (
    Array,
    ArrayWriter,
    Json,
    Prepared,
    Role,
    Splits,
    read_json,
    write_array,
    write_json,
)

__all__ = [
    "Array",
    "ArrayWriter",
    "Json",
    "Prepared",
    "Role",
    "Splits",
    "read_json",
    "write_array",
    "write_json",
]
