"""The loaders of one stage of a run: asking for them, limiting them and opening them."""

import hashlib
import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from treadle import hook_table
from treadle.containers import map_tensors
from treadle.data.adapt import as_source, as_training_source, split_loaders
from treadle.data.source import BatchSource, Pass, Shard
from treadle.distributed import wire
from treadle.distributed.lockstep import Lockstep
from treadle.distributed.strategy import Strategy
from treadle.errors import ConfigurationError
from treadle.randomness import derive, reseed

if TYPE_CHECKING:
    from treadle.loops.run import Run


def share_of(count: int, share: float) -> int:
    """At least one batch. In decimals, so that 0.29 of 100 is 29."""
    return min(count, max(1, math.floor(count * Fraction(str(share)))))


class Loaders:
    """`stage` is train, val, test or predict. Nothing is asked for until `load`."""

    def __init__(self, stage: str, strategy: Strategy, passed: Any, earlier: Any) -> None:
        self.stage, self._passed, self.was_passed = stage, passed, passed is not None
        self._earlier = earlier  # Passed to an earlier call; it serves where nothing else does.
        self.lockstep = Lockstep(strategy)
        self.loaded = False
        self.given: Any = None
        """As the user passed or returned them."""
        self.sources: list[BatchSource] = []
        self.counts: list[int | None] = []
        """Batches in a pass of the rank that has most, within the limit; `None` if unknown."""
        self.limits: list[int | None] = []
        """Where a pass is cut off. `None` for a stream that runs until it ends."""
        self.fewest: list[float] = []
        """Batches of the rank that has fewest; infinite if unknown."""
        self.one_shot: list[bool] = []

    def is_defined(self, run: "Run") -> bool:
        return self.was_passed or self._earlier is not None or self._owner(run) is not None

    def load(self, run: "Run") -> None:
        self.close()
        settings = run.settings
        limit = getattr(settings, f"limit_{self.stage}_batches")
        self.given, owner = self._passed, self._owner(run)
        if self.given is None and owner is not None and limit:
            # The same on all ranks and after a resume, for loaders that split at random.
            reseed(derive(run.progress.seed, "load", self.stage, run.progress.loaded_at))
            self.given = self._ask(run, owner)
        if self.given is None and owner is None:
            self.given = self._earlier
        self.loaded = True
        self.sources = [] if self.given is None or not limit else self._adapted(run)
        self.counts, self.limits, self.fewest = [], [], []
        for source in self.sources:
            self._measure(run, source, limit)

    def batches(
        self, run: "Run", place: int, *, start: int = 0, limit: int | None, borrow: bool
    ) -> Iterator[Any]:
        """One pass. Ranks stay in step in training, and wherever they must `borrow`."""
        source, progress, strategy = self.sources[place], run.progress, run.strategy
        training = self.stage == "train"
        position = (run.seed, self.stage, place, progress.epoch)
        plan = Pass(
            epoch=progress.epoch,
            start=start,
            order_seed=derive(*position, "order"),
            item_seed=derive(*position, "items", strategy.global_rank),
            shard=self._shard(run),
            device=run.device_for_loading,
        )
        batches = run.profiler.batches(run.profiler.timed("data", source.open)(plan))
        if strategy.connected and (training or borrow):
            counted = source.exact_count and self.counts[place] is not None
            batches = self.lockstep.padded(batches, counted=counted, borrow=borrow)
        return batches if limit is None else islice(batches, max(0, limit - start))

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def _ask(self, run: "Run", owner: object) -> Any:
        """A resumed fit asks as of the epoch in which the first one did."""
        progress, epoch = run.progress, run.progress.epoch
        if self.stage == "train" and run.settings.reload_dataloaders_every_n_epochs:
            progress.epoch = progress.loaded_at
        try:
            given = hook_table.call(owner, f"{self.stage}_dataloader")
        finally:
            progress.epoch = epoch
        if given is None and self.stage == "train":
            raise ConfigurationError("train_dataloader returned None. Return a loader.")
        return given

    def _owner(self, run: "Run") -> object | None:
        owners = (run.datamodule, run.module)
        return next((o for o in owners if hook_table.defines(o, f"{self.stage}_dataloader")), None)

    def _shard(self, run: "Run") -> Shard:
        return run.strategy.shard if run.settings.use_distributed_sampler else Shard()

    def _adapted(self, run: "Run") -> list[BatchSource]:
        shuffle = self.stage != "predict" and not (
            run.settings.overfit_batches and self.stage != "test"
        )
        ranks = self._shard(run).world_size
        loaders = split_loaders(self.given)
        for loader in loaders if ranks > 1 else ():
            _require_divisible(loader)
        if self.stage == "train":
            return [as_training_source(self.given, shuffle=shuffle)]

        def is_shared(batches: Any) -> bool:
            """Whether every rank holds these same batches, which must then count only once."""
            if ranks == 1:
                return False
            digests = run.strategy.gather_objects(hashlib.sha256(_contents(batches)).digest())
            return len(set(digests)) == 1 and (len(batches) >= ranks or self.stage == "predict")

        self.one_shot = [isinstance(loader, Iterator) for loader in loaders]
        whole = self.stage == "predict"
        return [
            as_source(loader, shuffle=shuffle, whole_batches=whole, is_shared=is_shared)
            for loader in loaders
        ]

    def _measure(self, run: "Run", source: BatchSource, limit: float) -> None:
        own = source.count(self._shard(run))
        bounds = [
            math.inf if own is None else own,
            -own if own is not None and source.exact_count else -math.inf,
        ]
        most, negated_least = run.strategy.host_reduce(bounds, maximum=True)
        self.fewest.append(-negated_least)
        count = None if most == math.inf else int(most)
        cut: int | None = None
        if isinstance(limit, int):
            cut = limit
        elif limit < 1 and count is None:
            raise ConfigurationError(
                f"limit_{self.stage}_batches={limit} is a share, but the loader has no length. "
                "Give a number of batches."
            )
        elif limit < 1 and count is not None:
            cut = share_of(count, limit)
        count = count if cut is None else cut if count is None else min(count, cut)
        self.counts.append(count)
        self.limits.append(count if source.exact_count and most != math.inf else cut)


def _contents(batches: Any) -> bytes:
    """Cloned, since a view would bring the whole of its storage."""
    return wire.dumps(map_tensors(list(batches), lambda tensor: tensor.detach().cpu().clone()))


def _require_divisible(loader: Any) -> None:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is DataLoader.__iter__:
        return
    if not isinstance(loader.dataset, IterableDataset) and not isinstance(
        loader.sampler, DistributedSampler
    ):
        raise ConfigurationError(
            f"{type(loader).__name__} has its own __iter__, so its samples cannot be divided over "
            "the ranks. Give it a DistributedSampler, or set use_distributed_sampler=False."
        )
