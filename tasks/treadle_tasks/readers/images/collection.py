"""What every kind of image source comes down to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from treadle_tasks.data import Array
from treadle_tasks.data.hashing import hash_bytes
from treadle_tasks.data.images import Shape

CHUNK = 256


@dataclass
class Collection:
    """Images that have been listed but not yet decoded."""

    files: list[str]
    classes: list[str]
    arrays: dict[str, Array]
    """`role`, `file`, `row` and, with labels, `targets`."""
    shapes: Callable[[], set[Shape]]
    decode: Callable[[Shape], Iterator[tuple[Array, Array]]]
    """Pixels and identities, a chunk at a time, in order."""


def pixel_identity(pixels: Array) -> int:
    """A hash of a decoded image at its own size, so that resizing moves no sample."""
    return hash_bytes(str(pixels.shape[:2]).encode(), pixels.tobytes())
