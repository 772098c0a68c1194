"""The order of a `DataLoader`'s samples: seeded, divided over ranks, and skippable."""

import copy
import random
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from treadle.data.source import Pass, Shard
from treadle.randomness import reseed

_END = object()


class SampleOrder:
    """Gives a loader's batches of indices without reading any sample.

    Rank r of N takes `order[r::N]`, unpadded. With `whole_batches`, or a batch sampler of the
    user's own, the ranks take batches in turn.
    """

    def __init__(self, loader: DataLoader[Any], *, shuffle: bool, whole_batches: bool) -> None:
        batch_sampler: Any = loader.batch_sampler
        stock = type(batch_sampler) is BatchSampler
        self._size: int | None = batch_sampler.batch_size if stock else None
        self._drop_last: bool = stock and batch_sampler.drop_last
        self._whole_batches = whole_batches or not stock
        self._loader_generator: torch.Generator | None = loader.generator
        self._sampler: Any = batch_sampler.sampler if stock else batch_sampler
        if self._sampler is None:
            self._sampler = loader.sampler
        if not shuffle and type(self._sampler) is RandomSampler:
            self._sampler = SequentialSampler(self._sampler.data_source)
        self._state_at_opening: dict[str, Any] | None = None
        self._rest: Iterator[Any] = iter(())
        self._batches_left: int | None = None

    def count(self, shard: Shard) -> int | None:
        sampler, shard = self._divided(shard)
        try:
            length = len(sampler)
        except (TypeError, NotImplementedError):
            return None
        size, rank, ranks = self._size or 1, shard.rank, shard.world_size
        if self._whole_batches:
            return len(
                range(rank, length // size if self._drop_last else -(-length // size), ranks)
            )
        if self._drop_last:
            return length // (size * ranks)
        return len(range(rank, length, size * ranks))

    def open(self, plan: Pass, *, as_tensors: bool = False) -> Iterator[Any]:
        """Batches of indices from `plan.start` on: lists, or with `as_tensors` maybe tensors."""
        self._state_at_opening = self._state()
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(plan.epoch)
        if self._loader_generator is not None:
            # A DataLoader draws its workers' seed here; doing the same keeps a plain loop's order.
            torch.empty((), dtype=torch.int64).random_(generator=self._loader_generator)
        sampler, shard = self._divided(plan.shard)
        if self._size and (order := _whole_order(sampler, plan.order_seed)) is not None:
            slices = self._slices(order, self._size, shard, plan.start)
            return slices if as_tensors else (batch.tolist() for batch in slices)
        self._batches_left = self.count(plan.shard)
        self._rest = self._drawn(sampler, shard, plan.order_seed)
        next(islice(self._rest, plan.start, plan.start), None)
        return self._rest

    def end_pass(self) -> None:
        if self._batches_left == 0:
            next(self._rest, None)  # Samplers may draw once more as they end.
        self._rest, self._state_at_opening = iter(()), None

    def state_dict(self) -> dict[str, Any]:
        return self._state() if self._state_at_opening is None else self._state_at_opening

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, holder in self._stateful().items():
            if name in state:
                _set_state(holder, state[name])

    def _slices(
        self, order: torch.Tensor, size: int, shard: Shard, start: int
    ) -> Iterator[torch.Tensor]:
        """Skipping costs nothing here, however late in the pass."""
        rank, ranks = shard.rank, shard.world_size
        first, stride = (rank * size, 1) if self._whole_batches else (rank, ranks)
        end = len(order) - self._drop_last * (len(order) % (size * stride))
        for begin in range(first, end, size * ranks)[start:]:
            yield order[begin : begin + size * stride : stride]

    def _drawn(self, sampler: Any, shard: Shard, seed: int) -> Iterator[Any]:
        rank, ranks = shard.rank, shard.world_size
        size = self._size and self._size * (1 if self._whole_batches else ranks)
        batches = _drawn_lazily(
            BatchSampler(sampler, size, self._drop_last) if size else sampler, seed
        )
        if ranks > 1 and self._whole_batches:
            batches = islice(batches, rank, None, ranks)
        elif ranks > 1:
            batches = (batch[rank::ranks] for batch in batches if len(batch) > rank)
        for batch in batches:
            if self._batches_left:
                self._batches_left -= 1
            yield batch

    def _divided(self, shard: Shard) -> tuple[Any, Shard]:
        """The sampler to draw from, and the share of its order that is this rank's."""
        sampler = self._sampler
        if type(sampler) is DistributedSampler and sampler.num_replicas == shard.world_size > 1:
            # The same order without the padding, which would count some samples twice.
            whole = copy.copy(sampler)
            whole.total_size = min(sampler.total_size, len(sampler.dataset))  # type: ignore[arg-type]
            whole.num_replicas, whole.rank, whole.num_samples = 1, 0, whole.total_size
            return whole, shard
        if any(isinstance(inner, DistributedSampler) for inner in self._samplers()):
            return sampler, Shard()
        return sampler, shard

    def _samplers(self) -> list[Any]:
        inner = getattr(self._sampler, "sampler", None)
        return [self._sampler] if inner is None else [self._sampler, inner]

    def _stateful(self) -> dict[str, Any]:
        """The samplers with a `state_dict`, and the generators that the others own."""
        found: dict[str, Any] = {}
        if self._loader_generator is not None:
            found["loader"] = self._loader_generator
        for depth, sampler in enumerate(self._samplers()):
            if hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict"):
                found[f"{depth}"] = sampler
                continue
            for name, value in getattr(sampler, "__dict__", {}).items():
                kinds = torch.Generator | random.Random | np.random.Generator
                if isinstance(value, kinds | np.random.RandomState):
                    found[f"{depth}.{name}"] = value
        return found

    def _state(self) -> dict[str, Any]:
        return {name: _get_state(holder) for name, holder in self._stateful().items()}


def _whole_order(sampler: Any, seed: int) -> torch.Tensor | None:
    """The order of the two commonest samplers as one tensor, with no Python integer made."""
    if type(sampler) is SequentialSampler:
        return torch.arange(len(sampler), device="cpu")
    if type(sampler) is not RandomSampler or sampler.generator is not None:
        return None
    if sampler.replacement or len(sampler) != len(sampler.data_source):
        return None
    return torch.randperm(len(sampler), generator=torch.Generator().manual_seed(seed), device="cpu")


def _drawn_lazily(batches: Iterable[Any], seed: int) -> Iterator[Any]:
    """A sampler's batches, each under a seed of its own: samplers may be endless."""
    reseed(seed, -1)
    iterator = iter(batches)
    for index in count():
        reseed(seed, index)
        if (batch := next(iterator, _END)) is _END:
            return
        yield batch


def _get_state(holder: Any) -> Any:
    if isinstance(holder, np.random.Generator):
        return holder.bit_generator.state
    if isinstance(holder, random.Random):
        return holder.getstate()
    if isinstance(holder, torch.Generator | np.random.RandomState):
        return holder.get_state()
    return copy.deepcopy(holder.state_dict())


def _set_state(holder: Any, state: Any) -> None:
    if isinstance(holder, np.random.Generator):
        holder.bit_generator.state = state
    elif isinstance(holder, random.Random):
        holder.setstate(state)
    elif isinstance(holder, torch.Generator | np.random.RandomState):
        holder.set_state(state)
    else:
        holder.load_state_dict(state)
