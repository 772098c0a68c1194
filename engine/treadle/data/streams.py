"""Sources for loaders that have no indices: ready batches, streams, and several loaders as one."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from treadle.containers import map_leaves
from treadle.data.source import BatchSource, Pass, Shard
from treadle.errors import ConfigurationError
from treadle.randomness import bookmark_generators, derive, reseed

_END = object()


class ReadyBatches(BatchSource):
    """A list of batches. Each rank has its own, unless the list is `shared` between them."""

    def __init__(self, batches: Sequence[Any], *, shared: bool) -> None:
        self._batches, self._shared = batches, shared

    def count(self, shard: Shard) -> int:
        return len(self._share(shard))

    def open(self, plan: Pass) -> Iterator[Any]:
        return islice(self._share(plan.shard), plan.start, None)

    def _share(self, shard: Shard) -> Sequence[Any]:
        return self._batches[shard.rank :: shard.world_size] if self._shared else self._batches


class _ReadAhead(NamedTuple):
    batch: Any
    state_before: dict[str, Any]
    restore_generators: Callable[[], None]
    """To where reading the batch left them, which is where its step starts."""


class Stream(BatchSource):
    """Any other iterable. It resumes through its `state_dict`, or else by being replayed."""

    exact_count, seeds_each_batch = False, True

    def __init__(self, iterable: Iterable[Any], pass_seed: Tensor | None = None) -> None:
        """`pass_seed` tells workers that outlive a pass the seed of the next."""
        self._iterable, self._pass_seed = iterable, pass_seed
        holders: list[Any] = [iterable]
        if isinstance(iterable, DataLoader) and not iterable.num_workers:
            holders.append(iterable.dataset)  # With workers, only their copies would advance.
        stateful = (
            h for h in holders if hasattr(h, "state_dict") and hasattr(h, "load_state_dict")
        )
        self._holder: Any = next(stateful, None)
        # An iterator is not rewound by a new pass, so earlier passes must be replayed too.
        self._one_shot = isinstance(iterable, Iterator)
        self.may_peek = self._holder is None and not self._one_shot
        self._passes: list[list[int]] = []
        self._passes_to_replay: list[list[int]] = []
        self._ended = True
        self._rest: Iterator[Any] | None = None
        self._ahead: _ReadAhead | None = None

    def count(self, shard: Shard) -> int | None:
        try:
            return len(self._iterable)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def open(self, plan: Pass) -> Iterator[Any]:
        if self._one_shot and self._holder is None:
            for seed, taken in self._passes_to_replay:
                _skip(self._read(seed, 0), taken)
            self._passes_to_replay = []
        self._ended = False
        first = 0 if self._holder is None else plan.start
        self._rest, self._ahead = self._read(plan.item_seed, first), None
        _skip(self._rest, plan.start - first)
        return self._hand_out(self._rest)

    def has_run_out(self) -> bool:
        if torch.compiler.is_compiling():  # Tracing the read would lose a batch.
            return bool(torch.compiler.disable(self._read_ahead)())
        return self._read_ahead()

    def _read_ahead(self) -> bool:
        """Whether no batch follows. This changes neither random draws nor the saved state."""
        if self._rest is not None and self._ahead is None:
            state, go_back = copy.deepcopy(self.state_dict()), bookmark_generators()
            self._ahead = _ReadAhead(next(self._rest, _END), state, bookmark_generators())
            go_back()
        return self._ahead is not None and self._ahead.batch is _END

    def end_pass(self) -> None:
        self._ended, self._rest, self._ahead = True, None, None

    def state_dict(self) -> dict[str, Any]:
        if self._ahead is not None:
            return self._ahead.state_before
        if self._holder is not None:
            return {"own": self._holder.state_dict()}
        passes = self._passes if self._ended else self._passes[:-1]
        return {"passes": self._passes_to_replay or passes} if self._one_shot else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._holder is not None and "own" in state:
            self._holder.load_state_dict(state["own"])
        if not self._passes:
            self._passes_to_replay = state.get("passes", [])

    def close(self) -> None:
        self._rest = self._ahead = None
        if isinstance(self._iterable, DataLoader):
            self._iterable._iterator = None

    def _hand_out(self, rest: Iterator[Any]) -> Iterator[Any]:
        while True:
            ahead, self._ahead = self._ahead, None
            if ahead is not None:
                ahead.restore_generators()
            if (batch := next(rest, _END) if ahead is None else ahead.batch) is _END:
                self._rest = None
                return
            yield batch

    def _read(self, seed: int, first: int) -> Iterator[Any]:
        reseed(seed, -1)
        if self._pass_seed is not None:
            self._pass_seed.fill_(seed)
        iterator = iter(self._iterable)
        record = [seed, 0]
        if self._one_shot:
            self._passes.append(record)
        return self._seeded(iterator, record, first)

    def _seeded(self, iterator: Iterator[Any], record: list[int], first: int) -> Iterator[Any]:
        for index in count(first):
            reseed(record[0], index)
            if (batch := next(iterator, _END)) is _END:
                break
            record[1] += 1
            yield batch
        if index == 0 and len(self._passes) > 1:
            raise ConfigurationError(
                "The loader is an iterator that an earlier pass has used up. Give something that "
                "can be iterated again, such as a list or a DataLoader."
            )


def _skip(batches: Iterator[Any], number: int) -> None:
    next(islice(batches, number, number), None)


class Combined(BatchSource):
    """A list or dict of sources read together. Shorter ones start again until the longest ends."""

    def __init__(self, structure: Any) -> None:
        self._structure = structure
        self._sources: list[BatchSource] = []
        map_leaves(structure, _is_source, self._sources.append)
        self._state_at_opening: dict[str, Any] | None = None
        if not all(source.exact_count and source.count(Shard()) for source in self._sources):
            raise ConfigurationError(
                "Training loaders that are given together must each have a length above zero. "
                "Zip streams inside one IterableDataset."
            )

    def count(self, shard: Shard) -> int:
        counts = [source.count(shard) or 0 for source in self._sources]
        return max(counts) if all(counts) else 0

    def open(self, plan: Pass) -> Iterator[Any]:
        self._state_at_opening = self.state_dict()
        if not (total := self.count(plan.shard)):
            return iter(())
        cycles = {id(s): _cycle(s, place, plan) for place, s in enumerate(self._sources)}
        return (
            map_leaves(self._structure, _is_source, lambda source: next(cycles[id(source)]))
            for _ in range(plan.start, total)
        )

    def end_pass(self) -> None:
        self._state_at_opening = None
        for source in self._sources:
            source.end_pass()

    def state_dict(self) -> dict[str, Any]:
        states = {str(place): source.state_dict() for place, source in enumerate(self._sources)}
        return self._state_at_opening or states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for place, source in enumerate(self._sources):
            source.load_state_dict(state.get(str(place), {}))

    def close(self) -> None:
        for source in self._sources:
            source.close()


def _is_source(value: Any) -> bool:
    return isinstance(value, BatchSource)


def _cycle(source: BatchSource, place: int, plan: Pass) -> Iterator[Any]:
    length = source.count(plan.shard) or 0
    for lap in count():
        yield from source.open(
            dataclasses.replace(
                plan,
                start=min(length, max(0, plan.start - lap * length)),
                order_seed=derive(plan.order_seed, place, lap),
                item_seed=derive(plan.item_seed, place, lap),
            )
        )
        source.end_pass()
