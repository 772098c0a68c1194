import os
import signal
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests.engine import restless
from tests.engine.models import (
    Crash,
    Line,
    Regressor,
    Scored,
    Stream,
    assert_same_weights,
    batches,
    by_hand,
    names_in,
    on,
    pairs,
    rows,
    run_python,
    start_python,
    trainer,
    values,
)
from tests.engine.test_resume import stop_by_crash, stop_by_signal
from treadle import DataModule, checkpoint
from treadle.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from treadle.distributed import placement, processes, reducer
from treadle.errors import CheckpointError, ConfigurationError, NonFiniteError, RankError
from treadle_flows.ports import free_ports

two = partial(trainer, devices=2)


class ByRank:
    """An iterable that gives each rank its own batches."""

    def __init__(self, *ranks):
        self.ranks = ranks

    def __iter__(self):
        return iter(self.ranks[int(os.environ["RANK"])])


def from_all_ranks(hook, read):
    """A callback that gathers `read(trainer, module)` at a hook, into its `found`."""
    callback = on(
        **{hook: lambda t, m: setattr(callback, "found", t.strategy.gather_objects(read(t, m)))}
    )
    return callback


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(("numbers", "size"), [(range(1, 6), 1), (range(1, 6), 2), ([7], 1)])
def test_every_evaluation_sample_counts_once(ranks, numbers, size):
    class Counting(Scored):
        def validation_step(self, batch, batch_idx):
            self.log("score", batch.mean())
            self.log("ones", 1.0, sync_dist=True)
            self.log("count", len(batch), reduce_fx="sum")
            self.metric.update(batch)
            self.log("object", self.metric)

    model, mean = Counting(), sum(numbers) / len(numbers)
    model.metric = torchmetrics.MeanMetric()
    expected = {"score": mean, "ones": 1, "count": len(numbers), "object": mean}
    assert trainer(devices=ranks).validate(model, values(numbers, size)) == [expected]


def test_padding_and_shared_lists_count_nothing_twice():
    class Own(Scored):
        def val_dataloader(self):
            padded = values(range(1, 6), sampler=DistributedSampler(range(5)))
            return [padded, list(values(range(1, 6), 2))]

        def validation_step(self, batch, batch_idx, place):
            self.log("sum", batch.sum(), reduce_fx="sum")

    assert [list(result.values()) for result in two().validate(Own())] == [[15], [15]]


def test_values_are_merged_by_name():
    class Different(Line):
        def validation_step(self, batch, batch_idx):
            self.log(*[("a", 1), ("b", 100)][self.global_rank])
            self.log("first", self.global_rank + 5, rank_zero_only=True)

        def training_step(self, batch, batch_idx):
            self.log("synced", self.global_rank, sync_dist=True)
            self.log("local", self.global_rank + 5)
            return super().training_step(batch, batch_idx)

    seen = from_all_ranks(
        "on_fit_end", lambda t, m: [t.callback_metrics[k] for k in ("a", "b", "first")]
    )
    fitted = two(callbacks=[seen], log_every_n_steps=1)
    fitted.fit(Different(), values([1, 2]), values([1, 2]))
    assert seen.found == [[1, 100, 5]] * 2
    assert rows(fitted)[0] == {"epoch": 0, "step": 0, "synced": 0.5, "local": 5}


@pytest.mark.filterwarnings("ignore:.*None")
@pytest.mark.parametrize("skipped", ["step", "batch"])
def test_a_rank_without_a_loss(skipped):
    class Half(Line):
        def training_step(self, batch, batch_idx):
            return None if self.global_rank else super().training_step(batch, batch_idx)

    weights = from_all_ranks("on_fit_end", lambda t, m: m.w.item())
    data = ByRank(batches([4]), batches([9]) if skipped == "step" else [None])
    two(callbacks=[weights]).fit(Half(), data)
    assert weights.found == [-4, -4]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_uneven_streams(strategy):
    data = ByRank(DataLoader(Stream([1, 2, 3])), DataLoader(Stream([4, 5])))
    model, fitted = Scored(), two(strategy=strategy)
    fitted.fit(model, data, data)
    assert (model.w.item(), fitted.callback_metrics["score"]) == (-(2.5 + 3.5 + 3), 3)


class Manual(Regressor):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def normed():
    return nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 2))


@pytest.mark.parametrize(
    ("build", "ranks", "arguments"),
    [
        (Regressor, 2, {}),
        (Regressor, 3, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
        (
            Regressor,
            3,
            {"strategy": "fsdp", "accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
        ),
        (Manual, 2, {}),
        (partial(Regressor, partial(torch.optim.LBFGS, lr=0.1, max_iter=2)), 2, {"precision": 64}),
        (partial(Regressor, net=normed), 3, {"sync_batchnorm": True}),
    ],
)
def test_ranks_match_one_process_on_the_same_global_batches(monkeypatch, build, ranks, arguments):
    monkeypatch.setattr(reducer, "_BUCKET_BYTES", 40)
    results = []
    for count, strategy in [(1, "auto"), (ranks, arguments.get("strategy", "ddp"))]:
        torch.manual_seed(0)
        model = build()
        fitted = trainer(max_epochs=2, devices=count, **{**arguments, "strategy": strategy})
        data = pairs(8 * ranks + ranks - 1, 2 * ranks // count, shuffle=True)
        fitted.fit(model, data, data)
        metrics = fitted.callback_metrics
        results.append((model.state_dict(), metrics["train_loss_epoch"], metrics["val_loss"]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_ranks_with_threads_start_after_the_caller_has_used_its_own():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        torch.ones(2**20).exp()
        threaded = from_all_ranks("on_train_start", lambda t, m: torch.ones(2**20).sum().item())
        two(callbacks=[threaded]).fit(Line(), values([1, 2]))
        assert (threaded.found, torch.get_num_threads()) == ([2**20] * 2, 4)
    finally:
        torch.set_num_threads(before)


def test_a_parameter_that_no_rank_used_is_left_alone():
    model = Regressor()
    model.unused = nn.Parameter(torch.ones(3))
    two().fit(model, pairs(24, 2))
    assert model.unused.tolist() == [1, 1, 1]
    del model.unused
    assert_same_weights(model, by_hand(Regressor(), pairs()))


@pytest.mark.parametrize("forks", [True, False])
def test_ranks_start_from_a_local_class_and_know_their_place(monkeypatch, forks):
    class Data(DataModule):
        def prepare_data(self):
            time.sleep(0.2)
            with Path("prepared").open("a") as file:
                file.write("once")

        def train_dataloader(self):
            assert Path("prepared").read_text() == "once"
            return values([1, 3])

    class Local(Line):
        def on_train_start(self):
            rank, strategy = self.global_rank, self.trainer.strategy
            own = [[rank], {"t": (torch.tensor([rank]), {str(rank)})}]
            assert strategy.broadcast(own) == [[0], {"t": (torch.tensor([0]), {"0"})}]
            assert own[0] == [rank]
            assert self.all_gather({"r": torch.tensor(rank)})["r"].tolist() == [0, 1]

    if not forks:
        monkeypatch.setattr(processes, "can_fork", lambda: False)
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    places = from_all_ranks("on_fit_end", lambda t, m: [os.environ[name] for name in names])
    model = Local()
    with mock.patch("torch.save") as save:
        two(callbacks=[places]).fit(model, Data())
    assert places.found == [["0", "0", "2"], ["1", "1", "2"]]
    assert (model.w.item(), save.call_count, "RANK" in os.environ) == (-2, 1, False)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(("epochs", "interval", "size", "files"), [(2, 0.3, 2, 4), (1, 1.0, 1, 1)])
def test_rank_zero_decides_and_writes(epochs, interval, size, files):
    class Stepping(Scored):
        def training_step(self, batch, batch_idx):
            self.log("value", batch_idx * (1 + self.local_rank), on_epoch=True)
            return super().training_step(batch, batch_idx)

    callback = ModelCheckpoint(monitor="value_step", save_top_k=size, mode="max")
    best = from_all_ranks("on_fit_end", lambda t, m: t.checkpoint_callback.best_model_path)
    fitted = two(max_epochs=epochs, val_check_interval=interval, callbacks=[callback, best])
    with mock.patch("torch.save") as save:
        fitted.fit(Stepping(), values(range(64)), values([1, 2]))
    assert (save.call_count, best.found) == (files, [callback.best_model_path] * 2)


def test_a_decision_to_stop_is_shared():
    stop = on(
        on_train_batch_end=lambda t: setattr(t, "should_stop", t.global_rank * t.global_step == 3)
    )
    fitted = two(callbacks=[stop])
    fitted.fit(Line(), values(range(20)))
    assert fitted.global_step == 3
    fitted = two(max_epochs=9, callbacks=[EarlyStopping("score", patience=1)])
    fitted.fit(Scored(), values([1, 2]), values([1]))
    assert fitted.current_epoch == 2


def test_sigterm_to_one_rank():
    def send(t):
        if (t.global_rank, t.global_step) == (1, 3):
            os.kill(os.getpid(), signal.SIGTERM)

    fitted = two(callbacks=[on(on_train_batch_end=send)])
    with pytest.raises(SystemExit, match="143"):
        fitted.fit(Line(), values(range(20)))
    assert checkpoint.load(fitted.checkpoint_callback.last_model_path)["global_step"] == 3


def raise_crash():
    raise Crash("on purpose")


@pytest.mark.parametrize(
    ("hook", "rank", "fail", "error", "message"),
    [
        ("setup", 1, raise_crash, Crash, "on purpose"),
        ("on_train_batch_end", 2, raise_crash, Crash, "Raised on rank 2"),
        ("on_train_batch_end", 0, raise_crash, Crash, "on purpose"),
        ("on_validation_batch_end", 1, lambda: torch.ones(2) @ torch.ones(3), RuntimeError, "size"),
        ("teardown", 1, raise_crash, Crash, "on purpose"),
        (
            "on_train_batch_end",
            1,
            lambda: os.kill(os.getpid(), 9),
            RankError,
            "1 was killed by SIGKILL",
        ),
    ],
)
def test_a_failing_rank_ends_the_run_with_its_error(hook, rank, fail, error, message):
    before = psutil.Process().children()
    failing = on(**{hook: lambda t: t.global_rank == rank and fail()})
    with pytest.raises(error, match=message):
        trainer(devices=3, callbacks=[failing]).fit(Scored(), values(range(9)), values(range(9)))
    assert set(psutil.Process().children()) <= set(before)


def test_a_loss_that_is_not_finite_on_one_rank():
    with pytest.raises(NonFiniteError, match="step 1"):
        two().fit(Line(), values([1, 1, 1, float("nan"), 1, 1]))


def test_ranks_die_with_their_parent():
    process = start_python(restless.__file__, "run", '{"devices": 2, "pause": 100}')
    next(line for line in process.stdout if line.startswith("step"))
    children = psutil.Process(process.pid).children()
    process.kill()
    process.communicate(timeout=60)  # The pipe closes only when the other rank has gone too.
    assert len(children) == 1


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_predictions_keep_their_order(strategy):
    for data in (values(range(11), 2), list(values(range(11), 2))):
        predictions = trainer(devices=4, strategy=strategy).predict(Scored(), data)
        assert torch.cat(predictions).tolist() == list(range(11))


@pytest.mark.parametrize(
    ("strategy", "stop", "moments"),
    [
        ("ddp", stop_by_crash, [4, 8, 17]),
        ("fsdp", stop_by_crash, [11]),
        ("ddp", stop_by_signal, [7]),
        pytest.param("ddp", stop_by_crash, range(3, 22), marks=pytest.mark.soak),
    ],
)
def test_resume_is_exact(strategy, stop, moments):
    options = {"devices": 2, "strategy": strategy}
    restless.fit("whole", **options)
    for done in moments:
        stop(f"{done}", done, **options)
        restless.fit(f"{done}", ckpt_path="last", seed=1, **options)
        assert restless.outcome(f"{done}") == restless.outcome("whole")


def wide():
    return nn.Sequential(nn.Linear(4, 331), nn.Linear(331, 331), nn.Tanh(), nn.Linear(331, 2))


def test_fsdp_leaves_a_users_attributes_alone():
    model = Regressor()
    model.use_hooks = True
    trainer(devices=2, strategy="fsdp").fit(model, pairs())
    assert model.use_hooks is True


def test_fsdp_checkpoints_are_sharded_and_resume_on_other_ranks():
    def fit(ranks, epochs):
        model = Regressor(partial(torch.optim.SGD, lr=0.001, momentum=0.9), wide)
        fitted = trainer(devices=ranks, max_epochs=epochs, strategy="fsdp" if ranks > 1 else "auto")
        fitted.fit(model, pairs(24, 6 // ranks), ckpt_path="last")
        return model, fitted

    model, fitted = fit(2, 1)
    path = fitted.checkpoint_callback.best_model_path
    assert (len(names_in(f"{path}.shards")), Path(path).stat().st_size < 50_000) == (2, True)
    assert [type(layer) for layer in model.net] == [type(layer) for layer in wide()]
    assert model(next(iter(pairs()))).shape == (4, 2)
    fitted.save_checkpoint("after.ckpt")
    checkpoint.save(checkpoint.load(path), "joined.ckpt")
    for name in ("after.ckpt", "joined.ckpt"):
        torch.testing.assert_close(torch.load(name)["state_dict"], model.state_dict())
    fit(3, 2)
    model, fitted = fit(1, 3)
    assert_same_weights(model, by_hand(Regressor(model.make_optimizer, wide), pairs(24, 6), 3))
    assert names_in(fitted.checkpoint_callback.dirpath) == ["epoch=2-step=12.ckpt"]


def test_the_number_of_ranks_cannot_change_inside_an_epoch():
    two(max_steps=1).fit(Line(), values(range(8)))
    with pytest.raises(CheckpointError, match="2 rank"):
        trainer().fit(Line(), values(range(8), 2), ckpt_path="last")


JOINING = """
import os, sys, torch
from tests.engine.models import Scored, trainer, values
torch.manual_seed(os.getpid())
model = Scored()
model.w.data += torch.rand(1) * int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
fitted = trainer(**eval(sys.argv[1]))
fitted.fit(model, values([1, 2, 6], 2, shuffle=True))
(result,) = fitted.test(dataloaders=values(range(1, 6)), verbose=False)
print(f"<{os.environ.get('RANK')} {fitted.world_size} {model.w.item():.1f} {result['test_score']}>")
"""


def test_joining_torchrun():
    Path("job.py").write_text(JOINING)
    launcher = ("-m", "torch.distributed.run", "--master-addr=127.0.0.1")
    port = f"--master-port={free_ports(1)[0]}"
    output = run_python(*launcher, port, "--nproc-per-node=2", "job.py", "{}")
    assert "<0 2 -3.0 3.0>" in output
    assert "<1 2 -3.0 3.0>" in output


@pytest.mark.parametrize(("launcher", "strategy"), [("slurm", "ddp"), ("by hand", "fsdp")])
def test_two_nodes_that_share_no_disk(launcher, strategy):
    arguments = repr({"devices": 1, "num_nodes": 2, "strategy": strategy})
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
    nodes = []
    for node in ("0", "1"):
        slurm = {"SLURM_NTASKS": "2", "SLURM_PROCID": node, "SLURM_NODEID": node}
        env = {**meeting, **(slurm if launcher == "slurm" else {"NODE_RANK": node})}
        Path(node).mkdir()
        nodes.append(start_python("-c", JOINING, arguments, env=env, cwd=node))
    for node in nodes:
        assert " 2 -3.0 3.0>" in node.communicate()[0]
    assert names_in("1") == []


def test_a_launcher_that_disagrees_with_the_arguments(monkeypatch):
    with pytest.raises(ConfigurationError, match="needs a launcher"):
        trainer(num_nodes=2).fit(Line(), values([1]))
    monkeypatch.setenv("SLURM_NODELIST", "gpu[07-09,12],other")
    assert placement.slurm_meeting_point()["MASTER_ADDR"] == "gpu07"
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigurationError, match="started 4 ranks"):
        two()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_batch_hooks_run_on_a_rank_that_has_run_out(strategy):
    def warm_up(t, m, batch, index):
        t.optimizers[0].param_groups[0]["lr"] = 1 + index

    def shrink(t, m, output, batch):
        assert "loss" in output
        m.w.data.mul_(0.5)
        t.save_checkpoint("own.ckpt")

    results = []
    for ranks in (1, 2):
        model = Line()
        model.validation_step = lambda batch: model.log("w", model.w)  # noqa: B023
        hooks = on(on_train_batch_start=warm_up, on_train_batch_end=shrink)
        arguments = {"strategy": strategy} if ranks > 1 else {}
        fitted = trainer(devices=ranks, callbacks=[hooks, WeightAveraging()], **arguments)
        fitted.fit(model, values(range(1, 6), 2 // ranks), values([1, 2]))
        results.append((model.w.item(), fitted.callback_metrics["w"].item()))
    assert results[1] == pytest.approx(results[0])


def test_monitoring_a_value_that_one_rank_logs():
    class Lonely(Scored):
        def training_step(self, batch, batch_idx):
            self.log("own", batch.mean(), on_epoch=True, rank_zero_only=True)
            return super().training_step(batch, batch_idx)

    callbacks = [ModelCheckpoint(monitor="own"), EarlyStopping("own", patience=1)]
    fitted = two(max_epochs=5, callbacks=callbacks)
    fitted.fit(Lonely(), values([1, 50, 3, 50]), values([1]))
    assert (fitted.current_epoch, callbacks[0].best_model_score) == (2, 2)


def test_gathering_uneven_data():
    class Gathering(Line):
        def test_step(self, batch, batch_idx):
            return batch

        def test_epoch_end(self, outputs):
            self.log("sum", self.all_gather(torch.cat(outputs)).view(-1).sum())

    assert two().test(Gathering(), values(range(1, 6))) == [{"sum": 15}]
    model = Gathering()
    model.test_step = lambda batch: model.all_gather(batch)
    with pytest.raises(ConfigurationError, match="no batch for"):
        two().test(model, values(range(1, 6)))


def test_new_ranks_set_up_their_own_data():
    class Divided(DataModule):
        def setup(self, stage):
            self.own = batches(*[[[1], [2]], [[6]]][self.trainer.global_rank])

        def test_dataloader(self):
            return self.own

    data = Divided()
    assert [two().test(Scored(), data) for _ in range(2)] == [[{"test_score": 3}]] * 2
