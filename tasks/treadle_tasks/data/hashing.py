"""Hashes that decide splits. They must never change, so they rest on no library's choices."""

import hashlib

import numpy as np

from treadle_tasks.data.formats import Array


def hash_bytes(*parts: bytes) -> int:
    """A 64-bit hash of the parts, joined."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little")


def mix(values: Array, salt: str) -> Array:
    """Scatter 64-bit integers evenly, differently for each salt (SplitMix64's finaliser)."""
    mixed: Array = values.view(np.uint64) + np.uint64(hash_bytes(salt.encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed
