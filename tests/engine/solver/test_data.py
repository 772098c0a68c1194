"""Problems, splits and batches."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import StepLR

from tests.engine.solver.helpers import QUIET, point_clouds, problem_of, table, trainer_for
from treadle import Callback, Trainer
from treadle.data import Pass, Shard
from treadle.errors import ConfigurationError
from treadle.solver import (
    AbstractProblem,
    Condition,
    DeepEnsembleSupervisedSolver,
    FeedForward,
    InputTargetCondition,
    KNNGraph,
    LabelTensor,
    RadiusGraph,
    ScalarWeighting,
    SupervisedProblem,
    TorchOptimizer,
    TorchScheduler,
)
from treadle.solver.splits import Shares, split_rows


def numbered(rows):
    ids = torch.arange(float(rows))[:, None]
    return DeepEnsembleSupervisedSolver(SupervisedProblem(ids, ids), [nn.Linear(1, 1)])


class Rows(Callback):
    def __init__(self):
        self.epochs, self.tested = [], []

    def on_train_epoch_start(self, trainer, module):
        self.epochs.append([])

    def on_train_batch_start(self, trainer, module, batch, index):
        self.epochs[-1] += batch[0].flatten().tolist()

    def on_test_batch_start(self, trainer, module, batch, index):
        self.tested += batch[0].flatten().tolist()


@pytest.mark.parametrize(
    ("samples", "shares", "sizes"),
    [
        (20, (0.8, 0.1, 0.1), [16, 2, 2]),
        (15, (0.8, 0.1, 0.1), [13, 1, 1]),
        (5, (0.8, 0.1, 0.1), [3, 1, 1]),
        (3, (0.01, 0.01, 0.98), [1, 1, 1]),
        (100, (0.71, 0, 0.29), [71, 0, 29]),
        (7, (0, 0.5, 0.5), [0, 4, 3]),
    ],
)
def test_split_sizes(samples, shares, sizes):
    assert Shares(*shares).sizes(samples, "data") == sizes


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(3, 300), st.tuples(*[st.integers(0, 50)] * 3).filter(any), st.booleans())
def test_splits_are_disjoint_and_complete(samples, parts, at_random):
    sizes = Shares(*(part / sum(parts) for part in parts)).sizes(samples, "data")
    assert [size > 0 for size in sizes] == [part > 0 for part in parts]
    assert torch.cat(split_rows(sizes, at_random)).sort().values.tolist() == list(range(samples))


def test_splits_are_the_same_in_another_process():
    script = "from treadle.solver.splits import *; print(split_rows([16, 2, 2], True)[2].tolist())"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert printed.strip() == str(split_rows([16, 2, 2], True)[2].tolist())


@pytest.mark.parametrize("later_shuffle", [True, False])
def test_a_second_trainer_tests_on_no_row_that_was_trained_on(later_shuffle, tmp_path):
    solver, rows = numbered(500), Rows()
    options = {"train_size": 0.8, "test_size": 0.2, "batch_size": 64, "callbacks": [rows]}
    first = trainer_for(solver, **options)
    first.train()
    first.save_checkpoint(tmp_path / "a.ckpt")
    torch.manual_seed(1)
    trainer_for(solver, shuffle=later_shuffle, **options).test()
    trainer_for(numbered(500), shuffle=later_shuffle, **options).test(ckpt_path=tmp_path / "a.ckpt")
    assert len(set(rows.tested)) == 100
    assert not set(rows.tested) & set(rows.epochs[0])


def trained(solver, **options):
    """The trainer after one epoch, and the rows that it trained on."""
    rows = Rows()
    trainer = trainer_for(solver, max_epochs=1, callbacks=[rows], **options)
    trainer.train()
    return trainer, set(rows.epochs[0])


def rows_tested(solver, share, **options):
    rows = Rows()
    trainer_for(solver, train_size=1 - share, test_size=share, callbacks=[rows]).test(**options)
    return set(rows.tested)


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_larger_test_share_leaves_out_the_rows_trained_on(shuffle, tmp_path, caplog):
    first, learned = trained(numbered(100), train_size=0.8, test_size=0.2, shuffle=shuffle)
    first.save_checkpoint(tmp_path / "a.ckpt")
    unseen = set(range(100)) - learned
    assert rows_tested(first.solver, 0.5) == unseen
    assert "trained on 30 of the 50 test rows of condition 'data'" in caplog.text
    assert rows_tested(numbered(100), 0.5, ckpt_path=tmp_path / "a.ckpt") == unseen
    later = trainer_for(first.solver, train_size=0.5, val_size=0.5)
    assert set(later.data_module.rows("val")["data"].tolist()) == unseen


def test_rows_trained_on_add_up_over_fits_of_any_trainer():
    solver = numbered(100)
    _, learned = trained(solver, train_size=0.6, test_size=0.4)
    Trainer(max_epochs=1, **QUIET).fit(solver, solver.batches(rows=slice(0, 30)))
    assert rows_tested(solver, 0.9) == set(range(30, 100)) - learned


def test_rows_trained_on_by_several_ranks_are_known_afterwards():
    solver = numbered(20)
    trainer_for(solver, train_size=0.8, test_size=0.2, devices=2).train()
    assert len(rows_tested(solver, 0.5)) == 4


def test_rows_trained_on_are_known_in_data_that_grew_but_not_in_other_data():
    first, learned = trained(numbered(100), train_size=0.8, test_size=0.2)
    first.solver.problem = numbered(150).problem
    assert rows_tested(first.solver, 0.2) == rows_tested(numbered(150), 0.2) - learned
    first.solver.problem = SupervisedProblem(*[torch.arange(100.0)[:, None] + 0.5] * 2)
    assert len(rows_tested(first.solver, 0.5)) == 50


def test_with_no_row_held_back_only_all_rows_can_be_tested(caplog):
    solver = trained(numbered(10))[0].solver
    with pytest.raises(ConfigurationError, match="trained on 2 of the 2 test rows"):
        rows_tested(solver, 0.2)
    assert len(rows_tested(solver, 1)) == 10
    assert "trained on 10 of the 10 test rows" in caplog.text


def test_predict_needs_no_training_and_gives_each_row_once():
    (a, p), (b, q) = table(7), table(3)
    solver = solver_of(problem_of(a=(a, p)))
    torch.testing.assert_close(torch.cat(trainer_for(solver, batch_size=2).predict(), 1), solver(a))
    torch.testing.assert_close(trainer_for(solver).predict(dataloaders=[b]), [solver(b)])
    solver = solver_of(problem_of(b=(b, q), a=(a, p)))
    found = [torch.cat(each, 1) for each in trainer_for(solver, batch_size=2).predict()]
    torch.testing.assert_close(found, [solver(b), solver(a)])


def test_each_epoch_is_shuffled_anew_unless_told_otherwise():
    rows = Rows()
    trainer_for(numbered(30), batch_size=4, callbacks=[rows]).train()
    trainer_for(numbered(30), batch_size=4, callbacks=[rows], shuffle=False, max_epochs=1).train()
    first, second, ordered = rows.epochs
    assert first != second
    assert sorted(first) == sorted(second) == ordered == list(range(30))


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("batch_size", [None, 1, 3, 4])
def test_a_pass_can_start_anywhere_and_its_means_are_exact(batch_size, ranks):
    columns = {name: torch.rand(rows, 1) for name, rows in {"a": 7, "b": 23, "c": 2}.items()}
    problem = problem_of(**{name: (x, x) for name, x in columns.items()})
    loader = DeepEnsembleSupervisedSolver(problem, [nn.Linear(1, 1)]).batches(
        batch_size, shuffle=True
    )
    totals, weight = dict.fromkeys(columns, 0.0), 0
    for shard in (Shard(rank, ranks) for rank in range(ranks)):
        batches = list(loader.open(Pass(order_seed=3, shard=shard)))
        assert len(batches) == loader.count(shard)
        for start in range(len(batches) + 1):
            rest = loader.open(Pass(order_seed=3, shard=shard, start=start))
            torch.testing.assert_close([b.pairs for b in rest], [b.pairs for b in batches[start:]])
        for batch in batches:
            weight += len(batch.lead)
            for name, (x, _), scale in zip(batch.names, batch.pairs, batch.scales, strict=True):
                totals[name] += float(x.mean() * scale) * len(batch.lead)
    for name, x in columns.items():
        assert totals[name] / weight == pytest.approx(float(x.mean()), rel=1e-5)


@pytest.mark.parametrize("ranks", [2, 3, 12])
@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_the_ranks_batches_in_turn_are_in_the_data_order(batch_size, ranks):
    loader = numbered(11).batches(batch_size)
    passes = [loader.open(Pass(shard=Shard(rank, ranks))) for rank in range(ranks)]
    batches = filter(None, itertools.chain(*itertools.zip_longest(*passes)))
    assert torch.cat([x for x, _ in batches]).flatten().tolist() == list(range(11))


def test_memory_mapped_data_is_never_copied_whole(tmp_path):
    rows = 2_000_000
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (rows, 4))
    mapped[:, 3] = np.arange(rows)
    x = LabelTensor(torch.from_numpy(mapped), ["a", "b", "c", "id"])
    problem = problem_of(["id", "a"], ["id"], data=(x, x))
    loader = DeepEnsembleSupervisedSolver(problem, [nn.Linear(2, 1)]).batches(512, shuffle=True)
    inputs, target = next(iter(loader))
    assert torch.equal(inputs[:, :1], target)
    assert inputs.untyped_storage().nbytes() <= 4 << 20


def test_condition_and_feed_forward():
    assert type(Condition(input=torch.ones(2, 1), target=torch.ones(2))) is InputTargetCondition
    assert DeepEnsembleSupervisedSolver.accepted_conditions_types == InputTargetCondition
    shapes = [tuple(p.shape) for p in FeedForward(2, 1).parameters()]
    assert shapes == [(20, 2), (20,), (20, 20), (20,), (1, 20), (1,)]
    layers = FeedForward(2, 1, layers=[3, 4], func=[nn.ReLU, None]).model
    assert [type(layer) for layer in layers] == [nn.Linear, nn.ReLU, nn.Linear, nn.Linear]


def solver_of(problem=None, models=None, **options):
    models = [nn.Linear(4, 2), nn.Linear(4, 2)] if models is None else models
    return DeepEnsembleSupervisedSolver(problem or SupervisedProblem(*table()), models, **options)


LABELLED = LabelTensor(torch.ones(3, 2), ["u", "v"])
SGD = TorchOptimizer(torch.optim.SGD)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Condition(input=torch.ones(3, 1), target=torch.ones(4)), "length 3 .* length 4"),
        (lambda: Condition(input=point_clouds([4]), target=torch.ones(4, 1)), "length 1 .* 4"),
        (lambda: Condition(input=np.ones((3, 1)), target=torch.ones(3)), "not ndarray"),
        (lambda: Condition(input=torch.ones(0, 1), target=torch.ones(0)), "at least one sample"),
        (lambda: Condition(domain="d", equation=None), "only supervised"),
        (lambda: AbstractProblem(), "`conditions`"),
        (lambda: solver_of(problem_of(["u", "w"], data=(LABELLED, LABELLED))), r"\['w'\]: the in"),
        (lambda: solver_of(problem_of(None, ["w"], data=(LABELLED, LABELLED))), "the target of"),
        (lambda: solver_of(problem_of(["u", "u"], data=table())), "Duplicate input variables"),
        (lambda: solver_of(problem_of(val=table())), "cannot be named 'val'"),
        (lambda: solver_of(problem_of(a=(point_clouds([4]), [torch.ones(3)]))), "has 4 nodes"),
        (lambda: solver_of(models=[]), "one or more"),
        (lambda: solver_of(models=[nn.Linear(4, 2)] * 2), "same object"),
        (lambda: solver_of(loss=nn.MSELoss), "such as nn.MSELoss()"),
        (lambda: solver_of(optimizers=[SGD] * 3), "3 optimizers for 2 models"),
        (lambda: solver_of(optimizers=torch.optim.SGD), "TorchOptimizer"),
        (lambda: solver_of(weighting=ScalarWeighting({"dta": 2})), r"\['dta'\].*\['data'\]"),
        (lambda: TorchOptimizer(torch.optim.SGD, rate=1), "'rate'"),
        (lambda: TorchScheduler(torch.optim.SGD), "subclass of LRScheduler"),
        (lambda: trainer_for(solver_of(), train_size=0.8, val_size=0.1), "sum to 0.9"),
        (lambda: trainer_for(solver_of(), train_size=1.2, val_size=-0.2), "from 0 to 1"),
        (lambda: trainer_for(numbered(2), train_size=0.8, val_size=0.1, test_size=0.1), "too few"),
        (lambda: trainer_for(solver_of(), batch_size=0), "batch_size=0"),
        (lambda: trainer_for(solver_of()).test(), "test_size is 0"),
        (lambda: solver_of().batches(rows=[20]), "from 0 to 19"),
        (lambda: FeedForward(2, 1, func=[nn.ReLU]), "1 activations for 2"),
        (lambda: FeedForward(2, 1, func=torch.relu), "such as nn.ReLU"),
        (lambda: FeedForward(2, 1, func="relu"), "such as nn.ReLU"),
        (lambda: FeedForward(2, 1, func=nn.ReLU()), "such as nn.ReLU"),
        (lambda: FeedForward(2, 1, n_layers=-1), "n_layers=-1"),
        (lambda: FeedForward(2, 1, layers=5), "list of sizes"),
        (lambda: solver_of()(torch.ones(1, 4), 2), "ensemble_idx=2 .* from 0 to 1"),
        (lambda: solver_of()(torch.ones(1, 4), 1.0), "ensemble_idx=1.0"),
        (lambda: solver_of(ensemble_dim=3)(torch.ones(1, 4)), "ensemble_dim=3 .* from 0 to 2"),
        (lambda: solver_of(ensemble_dim=True), "ensemble_dim must be a whole number"),
        (lambda: solver_of(stack="no"), "stack must be True or False"),
        (lambda: trainer_for(solver_of(), shuffle="no"), "shuffle must be True or False"),
        (lambda: trainer_for(solver_of()).data_module.rows("tst"), "not 'tst'"),
        (lambda: trainer_for(solver_of(loss=lambda *_: 1.0)).train(), "gave a float"),
        (lambda: solver_of().batches(rows="a"), "from 0 to 19"),
        (lambda: solver_of(SupervisedProblem(*table(), 4)), "input variables must be a name"),
        (lambda: LabelTensor(torch.ones(1, 5), 5), "list of names"),
        (lambda: LabelTensor(torch.ones(1, 2), {"u", "v"}), "list of names"),
        (lambda: LabelTensor(["u"], torch.ones(1)), "then its labels"),
        (lambda: LABELLED.extract(None), "list of names"),
        (lambda: LABELLED.append(torch.ones(3, 1)), "Label the new columns"),
        (lambda: LabelTensor.cat([]), "at least one"),
        (lambda: RadiusGraph(pos=torch.ones(3, 2), radius="1"), "must be a number"),
        (lambda: KNNGraph(torch.ones(3, 2), 2, x=5), "x must be a tensor"),
        (lambda: TorchScheduler(StepLR), "missing .* 'step_size'"),
        (lambda: TorchScheduler(StepLR, frequency=0, step_size=1), "frequency=0"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()
