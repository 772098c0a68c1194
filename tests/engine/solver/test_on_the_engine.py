"""The solver is an ordinary module: checkpoints, resume, clipping, precision, ranks and devices."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric.data import Batch

from tests.engine.solver import members as zoo
from tests.engine.solver.helpers import (
    QUIET,
    alone,
    assert_same_weights,
    fit,
    in_batches,
    point_clouds,
    problem_of,
    table,
    trainer_for,
)
from treadle import Callback, Trainer, seed_everything
from treadle.callbacks import ModelCheckpoint, WeightAveraging
from treadle.solver import (
    DeepEnsembleSupervisedSolver,
    FeedForward,
    LabelTensor,
    SolverTrainer,
    SupervisedProblem,
    TorchOptimizer,
    TorchScheduler,
)

STEP = TorchOptimizer(SGD, lr=0.1)


def networks(count=3, dropout=0.0):
    return [zoo.layers(nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout)) for _ in range(count)]


def test_a_checkpoint_gives_the_same_outputs_in_fresh_members(tmp_path):
    x, y = table()
    x = LabelTensor(x, list("abcd"))
    problem = problem_of(list("abcd"), ["u", "v"], data=(x, y))
    solver = DeepEnsembleSupervisedSolver(problem, networks(), use_lt=True, ensemble_dim=1)
    options = {"max_epochs": 5, "accelerator": "cpu", "default_root_dir": tmp_path}
    SolverTrainer(solver=solver, train_size=0.9, test_size=0.1, **options).train()
    path = tmp_path / "lightning_logs/version_0/checkpoints/epoch=4-step=5.ckpt"
    assert "models.2.0.weight" in torch.load(path, weights_only=True)["state_dict"]
    outputs = solver.eval()(x)

    SolverTrainer(solver=solver, **options).train(ckpt_path=path)
    fresh = networks()
    loaded = DeepEnsembleSupervisedSolver.load_from_checkpoint(path, problem=problem, models=fresh)
    assert list(loaded.models) == fresh
    assert loaded.eval()(x).labels == ["u", "v"]
    assert torch.equal(loaded(x), outputs)
    assert torch.equal(solver.eval()(x), outputs)


def test_a_checkpoint_of_pinas_loads(tmp_path):
    members = networks(2)
    weights = nn.ModuleList(members).state_dict(prefix="_pina_models.")
    torch.save({"state_dict": weights}, tmp_path / "pina.ckpt")
    loaded = DeepEnsembleSupervisedSolver.load_from_checkpoint(
        tmp_path / "pina.ckpt", problem=SupervisedProblem(*table()), models=networks(2)
    )
    assert_same_weights(loaded.models, members, 0)


def resumable(stack, dropout):
    seed_everything(5)
    return DeepEnsembleSupervisedSolver(
        problem_of(long=table(30), short=table(12)),
        networks(dropout=dropout),
        schedulers=TorchScheduler(lr_scheduler.StepLR, step_size=1, gamma=0.5),
        stack=stack,
    )


@pytest.mark.parametrize("step", [2, 6, 7])
@pytest.mark.parametrize(
    ("before", "after"), [(True, True), (False, False), (True, False), (False, True)]
)
def test_resume(before, after, step, tmp_path):
    dropout = 0.3 if before == after else 0.0
    options = {"batch_size": 4, "max_epochs": 3, "train_size": 0.8, "val_size": 0.2}
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = trainer_for(
        resumable(before, dropout), callbacks=[saving], enable_checkpointing=True, **options
    )
    whole.train()
    resumed = trainer_for(resumable(after, dropout), **options)
    resumed.train(ckpt_path=tmp_path / f"step={step}.ckpt")
    assert_same_weights(resumed.solver.models, whole.solver.models, 0 if before == after else 1e-4)
    if before == after:
        assert resumed.callback_metrics == whole.callback_metrics


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradients_are_clipped_per_member(algorithm, stack):
    x, y = table()
    members = [nn.Linear(4, 2) for _ in range(3)]
    members[0].weight.data *= 30
    clipper = nn.utils.clip_grad_norm_ if algorithm == "norm" else nn.utils.clip_grad_value_
    expected = [
        alone(m, [(x, y)], 2, SGD, clip=lambda p: clipper(p, 2.0), lr=0.1)[0] for m in members
    ]
    options = {"gradient_clip_val": 2.0, "gradient_clip_algorithm": algorithm}
    fit(x, y, members, options, optimizers=STEP, stack=stack)
    assert_same_weights(members, expected)


def test_accumulation_over_graphs_of_different_sizes_equals_one_batch():
    graphs = point_clouds([3, 9, 4, 6, 5])
    targets = [torch.randn(graph.num_nodes, 1) for graph in graphs]
    members = [zoo.NodeNetwork() for _ in range(2)]
    expected = copy.deepcopy(members)
    fit(graphs, targets, expected, optimizers=STEP)
    fit(graphs, targets, members, {"batch_size": 2, "accumulate_grad_batches": 3}, optimizers=STEP)
    assert_same_weights(members, expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("64", 1e-5), ("bf16-mixed", 0.03)])
@pytest.mark.parametrize("kind", ["tensors", "graphs"])
def test_precision(kind, precision, tolerance, caplog):
    x, y = table() if kind == "tensors" else (point_clouds([6] * 4), torch.randn(4, 6, 1))
    members = networks() if kind == "tensors" else [zoo.NodeNetwork() for _ in range(3)]
    expected = copy.deepcopy(members)
    fit(x, y, members, {"precision": precision}, optimizers=STEP)
    assert zoo.BATCHED in caplog.text
    fit(x, y, expected, optimizers=STEP)
    assert_same_weights([member.float() for member in members], expected, tolerance)


@pytest.mark.parametrize("own_loader", [True, False])
def test_an_ordinary_trainer(own_loader):
    x, y = torch.randn(30, 4), torch.arange(30) % 2
    members, loss = networks(), nn.CrossEntropyLoss()
    expected = [alone(m, in_batches(x[:24], y[:24], 10), loss=loss)[0].eval() for m in members]
    solver = DeepEnsembleSupervisedSolver(SupervisedProblem(x, y), members, loss)
    loaders = [
        DataLoader(TensorDataset(x[rows], y[rows]), 10) if own_loader else solver.batches(10, rows)
        for rows in torch.arange(30).split(24)
    ]
    trainer = Trainer(max_epochs=2, **QUIET)
    trainer.fit(solver, *loaders)
    assert_same_weights(members, expected)
    (predicted,) = trainer.predict(solver, loaders[1])
    torch.testing.assert_close(predicted, torch.stack([member(x[24:]) for member in expected]))


def test_a_problem_of_placeholders_still_proves_something(caplog):
    class Squares(nn.Linear):
        def forward(self, x):
            return super().forward(x.square() if isinstance(x, torch.Tensor) else x)

    x, y = table()
    members = [Squares(4, 2) for _ in range(2)]
    expected = [alone(member, [(x, y)])[0] for member in members]
    solver = DeepEnsembleSupervisedSolver(SupervisedProblem(0 * x, 0 * y), members)
    Trainer(max_epochs=2, **QUIET).fit(solver, [(x, y)])
    assert "stacked" in caplog.text
    assert_same_weights(members, expected)


def test_weight_averaging():
    x, y = table()
    members = [nn.Linear(4, 2) for _ in range(2)]
    steps = [[alone(m, [(x, y)], n, SGD, lr=0.1)[0].weight for n in (1, 2, 3)] for m in members]
    fit(x, y, members, {"callbacks": [WeightAveraging()], "max_epochs": 3}, optimizers=STEP)
    for member, weights in zip(members, steps, strict=True):
        torch.testing.assert_close(member.weight, torch.stack(weights).mean(0))


def test_copies_are_independent_and_share_the_data():
    class Copy(Callback):
        def on_train_epoch_end(self, trainer, solver):
            copies.append((copy.deepcopy(solver), pickle.loads(pickle.dumps(solver)), solver(x)))

    copies, (x, y) = [], table()
    options = {"callbacks": [Copy()], "gradient_clip_val": 1}
    solver = fit(x, y, [FeedForward(4, 2) for _ in range(2)], options).solver
    for copied, unpickled, outputs in copies:
        assert copied.problem is solver.problem
        torch.testing.assert_close([copied(x), unpickled(x)], [outputs, outputs])


def test_nothing_outlives_its_last_reference():
    gc.disable()
    try:
        members = networks()
        trainer = fit(
            *table(), members, {"gradient_clip_val": 1, "train_size": 0.5, "val_size": 0.5}
        )
        references = [weakref.ref(each) for each in (trainer, trainer.solver, *members)]
        del trainer, members
        assert [reference() for reference in references] == [None] * 5
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "ranks",
    [
        {"strategy": "ddp"},
        pytest.param({"strategy": "fsdp"}, marks=pytest.mark.soak),
        pytest.param({"sync_batchnorm": True}, marks=pytest.mark.soak),
    ],
)
def test_two_ranks_equal_one(ranks):
    data = {"long": table(30), "short": table(6)}
    members = networks() if "sync_batchnorm" in ranks else [FeedForward(4, 2) for _ in range(3)]
    results = []
    for options in ({}, {"devices": 2, **ranks}):
        solver = DeepEnsembleSupervisedSolver(
            problem_of(**data), copy.deepcopy(members), None, STEP
        )
        trainer = trainer_for(solver, train_size=0.7, val_size=0.3, **options)
        trainer.train()
        results.append((solver.state_dict(), trainer.callback_metrics))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("name", zoo.TENSOR_MEMBERS)
def test_tensor_members_on_a_gpu(name, caplog):
    make, path = zoo.TENSOR_MEMBERS[name]
    x, y = table(25)
    members = [make() for _ in range(3)]
    expected = [alone(m, in_batches(x[:20], y[:20], 8), 2, SGD, lr=0.1)[0] for m in members]
    options = {"accelerator": "gpu", "devices": 1, "train_size": 0.8, "val_size": 0.2}
    fit(x, y, members, {"batch_size": 8, **options}, optimizers=STEP)
    assert path in caplog.text
    assert_same_weights([member.cpu() for member in members], expected, 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("kind", ["tensors", "compiled", "graphs"])
def test_a_gpu_agrees_with_the_cpu(kind, precision, caplog):
    if kind == "graphs":
        graphs = point_clouds([5, 8, 6, 7, 4, 9])
        data = {"data": (graphs, [torch.randn(graph.num_nodes, 1) for graph in graphs])}
        members, example = [zoo.NodeNetwork() for _ in range(4)], Batch.from_data_list(graphs)
    else:
        data, members, example = {"a": table(16), "b": table(8)}, networks(4), torch.randn(3, 4)
    run = partial(trainer_for, batch_size=4, shuffle=False, gradient_clip_val=1.0)
    recipe = TorchOptimizer(SGD, lr=0.002)
    on_cpu = DeepEnsembleSupervisedSolver(problem_of(**data), copy.deepcopy(members), None, recipe)
    on_gpu = DeepEnsembleSupervisedSolver(problem_of(**data), members, None, recipe)
    options = {"accelerator": "gpu", "devices": 1, "precision": precision}
    run(on_gpu, compile=kind == "compiled", **options).train()
    assert zoo.BATCHED in caplog.text
    run(on_cpu).train()
    tolerance = 1e-4 if precision == "32" else 0.02
    outputs = [solver.cpu().eval()(example) for solver in (on_gpu, on_cpu)]
    torch.testing.assert_close(*outputs, atol=tolerance, rtol=tolerance)
