"""Where nothing is random, every fast path gives a hand-written loop's result."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.utils import data

from tests.engine.models import (
    Line,
    Regressor,
    assert_same_weights,
    by_hand,
    pairs,
    trainer,
    values,
)
from treadle.data import Pass, Shard
from treadle.data.adapt import as_source
from treadle.data.indexed import TensorSource
from treadle.loops.fused import FusedOptimizer


@pytest.mark.parametrize(
    ("optimizer", "fused"),
    [
        (partial(SGD, lr=0.1), True),
        (partial(SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1), True),
        (partial(SGD, lr=0.01, momentum=0.5, dampening=0.3, maximize=True), True),
        (partial(Adam, lr=0.01, weight_decay=0.1, amsgrad=True), True),
        (partial(AdamW, lr=0.01, betas=(0.8, 0.9)), True),
        (partial(AdamW, lr=0.01, fused=True), True),
        (partial(AdamW, lr=0.01, foreach=True), False),
        (partial(RMSprop, lr=0.01), False),
    ],
)
def test_optimizers(monkeypatch, optimizer, fused):
    calls, step = [], FusedOptimizer.step
    monkeypatch.setattr(FusedOptimizer, "step", lambda self: calls.append(1) or step(self))
    model = Regressor(optimizer)
    trainer(max_epochs=3).fit(model, pairs(22))
    assert_same_weights(model, by_hand(Regressor(optimizer), pairs(22), 3))
    assert bool(calls) == fused


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping(algorithm):
    sgd, model = partial(SGD, lr=0.1), Regressor(partial(SGD, lr=0.1))
    trainer(gradient_clip_val=0.2, gradient_clip_algorithm=algorithm).fit(model, pairs())
    clip = getattr(nn.utils, f"clip_grad_{algorithm}_")
    assert_same_weights(model, by_hand(Regressor(sgd), pairs(), clip=lambda p: clip(p, 0.2)))


@pytest.mark.parametrize("fused", [None, True])
def test_gradients_with_other_strides(fused):
    class Transposing(Regressor):
        def on_after_backward(self):
            weight = self.net[0].weight
            weight.grad = weight.grad.t().contiguous().t()

    model = Transposing(partial(Adam, lr=0.01, fused=fused))
    trainer().fit(model, pairs())
    assert_same_weights(model, by_hand(Regressor(partial(Adam, lr=0.01)), pairs()))


def test_sparse_gradients_and_optimizer_hooks_take_the_stock_path():
    class Embedded(Regressor):
        def forward(self, batch):
            return self.net((batch[0][:, 0] > 0).long())

    build = partial(Embedded, partial(SGD, lr=0.1), lambda: nn.Embedding(3, 2, sparse=True))
    model = build()
    trainer().fit(model, pairs())
    assert_same_weights(model, by_hand(build(), pairs()))

    model, calls = Line(), []
    model.on_train_start = lambda: model.optimizers().register_step_post_hook(
        lambda *arguments: calls.append(1)
    )
    trainer().fit(model, values([1, 2, 3]))
    assert len(calls) == 3


class Doubling(data.TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * tensor for tensor in super().__getitem__(index))


def loaders():
    base = data.TensorDataset(torch.arange(22.0).view(11, 2), torch.arange(11))
    nested = data.Subset(data.Subset(base, [9, 2, -1, 4, 4, 0]), range(5, 0, -1))
    named = data.StackDataset(y=base.tensors[1], x=base.tensors[0])
    seeded = torch.Generator().manual_seed(3)
    weighted = data.WeightedRandomSampler(range(1, 12), 20, generator=seeded.clone_state())
    return [
        (True, data.DataLoader(base, 4)),
        (True, data.DataLoader(base, 4, drop_last=True)),
        (True, data.DataLoader(nested, 2)),
        (True, data.DataLoader(base, 2, sampler=[5, 3, -2])),
        (True, data.DataLoader(base, batch_sampler=[[1, 2, 3], [7]])),
        (True, data.DataLoader(base, 3, shuffle=True, generator=seeded)),
        (True, data.DataLoader(base, 3, sampler=weighted)),
        (True, data.DataLoader(data.StackDataset(*base.tensors), 4)),
        (True, data.DataLoader(data.Subset(named, [3, -1, 0]), 2)),
        (False, data.DataLoader(data.StackDataset(base, range(11)), 4)),
        (False, data.DataLoader(Doubling(*base.tensors), 4)),
        (False, data.DataLoader(base, 4, collate_fn=lambda items: items[-1])),
        (False, data.DataLoader(base, None)),
        (False, data.DataLoader([{"x": n} for n in range(5)], 2, num_workers=2)),
    ]


@pytest.mark.parametrize("place", range(len(loaders())))
def test_batches_are_the_loaders_own(place):
    (cut, loader), (_, twin) = loaders()[place], loaders()[place]
    source = as_source(loader)
    assert isinstance(source, TensorSource) == cut
    for epoch in range(2):
        torch.testing.assert_close(list(source.open(Pass(epoch))), list(twin))
        source.end_pass()
    assert source.count(Shard()) == len(twin)


def test_a_batch_is_a_copy_that_the_step_may_change():
    class InPlace(Line):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.add_(1), batch_idx)

    model = InPlace()
    trainer(max_epochs=2).fit(model, values([1, 2], 2))
    assert model.seen == [[2, 3]] * 2


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(1, 30),
    st.integers(1, 6),
    st.integers(1, 5),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_ranks_divide_a_shuffled_pass_without_padding(count, size, ranks, drop, whole, draws):
    def indices(shard, size, start=0):
        loader = values(range(count), size, shuffle=True, drop_last=drop)
        source = as_source(loader, whole_batches=whole)
        found = [batch.tolist() for batch in source.open(Pass(0, start, 7, shard=shard))]
        assert len(found) == max(0, source.count(shard) - start)
        return found

    parts = [indices(Shard(rank, ranks), size) for rank in range(ranks)]
    alone = indices(Shard(), size if whole else size * ranks)
    flat = sorted(n for part in parts for batch in part for n in batch)
    assert flat == sorted(n for batch in alone for n in batch)
    assert drop or flat == list(range(count))
    start = draws.draw(st.integers(0, 5))
    assert indices(Shard(0, ranks), size, start) == parts[0][start:]


def test_training_loaders_given_together_cycle_to_the_longest():
    class Both(Line):
        def training_step(self, batch, batch_idx):
            self.seen.append((batch["a"].item(), batch["b"].item()))
            return self.w * 0

    model = Both()
    trainer().fit(model, {"a": values([1, 2, 3]), "b": values([7, 8])})
    assert model.seen == [(1, 7), (2, 8), (3, 7)]


@pytest.mark.parametrize("target", ["optim.SGD.step", "optim.SGD.zero_grad", "Tensor.backward"])
def test_a_patched_method_is_called(target):
    with mock.patch(f"torch.{target}", autospec=True) as patched:
        trainer().fit(Line(), values([1, 2, 3]))
    assert patched.call_count == 3
