"""The solver's losses, outputs and recipes."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adafactor, Adam, AdamW, RMSprop, lr_scheduler
from torch_geometric.data import Batch

from tests.engine.solver import members as zoo
from tests.engine.solver.helpers import (
    alone,
    assert_same_weights,
    fit,
    in_batches,
    point_clouds,
    problem_of,
    table,
    trainer_for,
)
from treadle import Callback
from treadle.errors import ConfigurationError
from treadle.solver import (
    DeepEnsembleSupervisedSolver,
    FeedForward,
    KNNGraph,
    LabelTensor,
    ScalarWeighting,
    SupervisedProblem,
    SupervisedSolver,
    TorchOptimizer,
    TorchScheduler,
)

STILL = TorchOptimizer(SGD, lr=0.0)
TEST_ALL = {"train_size": 0.0, "test_size": 1.0}


def identity(width=2):
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return layer


def loss_on_all(solver, **options):
    return trainer_for(solver, **TEST_ALL, **options).test()[0]["test_loss"]


@pytest.fixture(scope="module")
def reused_members():
    """The same objects go from one solver to the next."""
    return {
        "tensors": [FeedForward(2, 1) for _ in range(10)],
        "graphs": [zoo.NodeNetwork() for _ in range(10)],
    }


def check_train_validate_test(members, kind, labelled, batch_size, compile=False):
    if kind == "tensors":
        x, y = table(20, 2, 1)
        given = LabelTensor(x.flip(1), ["q", "p"]) if labelled else x
        names, sizes, collate = ["p", "q"], (16, 2, 2), lambda rows: x[rows]
    else:
        x, y = point_clouds([20] * 15), torch.rand(15, 20, 1)
        names, sizes = list("abcde"), (13, 1, 1)
        given = [
            KNNGraph(x=LabelTensor(g.x.flip(1), names[::-1]), pos=g.pos, neighbours=3) for g in x
        ]
        given, collate = given if labelled else x, lambda r: Batch.from_data_list([x[i] for i in r])
    problem = problem_of(names, ["u"], data=(given, LabelTensor(y, "u") if labelled else y))
    train, val, test = torch.arange(len(y)).split(sizes)
    batches = [(collate(rows), y[rows]) for rows in train.split(batch_size or 20)]
    expected, losses = zip(*(alone(member, batches) for member in members), strict=True)

    solver = DeepEnsembleSupervisedSolver(problem, members, use_lt=labelled)
    shares = {"train_size": 0.8, "val_size": 0.1, "test_size": 0.1}
    trainer = trainer_for(solver, batch_size=batch_size, shuffle=False, compile=compile, **shares)
    trainer.train()
    found = dict(trainer.callback_metrics) | trainer.test()[0]

    assert_same_weights(members, expected)
    weights = torch.tensor([len(target) / len(train) for _, target in batches])
    last_epoch = float(torch.tensor(losses)[:, len(batches) :].mean(0) @ weights)
    assert found["train_loss"] == found["data_loss"] == pytest.approx(last_epoch, rel=1e-4)
    for name, rows in (("val_loss", val), ("test_loss", test)):
        errors = torch.stack([member(collate(rows)) - y[rows] for member in expected])
        assert found[name] == pytest.approx(errors.square().mean().item(), rel=1e-4)
    return solver


@pytest.mark.parametrize("batch_size", [None, 1, 5, 20])
@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("kind", ["tensors", "graphs"])
def test_ten_members(reused_members, kind, labelled, batch_size, caplog):
    check_train_validate_test(reused_members[kind], kind, labelled, batch_size)
    assert "stacked (batched layers, one optimizer)" in caplog.text


@pytest.mark.parametrize(
    ("labelled", "batch_size"),
    [
        pytest.param(labelled, size, marks=[] if size is None else [pytest.mark.soak])
        for size in (None, 1, 5, 20)
        for labelled in (False, True)
    ],
)
def test_ten_members_compiled(reused_members, labelled, batch_size, caplog):
    from torch._dynamo import OptimizedModule

    members = reused_members["tensors"]
    solver = check_train_validate_test(members, "tensors", labelled, batch_size, compile=True)
    assert "not compiled" not in caplog.text
    assert all(isinstance(model, OptimizedModule) for model in solver.models)
    assert [model._orig_mod for model in solver.models] == members
    assert not any("_orig_mod" in key for key in solver.state_dict())

    if labelled and batch_size is None:
        x = LabelTensor(torch.randn(3, 2), ["p", "q"])
        torch.testing.assert_close(solver.models[0](x), members[0](x.tensor))

    again = DeepEnsembleSupervisedSolver(solver.problem, solver.models)
    assert loss_on_all(again, compile=True) == pytest.approx(loss_on_all(solver))
    assert [model._orig_mod for model in again.models] == members


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize("optimizer", [Adam, SGD, AdamW, RMSprop, Adafactor])
def test_each_member_ends_where_it_would_alone(optimizer, stack):
    x, y = table()
    members = [zoo.layers(nn.BatchNorm1d(8), nn.Tanh()) for _ in range(3)]
    expected = [alone(m, in_batches(x, y, 6), 3, optimizer, lr=0.01)[0] for m in members]
    recipe = TorchOptimizer(optimizer, lr=0.01)
    fit(x, y, members, {"batch_size": 6, "max_epochs": 3}, optimizers=recipe, stack=stack)
    assert_same_weights(members, expected, 1e-4)


def test_members_with_their_own_optimizers_are_still_stacked(caplog):
    x, y = table()
    members = [zoo.layers(nn.BatchNorm1d(8), nn.Tanh()) for _ in range(3)]
    kinds = [(SGD, 0.1), (Adam, 0.02), (Adam, 1e-3)]
    expected = [
        alone(m, [(x, y)], 2, c, lr=lr)[0] for m, (c, lr) in zip(members, kinds, strict=True)
    ]
    fit(x, y, members, optimizers=[*(TorchOptimizer(c, lr=lr) for c, lr in kinds[:2]), None])
    assert "stacked (batched layers, an optimizer each)" in caplog.text
    assert_same_weights(members, expected)


def test_each_member_has_its_own_line_search():
    x, y = table()
    options = {"max_iter": 4, "line_search_fn": "strong_wolfe"}
    members = [FeedForward(4, 2, 3) for _ in range(3)]
    expected = copy.deepcopy(members)
    for member in expected:
        optimizer = LBFGS(member.parameters(), **options)

        def closure(member=member):
            member.zero_grad()
            loss = nn.functional.mse_loss(member(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure)
    fit(x, y, members, optimizers=TorchOptimizer(LBFGS, **options))
    assert_same_weights(members, expected, 1e-3)


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize(("interval", "rate"), [("epoch", 0.025), ("step", 0.1 / 2**8)])
@pytest.mark.parametrize("copies", [None, 3])
def test_one_scheduler_recipe_moves_every_member(copies, interval, rate, stack):
    halving = TorchScheduler(lr_scheduler.StepLR, step_size=1, gamma=0.5, interval=interval)
    trainer = fit(
        *table(),
        [nn.Linear(4, 2) for _ in range(3)],
        {"batch_size": 5},
        optimizers=TorchOptimizer(SGD, lr=0.1),
        schedulers=[halving] * copies if copies else halving,
        stack=stack,
    )
    optimizers = [*trainer.optimizers, *(recipe.instance for recipe in trainer.solver.optimizers)]
    assert {optimizer.param_groups[0]["lr"] for optimizer in optimizers} == {rate}


def test_one_cycle_spans_the_run():
    cycle = TorchScheduler(lr_scheduler.OneCycleLR, max_lr=0.1, interval="step")
    fit(*table(), [nn.Linear(4, 2), nn.Linear(4, 2)], {"batch_size": 6}, schedulers=cycle)
    assert cycle.instance.total_steps == cycle.instance.last_epoch == 8


def test_a_plateau_scheduler_follows_its_own_member():
    x = torch.randn(20, 2)
    plateau = TorchScheduler(lr_scheduler.ReduceLROnPlateau, patience=0, factor=0.5)
    options = {"max_epochs": 3, "train_size": 0.5, "val_size": 0.5}
    recipe = TorchOptimizer(SGD, lr=0.1)
    trainer = fit(
        x, x, [identity(), nn.Linear(2, 2, False)], options, optimizers=recipe, schedulers=plateau
    )
    assert [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers] == [0.025, 0.1]


@pytest.mark.parametrize("use_lt", [False, True])
@pytest.mark.parametrize("declared", [["u", "v"], None])
def test_labelled_columns_are_matched_by_name(declared, use_lt):
    x = LabelTensor(torch.tensor([[1.0, 20.0]] * 4), ["u", "v"])
    swapped = x["v", "u"]
    problem = problem_of(declared, declared, a=(x, x), b=(x, swapped), c=(swapped, x))
    solver = DeepEnsembleSupervisedSolver(problem, [identity(), identity()], use_lt=use_lt)
    assert loss_on_all(solver) == 0
    outputs = solver(swapped)
    assert outputs[1].tolist() == x.tolist()
    assert getattr(outputs, "labels", None) == (["u", "v"] if use_lt else None)


def test_a_flat_target_is_the_outputs_column():
    x = torch.linspace(-1, 1, 20)[:, None]
    members = [nn.Linear(1, 1) for _ in range(3)]
    fit(x, 2 * x[:, 0], members, {"max_epochs": 60}, optimizers=TorchOptimizer(SGD, lr=0.5))
    assert [member.weight.item() for member in members] == pytest.approx([2, 2, 2], abs=1e-4)


@pytest.mark.parametrize(
    ("outputs", "target"), [(2, (20,)), (2, (20, 1)), (1, (20, 2)), (20, (20,)), (1, (20, 1, 1))]
)
def test_other_shapes_are_never_broadcast(outputs, target):
    members = [nn.Linear(4, outputs) for _ in range(2)]
    with pytest.raises(ConfigurationError, match=rf"output has shape \(20, {outputs}\)"):
        fit(torch.randn(20, 4), torch.randn(target), members)


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_ensemble_dim_and_spread(dim):
    x = torch.randn(5, 2)
    problem = problem_of(None, ["u", "v"], data=(x, x))
    perfect = [identity() for _ in range(3)]
    assert loss_on_all(DeepEnsembleSupervisedSolver(problem, perfect, ensemble_dim=dim)) == 0
    members = [nn.Linear(2, 2) for _ in range(2)]
    solver = DeepEnsembleSupervisedSolver(problem, members, use_lt=True, ensemble_dim=dim)
    outputs = torch.stack([member(x) for member in members], dim)
    assert torch.equal(solver(x), outputs)
    assert hasattr(solver(x), "labels") == (dim in (0, 1))
    assert torch.equal(solver(x, 1), members[1](x))
    mean, spread = solver.mean_and_spread(x)
    assert mean.labels == spread.labels == ["u", "v"]
    torch.testing.assert_close((mean.tensor, spread.tensor), (outputs.mean(dim), outputs.std(dim)))


@pytest.mark.parametrize("batch_size", [None, 1, 4, 7, 50])
def test_weighted_conditions_report_the_same_at_any_batch_size(batch_size):
    data = {"short": table(9), "long": table(31), "tiny": table(3)}
    weights = {"short": 3.0, "long": 1.0, "tiny": 0.25}
    members = [nn.Linear(4, 2) for _ in range(3)]
    weighting = ScalarWeighting({"short": 3, "tiny": 0.25})
    solver = DeepEnsembleSupervisedSolver(problem_of(**data), members, None, STILL, None, weighting)
    losses = {name: (solver(x) - y).square().mean().item() for name, (x, y) in data.items()}
    total = pytest.approx(sum(weights[name] * loss for name, loss in losses.items()), rel=1e-5)
    trainer = trainer_for(solver, batch_size=batch_size)
    trainer.train()
    assert trainer.callback_metrics["train_loss"] == total
    for name, loss in losses.items():
        assert trainer.callback_metrics[f"{name}_loss"] == pytest.approx(loss, rel=1e-5)
    assert loss_on_all(solver, batch_size=batch_size) == total
    validator = trainer_for(solver, batch_size=batch_size, train_size=0, val_size=1)
    assert validator.validate()[0]["val_loss"] == total


def test_conditions_train_together_with_their_weights():
    (a, p), (b, q) = table(6), table(11)
    members = [nn.Linear(4, 2) for _ in range(2)]

    def loss(output, _):
        return 3 * (output[:6] - p).square().mean() + (output[6:] - q).square().mean()

    expected = [alone(m, [(torch.cat([a, b]), None)], 2, SGD, loss, lr=0.1)[0] for m in members]
    solver = DeepEnsembleSupervisedSolver(
        problem_of(a=(a, p), b=(b, q)),
        members,
        optimizers=TorchOptimizer(SGD, lr=0.1),
        weighting=ScalarWeighting({"a": 3}),
    )
    trainer_for(solver).train()
    assert_same_weights(members, expected)


@pytest.mark.parametrize("batch_size", [None, 1, 2])
@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("padded", [True, False])
def test_padding_never_counts(padded, dense, batch_size):
    graphs = point_clouds([3, 8, 5, 4, 6])
    targets = [torch.randn(graph.num_nodes, 1) for graph in graphs]
    given = nn.utils.rnn.pad_sequence(targets, True, torch.nan) if padded else targets
    members = [zoo.NodeNetwork(dense=dense) for _ in range(2)]
    errors = [
        member(Batch.from_data_list([graph])).view(-1, 1) - target
        for member in members
        for graph, target in zip(graphs, targets, strict=True)
    ]
    solver = DeepEnsembleSupervisedSolver(SupervisedProblem(graphs, given), members)
    expected = torch.cat(errors).square().mean().item()
    assert loss_on_all(solver, batch_size=batch_size) == pytest.approx(expected, rel=1e-5)


def relative_error(output, target):
    return (output - target).norm() / target.norm()


def focal(scores, classes):
    each = nn.functional.cross_entropy(scores, classes, reduction="none")
    return (each * (1 - (-each).exp())).mean()


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (nn.L1Loss(), torch.randn),
        (nn.MSELoss(reduction="sum"), torch.randn),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2.0, 3.0])), torch.rand),
        (nn.CrossEntropyLoss(), lambda *shape: torch.rand(shape).softmax(1)),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), ignore_index=0), None),
        (nn.CrossEntropyLoss(label_smoothing=0.1), None),
        (focal, None),
        (relative_error, torch.randn),
        (lambda output, y: (output - y).abs().max() if y.sum() > 0 else output.sum(), torch.randn),
    ],
)
def test_losses(loss, target):
    x, y = torch.randn(20, 4), target(20, 3) if target else torch.arange(20) % 3
    members = [nn.Linear(4, 3) for _ in range(4)]
    runs = [alone(member, [(x, y)], 2, SGD, loss, lr=0.01) for member in members]
    trainer = fit(x, y, members, loss=loss, optimizers=TorchOptimizer(SGD, lr=0.01))
    assert_same_weights(members, [member for member, _ in runs])
    expected = sum(losses[-1] for _, losses in runs) / 4
    assert trainer.callback_metrics["train_loss"] == pytest.approx(expected, rel=1e-5)
    assert all(key.startswith("models.") for key in trainer.solver.state_dict())


def test_a_subclass_may_use_the_members_directly():
    class Regularised(DeepEnsembleSupervisedSolver):
        def loss_data(self, input, target):
            penalty = sum(p.square().sum() for p in self.parameters()) / self.num_ensemble
            return super().loss_data(input, target) + 0.05 * penalty

    x, y = table()
    members = [nn.Linear(4, 2) for _ in range(3)]
    expected = [alone(m, [(x, y)], 2, SGD, lr=0.1, weight_decay=0.1)[0] for m in members]
    recipe = TorchOptimizer(SGD, lr=0.1)
    trainer_for(Regularised(SupervisedProblem(x, y), members, optimizers=recipe)).train()
    assert_same_weights(members, expected)


def test_a_callback_sees_the_members_gradients():
    class Gradients(Callback):
        def on_after_backward(self, trainer, solver):
            seen.extend(member.bias.grad.clone() for member in solver.models)

    seen, (x, y), members = [], table(), [nn.Linear(4, 2) for _ in range(2)]
    expected = [(member(x) - y).mean(0).detach() for member in members]
    fit(x, y, members, {"callbacks": [Gradients()], "max_epochs": 1})
    torch.testing.assert_close(seen, expected)


def test_double_precision_data_gets_a_remedy():
    with pytest.raises(RuntimeError, match=r"Convert it with \.float"):
        fit(torch.ones(4, 2).double(), torch.ones(4, 2), [identity(), identity()])


def test_a_single_network():
    x, y = table()
    model = FeedForward(4, 2)
    expected, _ = alone(model, [(x, y)])
    solver = SupervisedSolver(SupervisedProblem(x, y, output_variables=["u", "v"]), model)
    trainer_for(solver).train()
    assert_same_weights([solver.model], [expected])
    assert (solver(x).shape, solver(x).labels) == ((20, 2), ["u", "v"])


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("dense", [True, False])
def test_a_class_for_each_node(dense, batch_size):
    graphs = point_clouds([3, 8, 5])
    classes = torch.randint(3, (3, 8))
    members = [zoo.NodeNetwork(dense=False) for _ in range(2)]
    for member in members:
        member.head = nn.Linear(6, 3)
    scores = torch.cat([member(Batch.from_data_list(graphs)) for member in members])
    real = torch.cat([row[: graph.num_nodes] for row, graph in zip(classes, graphs, strict=True)])
    expected = nn.functional.cross_entropy(scores, real.repeat(2)).item()
    for member in members:
        member.dense = dense
    problem = SupervisedProblem(graphs, classes)
    solver = DeepEnsembleSupervisedSolver(problem, members, nn.CrossEntropyLoss())
    assert loss_on_all(solver, batch_size=batch_size) == pytest.approx(expected, rel=1e-5)


def test_padding_in_a_users_own_batch_never_counts():
    graphs, target = point_clouds([3, 5]), torch.zeros(2, 5, 1)
    target[0, 3:] = torch.nan
    solver = DeepEnsembleSupervisedSolver(SupervisedProblem(graphs, target), [zoo.NodeNetwork()])
    loss = solver.loss_data(Batch.from_data_list(graphs), target).item()
    assert loss == pytest.approx(loss_on_all(solver))


@pytest.mark.parametrize("kind", ["tensors", "graphs"])
def test_a_hook_may_change_a_full_batch_in_place(kind):
    class Doubling(Callback):
        def on_train_batch_start(self, trainer, solver, batch, index):
            seen.append(solver.pairs(batch)[0][1].mul_(2).sum().item())

    seen = []
    if kind == "tensors":
        x, y, member = torch.ones(2, 4), torch.ones(2, 3), nn.Linear(4, 3)
    else:
        x, y, member = point_clouds([3, 3]), torch.ones(2, 3, 1), zoo.NodeNetwork()
    fit(x, y, [member], {"callbacks": [Doubling()]})
    assert seen == [12, 12]


@pytest.mark.soak
@pytest.mark.parametrize("name", ["batch norm", "shape branch", "counting"])
def test_compiling_changes_no_result(name):
    x, y = table(16)
    data = {"a": (LabelTensor(x, list("abcd")), y), "b": table(8)}
    make = zoo.TENSOR_MEMBERS[name][0]
    members = [make() for _ in range(3)]
    expected = copy.deepcopy(members)
    for group, compile in ((members, True), (expected, False)):
        solver = DeepEnsembleSupervisedSolver(problem_of(**data), group)
        trainer_for(solver, batch_size=8, shuffle=False, compile=compile).train()
    assert_same_weights(members, expected)
