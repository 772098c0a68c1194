"""Seeds. Every draw in a run derives from the run's seed and a position, so none is saved."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from treadle.errors import ConfigurationError

# NumPy refuses larger seeds, and torch's CPU generator ignores the higher bits.
_MASK = 2**32 - 1
# Odd, so that the batches of one pass never share a seed.
_STRIDE = 0x9E3779B1

_seed_torch, _seed_numpy, _seed_python = (
    torch.default_generator.manual_seed,
    np.random.seed,
    random.seed,
)


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed torch, NumPy and `random`, and return the seed (0 if none is given).

    Loader workers are seeded for every batch whatever `workers` says, and nothing is printed.
    """
    seed = 0 if seed is None else int(seed)
    if not 0 <= seed <= _MASK:
        raise ConfigurationError(f"The seed {seed} is out of range. Use one from 0 to {_MASK}.")
    torch.manual_seed(seed)
    reseed(seed)
    return seed


def draw_seed() -> int:
    """A new run's seed, from torch's global generator."""
    return int(torch.randint(_MASK, (), device="cpu"))


def derive(*position: int | str) -> int:
    """The seed that belongs to a position, such as (run seed, "step", rank, epoch)."""
    return int.from_bytes(hashlib.blake2s(repr(position).encode(), digest_size=4).digest())


def reseed(seed: int, index: int = 0) -> None:
    """Seed the host's global generators for batch `index` of a pass."""
    seed = (seed + index * _STRIDE) & _MASK
    _seed_torch(seed)
    _seed_numpy(seed)
    _seed_python(seed)


def reseeder(device: torch.device, *, host: bool = True) -> Callable[[int, int], None]:
    """A function like `reseed`, for the generator of `device` and, if wanted, the host's."""
    if device.type != "cuda":
        return reseed if host else lambda seed, index: None
    torch.cuda.init()
    generator = torch.cuda.default_generators[device.index]

    def reseed_both(seed: int, index: int) -> None:
        generator.manual_seed(seed + index * _STRIDE)
        if host:
            reseed(seed, index)

    return reseed_both


def bookmark_generators() -> Callable[[], None]:
    """What puts the host's global generators back to where they are now."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def go_back() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])

    return go_back


@contextmanager
def generators_preserved(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were found."""
    go_back = bookmark_generators()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        go_back()
