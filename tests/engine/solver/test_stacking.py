"""Whatever the members are, each ends where it would have alone, and the log says how it ran."""

import copy
import io
import random
import types
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch_geometric.data import Batch
from torch_geometric.nn import GCNConv

from tests.engine.solver import members as zoo
from tests.engine.solver.helpers import (
    alone,
    assert_same_weights,
    fit,
    in_batches,
    point_clouds,
    table,
)
from treadle import Callback
from treadle.errors import ConfigurationError
from treadle.solver import FeedForward, LabelTensor, TorchOptimizer
from treadle.solver.stacking import kernels, products, runner

STEP = TorchOptimizer(SGD, lr=0.05, momentum=0.5, weight_decay=0.1)


def check_against_alone(members, x=None, y=None, **options):
    x, y = table() if x is None else (x, y)
    expected = [alone(m, in_batches(x, y, 8), optimizer=SGD, **STEP.kwargs)[0] for m in members]
    trainer = fit(x, y, members, {"batch_size": 8}, optimizers=STEP, **options)
    assert_same_weights(members, expected)
    return trainer


@pytest.mark.parametrize("name", zoo.TENSOR_MEMBERS)
def test_tensor_members(name, caplog):
    make, path = zoo.TENSOR_MEMBERS[name]
    members = [make() for _ in range(3)]
    x, y = table(25)
    batches = in_batches(x[:20], y[:20], 8)
    expected = [alone(member, batches, optimizer=SGD, **STEP.kwargs)[0] for member in members]
    options = {"batch_size": 8, "train_size": 0.8, "val_size": 0.2, "num_sanity_val_steps": 0}
    stack = None if path == zoo.IN_TURN else True  # So that a fit this short validates stacked too.
    trainer = fit(x, y, members, options, optimizers=STEP, stack=stack)
    assert path in caplog.text
    assert_same_weights(members, expected)
    losses = [nn.functional.mse_loss(m.eval()(x[20:].clone()), y[20:]).item() for m in expected]
    assert trainer.callback_metrics["val_loss"] == pytest.approx(sum(losses) / 3, rel=1e-4)


def test_a_short_fit_validates_in_turn_and_a_longer_one_stacked(monkeypatch):
    class Losses(Callback):
        def on_validation_end(self, trainer, solver):
            errors = torch.stack([member(x[16:]) - y[16:] for member in solver.members])
            assert trainer.callback_metrics["val_loss"] == pytest.approx(errors.square().mean())
            proofs_by_epoch.append(len(proofs))

    proofs, proofs_by_epoch, prove, (x, y) = [], [], runner.prove, table()
    monkeypatch.setattr(runner, "prove", lambda *given: proofs.append(1) or prove(*given))
    options = {"batch_size": 2, "train_size": 0.8, "val_size": 0.2, "num_sanity_val_steps": 0}
    members = [zoo.layers(nn.BatchNorm1d(8)) for _ in range(3)]
    fit(x, y, members, {**options, "max_epochs": 3, "callbacks": [Losses()]})
    assert proofs_by_epoch == [1, 2, 2]


@pytest.mark.parametrize("sizes", [[6] * 7, [7, 9, 5, 8, 3, 6, 4]], ids=["equal", "different"])
@pytest.mark.parametrize("name", zoo.GRAPH_MEMBERS)
def test_graph_members(name, sizes, caplog):
    make, path = zoo.GRAPH_MEMBERS[name]
    members, graphs = [make() for _ in range(3)], point_clouds(sizes)
    target = torch.randn(7, 1) if name == "pooled" else torch.randn(7, max(sizes), 1)
    batches = []
    for rows in torch.arange(7).split(3):
        batch = Batch.from_data_list([graphs[i] for i in rows])
        batches.append((batch, (target[rows], [sizes[i] for i in rows])))

    def over_real_nodes(output, truth):
        y, counts = truth
        if y.ndim == 3:
            y = torch.cat([rows[:n] for rows, n in zip(y, counts, strict=True)])
        if output.ndim == 3:
            output = torch.cat([rows[:n] for rows, n in zip(output, counts, strict=True)])
        return (output - y).square().mean()

    expected = [alone(member, batches, loss=over_real_nodes)[0] for member in members]
    fit(graphs, target, members, {"batch_size": 3})
    assert path in caplog.text
    assert_same_weights(members, expected, 1e-3 if name == "GAT" else 2e-5)


def scaled_by(factor):
    member = zoo.Residual()
    member.forward = types.MethodType(lambda self, x: factor * self.lift(x)[:, :2], member)
    return member


def with_attribute(member, **attributes):
    vars(member).update(attributes)
    return member


def with_hook(member):
    member.register_forward_hook(lambda layer, inputs, output: output * 2)
    return member


def with_gradient_hook(member):
    # A copy of a parameter has no hooks, so the member adds its own again.
    member.weight.register_hook(lambda gradient: gradient)
    return member


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda i: FeedForward(4, 2, func=[nn.Tanh, nn.ReLU][i]), "differ in `model.1`"),
        (lambda i: FeedForward(4, 2, inner_size=5 + i), "differ in"),
        (lambda i: zoo.layers(nn.LeakyReLU(0.1 + i)), "`1.negative_slope`"),
        (lambda i: zoo.Residual(scale=1.0 + i), "`scale`"),
        (lambda i: with_attribute(zoo.Residual(), scale=torch.tensor(1.0 + i)), "`scale`"),
        (lambda i: scaled_by(1 + i), "closure"),
        (lambda i: zoo.layers(nn.BatchNorm1d(8).train(bool(i))), "`1.training`"),
        (lambda i: zoo.layers(nn.Linear(8, 8).requires_grad_(bool(i))), "`1.weight`"),
        (lambda i: with_hook(nn.Linear(4, 2)), "hook"),
        (lambda i: with_hook(nn.Linear(4, 2)) if i else nn.Linear(4, 2), "hook"),
        (lambda i: with_gradient_hook(nn.Linear(4, 2)), "gradient hook"),
    ],
)
def test_members_that_only_look_alike_run_in_turn(make, reason, caplog):
    check_against_alone([make(0), make(0), make(1)])
    assert "in turn" in caplog.text
    assert reason in caplog.text


SEEN = []
FACTOR = 1.0


class RecordsGlobally(zoo.ShapeBranch):
    def forward(self, x):
        return self.layer(self.noted(x))

    def noted(self, x):
        SEEN.append(len(x))
        return x


class RecordsOnItself(zoo.ShapeBranch):
    def __init__(self):
        super().__init__()
        self.seen = SEEN

    def forward(self, x):
        self.seen.append(x.shape[0])
        return self.layer(x)


@pytest.mark.parametrize("make", [RecordsGlobally, RecordsOnItself])
def test_a_member_with_side_effects_sees_each_batch_and_no_other(make):
    SEEN.clear()
    fit(*table(), [make(), make()], {"batch_size": 8, "max_epochs": 1})
    assert SEEN == [8, 8, 8, 8, 4, 4]


class Noisy(nn.Module):
    """Its gradient shows the noise that it drew."""

    def __init__(self, noise):
        super().__init__()
        self.noise = noise
        self.weight = nn.Parameter(torch.zeros(64))

    def forward(self, x):
        return (self.noise(x) * self.weight).sum(1)


@pytest.mark.parametrize(
    "noise",
    [
        nn.Dropout(0.5),
        nn.Sequential(nn.Unflatten(1, (64, 1)), nn.Dropout1d(0.5), nn.Flatten()),
        lambda x: nn.functional.dropout(x, 0.5),
        lambda x: x * torch.rand_like(x),
        lambda x: x * torch.rand(64),
        lambda x: x * random.random(),
    ],
)
def test_members_draw_their_own_noise_at_each_step(noise):
    class Gradients(Callback):
        def on_train_batch_end(self, trainer, solver, *_):
            for member in solver.models:
                drawn.append(tuple(member.weight.tolist()))
                member.weight.data.zero_()

    drawn, members = [], [Noisy(noise) for _ in range(3)]
    options = {"callbacks": [Gradients()], "max_epochs": 3}
    fit(torch.ones(1, 64), torch.ones(1), members, options, optimizers=TorchOptimizer(SGD))
    assert len(set(drawn)) == 9


class ReadsAGlobal(zoo.ShapeBranch):
    def forward(self, x):
        return self.layer(x) * FACTOR


def set_factor(members):
    globals()["FACTOR"] = 3.0


def each(change):
    return lambda members: [change(member) for member in members]


CHANGES = {
    "a setting of all": (zoo.Residual, each(lambda m: setattr(m, "scale", 2.0))),
    "a setting of one": (zoo.Residual, lambda members: setattr(members[1], "scale", 2.0)),
    "a global": (ReadsAGlobal, set_factor),
    "a new hook": (zoo.Residual, lambda members: with_hook(members[2].lift)),
    "a frozen layer": (zoo.Residual, each(lambda m: m.lift.requires_grad_(False))),
    "new data": (zoo.Residual, each(lambda m: setattr(m.gain, "data", torch.ones(8)))),
    "a new buffer": (zoo.Residual, each(lambda m: setattr(m, "shift", torch.ones(4)))),
    "a frozen batch norm": (lambda: zoo.layers(nn.BatchNorm1d(8)), each(lambda m: m[1].eval())),
}


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_end"])
@pytest.mark.parametrize("name", CHANGES)
def test_changes_during_a_fit_take_effect(name, hook):
    make, change = CHANGES[name]

    def once(self, trainer, solver, *_):
        if trainer.global_step == 3 - (hook == "on_train_batch_end"):
            change(solver.members)

    x, y = table()
    members = [make() for _ in range(3)]
    expected = copy.deepcopy(members)
    for group, stack in ((members, True), (expected, False)):
        globals()["FACTOR"] = 1.0
        callback = type("Change", (Callback,), {hook: once})()
        fit(x, y, group, {"batch_size": 8, "callbacks": [callback]}, optimizers=STEP, stack=stack)
    assert_same_weights(members, expected)


def test_freezing_only_some_stacked_members_is_refused():
    class Freeze(Callback):
        def on_train_epoch_start(self, trainer, solver):
            solver.models[0].requires_grad_(False)

    with pytest.raises(ConfigurationError, match="stack=False"):
        fit(*table(), [nn.Linear(4, 2), nn.Linear(4, 2)], {"callbacks": [Freeze()]})


def test_large_batches_run_in_turn_and_agree(caplog):
    x, y = table(3000)
    members = [zoo.layers(nn.Linear(8, 200), nn.ReLU(), nn.Linear(200, 8)) for _ in range(2)]
    forced = copy.deepcopy(members)
    keys = fit(x, y, members, optimizers=STEP).solver.state_dict().keys()
    assert "in turn, which is faster" in caplog.text
    assert "stacked" not in caplog.text
    assert fit(x, y, forced, optimizers=STEP, stack=True).solver.state_dict().keys() == keys
    assert "stacked" in caplog.text
    assert_same_weights(members, forced)


@pytest.mark.parametrize("shape", [(300, 4), (150, 2, 4)])
@pytest.mark.parametrize("bias", [True, False])
def test_large_products_as_convolutions_change_no_result(shape, bias, monkeypatch):
    monkeypatch.setattr(products, "_mkl_leaves_avx512_unused", lambda: True)
    x, y = torch.randn(shape), torch.randn(*shape[:-1], 2)
    members = [FeedForward(4, 2, layers=[256, 300], bias=bias) for _ in range(2)]
    expected = [alone(member, [(x, y)], optimizer=SGD, **STEP.kwargs)[0] for member in members]
    with torch.autograd.profiler.profile() as calls:
        fit(x, y, members, optimizers=STEP)
    assert sum(call.name == "aten::conv2d" for call in calls.function_events) == 4
    assert_same_weights(members, expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_sums_over_many_nodes_have_first_and_second_derivatives(dtype):
    edges, weights = torch.randint(290, (2, 500), dtype=dtype), torch.rand(500).double()
    matrix = weights.new_zeros(300, 300).index_put_(tuple(edges), weights, accumulate=True)
    columns, results = torch.randn(2, 3, 300).double().requires_grad_(), []
    for sums in (kernels.sum_over_edges(columns, edges, weights), columns @ matrix):
        (first,) = torch.autograd.grad(sums.sin().sum(), columns, create_graph=True)
        results.append((sums, first, torch.autograd.grad(first.square().sum(), columns)))
    torch.testing.assert_close(*results)
    assert not kernels.sum_over_edges(columns, edges[:, :0], weights[:0]).any()


def test_stack_true_fails_with_the_reason():
    with pytest.raises(ConfigurationError, match="changes its input"):
        fit(*table(), [zoo.ChangingItsInput(), zoo.ChangingItsInput()], stack=True)


class ByName(zoo.ShapeBranch):
    def forward(self, x):
        return self.layer(torch.cat([x.extract(["d", "a"]), x["b"], x.tensor[:, 2:3]], 1))


@pytest.mark.parametrize("stack", [True, False])
def test_members_can_pick_columns_by_name(stack):
    x, y = table()
    x = LabelTensor(x, ["a", "b", "c", "d"])
    members = [ByName() for _ in range(3)]
    expected = [alone(member, [(x, y)])[0] for member in members]
    fit(x, y, members, stack=stack)
    assert_same_weights(members, expected)


def test_lazy_members_are_stacked(caplog):
    members = [nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.LazyLinear(2)) for _ in range(2)]
    fit(*table(), members)
    assert zoo.BATCHED in caplog.text
    assert members[1][0].weight.shape == (3, 4)


def test_a_shared_parameter_is_stepped_once():
    trunk, x, y = nn.Linear(4, 2), *table()
    expected, _ = alone(trunk, [(x, y)], 1, SGD, lr=0.2)
    members = [nn.Sequential(trunk), nn.Sequential(trunk)]
    fit(x, y, members, {"max_epochs": 1}, optimizers=TorchOptimizer(SGD, lr=0.1))
    assert_same_weights([trunk], [expected])


def test_members_are_independent_after_a_fit():
    members = [nn.Linear(4, 2) for _ in range(50)]
    solver = fit(*table(), members).solver
    assert members[0].weight.untyped_storage().nbytes() == 4 * 2 * 4
    torch.save(members[0], io.BytesIO())
    x = torch.randn(3, 4, dtype=torch.float64)
    assert torch.equal(solver.double()(x)[7], members[7](x))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_scripted_members_run_in_turn(caplog):
    x, y = table()
    members = [nn.Linear(4, 2) for _ in range(2)]
    expected = [alone(member, [(x, y)])[0] for member in members]
    scripted = [torch.jit.script(member) for member in members]
    fit(x, y, scripted)
    assert "in turn" in caplog.text
    assert_same_weights(members, expected)


class BranchesLate(zoo.ShapeBranch):
    def forward(self, x):
        h = self.layer(x)
        return -h if len(x) == 4 and h.sum() > 0 else h


def test_a_branch_that_no_trial_took_ends_stacking(caplog):
    check_against_alone([BranchesLate() for _ in range(3)])
    assert "From now on the members run in turn for training" in caplog.text


@pytest.mark.parametrize(("width", "threads"), [(20, 1), (512, 2)])
def test_only_tiny_steps_take_one_thread(width, threads):
    class Threads(Callback):
        def on_train_epoch_end(self, trainer, solver):
            seen.append(torch.get_num_threads())

    seen, members = [], [FeedForward(4, 2, width) for _ in range(2)]
    torch.set_num_threads(2)
    fit(*table(), members, {"callbacks": [Threads()], "max_epochs": 1})
    assert (seen, torch.get_num_threads()) == ([threads], 2)


def test_a_failed_fit_leaves_the_members_usable():
    class Fail(Callback):
        def on_train_epoch_end(self, trainer, solver):
            raise KeyError

    x, y = table()
    members = [nn.Linear(4, 2) for _ in range(2)]
    expected = [alone(member, [(x, y)], 3, SGD, lr=0.1)[0] for member in members]
    recipe = TorchOptimizer(SGD, lr=0.1)
    with pytest.raises(KeyError):
        fit(x, y, members, {"callbacks": [Fail()]}, optimizers=recipe)
    assert members[0].bias.untyped_storage().nbytes() == 2 * 4
    fit(x, y, members, optimizers=recipe)
    assert_same_weights(members, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_keeps_the_mean(dtype):
    dropped = kernels.dropout(torch.ones(200_000, dtype=dtype), 0.2)
    assert dropped.dtype == dtype
    assert dropped.unique().tolist() == [0, 1.25]
    assert dropped.float().mean().item() == pytest.approx(1, abs=0.01)


class WeightedEdges(zoo.NodeNetwork):
    def forward(self, graphs):
        weights = graphs.edge_attr.sum(1) + 0.5
        return self.head(self.convolution(self.embed(graphs.x), graphs.edge_index, weights))


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
@pytest.mark.parametrize("nodes", [10, 200])
@pytest.mark.parametrize("options", [{}, {"improved": True, "bias": False}, {"normalize": False}])
@pytest.mark.parametrize("network", [zoo.NodeNetwork, WeightedEdges])
def test_graph_convolutions_of_any_size(network, options, nodes, precision, caplog):
    graphs, y = point_clouds([nodes] * 2), torch.randn(2, nodes, 1)
    graphs[0].edge_index[:, 1] = graphs[0].edge_index[:, 2]  # An edge that is there twice.
    members = [network(5, partial(GCNConv, **options), dense=False) for _ in range(2)]
    batches = [(Batch.from_data_list(graphs), y.flatten(0, 1))]
    expected = [alone(member, batches, optimizer=SGD, **STEP.kwargs)[0] for member in members]
    fit(graphs, y, members, {"precision": precision}, optimizers=STEP)
    assert zoo.BATCHED in caplog.text
    assert "in turn" not in caplog.text
    assert_same_weights(members, expected, 2e-5 if precision == "32" else 0.02)


TOTAL = torch.zeros(())


class CountsOnItsClass(zoo.ShapeBranch):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        return self.layer(x)


class AddsToAGlobal(zoo.ShapeBranch):
    def forward(self, x):
        TOTAL.add_(1)
        return self.layer(x)


def test_members_that_count_outside_themselves_run_in_turn(caplog):
    fit(*table(), [CountsOnItsClass(), CountsOnItsClass()])
    fit(*table(), [AddsToAGlobal(), AddsToAGlobal()])
    assert CountsOnItsClass.calls == 4
    assert "stacked" not in caplog.text


def test_members_left_in_eval_mode_are_trained_in_train_mode():
    x, y = table()
    members = [zoo.layers(nn.BatchNorm1d(8)) for _ in range(2)]
    expected = [alone(member, [(x, y)])[0] for member in members]
    fit(x, y, [member.eval() for member in members])
    assert_same_weights(members, expected)


def test_very_wide_members_run_in_turn(caplog):
    trainer = fit(*table(2), [FeedForward(4, 2, 1500) for _ in range(2)], {"max_epochs": 1})
    assert "in turn, because for layers this large" in caplog.text
    assert len(trainer.optimizers) == 2


class Options(dict):
    pass


class ScaledByHiddenSetting(nn.Module):
    def __init__(self, place, scale):
        super().__init__()
        self.layer, self.options, self.prior_state_dict = nn.Linear(4, 2), Options(), {}
        if place == "dictionary subclass":
            self.options.scale = scale
        elif place == "parameter":
            self.layer.weight.scale = scale
        else:
            self.prior_state_dict["scale"] = scale

    def forward(self, x):
        scale = getattr(self.options, "scale", 1) * getattr(self.layer.weight, "scale", 1)
        return self.layer(x) * scale * self.prior_state_dict.get("scale", 1)


@pytest.mark.parametrize("place", ["dictionary subclass", "parameter", "named like a state dict"])
def test_a_middle_member_with_a_hidden_setting_is_not_stacked(place, caplog):
    members = [ScaledByHiddenSetting(place, scale) for scale in (1, 2, 1)]
    # A copy of a parameter loses its attributes, so the reference keeps the setting elsewhere.
    expected = [ScaledByHiddenSetting("dictionary subclass", scale) for scale in (1, 2, 1)]
    for twin, member in zip(expected, members, strict=True):
        twin.load_state_dict(member.state_dict())
    x, y = table()
    expected = [alone(m, in_batches(x, y, 8), optimizer=SGD, **STEP.kwargs)[0] for m in expected]
    fit(x, y, members, {"batch_size": 8}, optimizers=STEP)
    assert "in turn" in caplog.text
    assert_same_weights(members, expected)
