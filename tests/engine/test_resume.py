import contextlib
import json
import os
import random
import signal
import time

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.engine import restless
from tests.engine.models import (
    Crash,
    Line,
    Regressor,
    Scored,
    Scripted,
    Stream,
    assert_same_weights,
    crash_after,
    names_in,
    on,
    pairs,
    rows,
    run_python,
    start_python,
    trainer,
    values,
)
from treadle.callbacks import EarlyStopping, ModelCheckpoint
from treadle.errors import CheckpointError
from treadle.loops import signals

TOTAL = restless.BATCHES * restless.EPOCHS


def when_done(batches, action):
    return on(
        on_train_batch_end=lambda t: t.current_run.progress.total_batches == batches and action(t)
    )


def stop_by_crash(root, done, **options):
    with pytest.raises(Crash):
        restless.fit(root, extra=[crash_after(done)], **options)


def stop_by_signal(root, done, **options):
    send = when_done(done, lambda t: t.global_rank or os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        restless.fit(root, extra=[send], **options)


def stop_by_request(root, done, **options):
    restless.fit(
        root, extra=[when_done(done, lambda t: setattr(t, "should_stop", True))], **options
    )


@pytest.mark.parametrize(
    ("stop", "options"),
    [
        (stop_by_crash, {}),
        (stop_by_crash, {"workers": 2}),
        (stop_by_crash, {"every": 100}),
        (stop_by_crash, {"interval": 1.0, "precision": "16-mixed"}),
        (stop_by_signal, {"interval": 1.0, "every": 100}),
        (stop_by_request, {"every": 100}),
    ],
)
def test_stopped_after_every_batch_of_three_epochs(stop, options):
    restless.fit("whole", **{**options, "workers": 0})
    expected = restless.outcome("whole")
    for done in range(1, TOTAL + 1):
        stop(f"{done}", done, **options)
        had_saved = any(
            name.endswith(".ckpt") for _, _, names in os.walk(f"{done}") for name in names
        )
        restless.fit(f"{done}", ckpt_path="last", seed=int(had_saved), **options)
        if not had_saved:
            os.system(f"rm -r {done}/lightning_logs/version_0")
        assert restless.outcome(f"{done}") == expected, f"stopped after batch {done}"


def test_stopped_by_max_steps_and_saved_afterwards():
    whole = restless.fit("whole")
    for steps in range(1, whole.global_step):
        restless.fit(f"{steps}", max_steps=steps).save_checkpoint("own.ckpt")
        resumed = restless.fit(f"{steps}", ckpt_path="own.ckpt", seed=1)
        assert_same_weights(resumed.lightning_module, whole.lightning_module, exact=True)
        assert rows(resumed) == rows(whole)


@pytest.mark.parametrize(
    ("kills", "options"),
    [
        (3, {"workers": 2}),
        pytest.param(10, {"workers": 0}, marks=pytest.mark.soak),
        pytest.param(10, {"workers": 2}, marks=pytest.mark.soak),
        pytest.param(6, {"devices": 2}, marks=pytest.mark.soak),
    ],
)
def test_kill_9_at_random_moments(kills, options):
    options, chance = {**options, "max_epochs": 3 * kills}, random.Random(kills)
    restless.fit("whole", **options)
    for _ in range(kills):
        process = start_python(restless.__file__, "killed", json.dumps({**options, "pause": 0.002}))
        steps = (line for line in process.stdout if line.startswith("step"))
        for _ in range(chance.randint(8, 14)):
            next(steps)
        time.sleep(chance.random() / 100)
        process.kill()
        process.stdout.close()
        assert process.wait() == -signal.SIGKILL
    assert "Resuming from step" in run_python(restless.__file__, "killed", json.dumps(options))
    assert restless.outcome("killed") == restless.outcome("whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_process_group(number):
    options = {"workers": 2, "every": 100, "max_epochs": 30}
    arguments = (restless.__file__, "stopped", json.dumps({**options, "pause": 0.05}))
    process = start_python(*arguments, start_new_session=True)
    next(line for line in process.stdout if line == "step 2\n")
    os.killpg(process.pid, number)
    output = process.communicate()[0]
    assert "last.ckpt" in output
    assert process.returncode == 143 if number == signal.SIGTERM else "KeyboardInterrupt" in output
    options["workers"] = 0
    restless.fit("stopped", ckpt_path="last", **options)
    restless.fit("whole", **options)
    assert restless.outcome("stopped") == restless.outcome("whole")


def test_a_signal_waits_for_the_update_and_saves_outside_the_ranking():
    before = signal.getsignal(signal.SIGINT)
    send = when_done(3, lambda t: os.kill(os.getpid(), signal.SIGINT))
    fitted = trainer(callbacks=[send], accumulate_grad_batches=2)
    with pytest.raises(KeyboardInterrupt):
        fitted.fit(Line(), values(range(9)))
    assert (fitted.global_step, fitted.checkpoint_callback.best_model_path) == (2, "")
    assert names_in(fitted.checkpoint_callback.dirpath) == ["last.ckpt"]
    assert signal.getsignal(signal.SIGINT) is before
    with pytest.raises(KeyboardInterrupt):
        trainer(
            callbacks=[send], enable_checkpointing=False, default_root_dir="off", logger=False
        ).fit(Line(), values(range(9)))
    assert not os.path.exists("off")  # noqa: PTH110


@pytest.mark.parametrize("how", ["crash", "signal"])
def test_a_validation_that_was_cut_runs_again_and_counts_once(monkeypatch, how):
    def stop(t):
        if how == "crash":
            raise Crash
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(signals, "VALIDATION_GRACE_SECONDS", 0)
    callbacks = [on(on_validation_batch_end=stop), ModelCheckpoint(every_n_train_steps=1)]
    with pytest.raises((Crash, SystemExit)):
        trainer(callbacks=callbacks).fit(Scored(), values([1]), values([0, 4, 4, 4]))
    model, resumed = Scored(), trainer()
    resumed.fit(model, values([1]), values([0, 4, 4, 4]), ckpt_path="last")
    assert (model.seen, rows(resumed)) == ([], [{"epoch": 0, "step": 0, "score": 3}])


def test_skipped_samples_are_not_read_again():
    read = []

    class Ids(Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            read.append(index)
            return torch.tensor(float(index))

    trainer(max_steps=2).fit(Line(), DataLoader(Ids(), 2))
    model = Line()
    trainer().fit(model, DataLoader(Ids(), 2), ckpt_path="last")
    assert (model.seen[0], read) == ([4, 5], list(range(10)))


class Shuffling(IterableDataset):
    def __iter__(self):
        return iter(torch.rand(10))


class Counting(IterableDataset):
    position = reads = 0

    def __iter__(self):
        while self.position < 10:
            self.position += 1
            self.reads += 1
            yield self.position + torch.rand(())
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class OwnSampler:
    def __init__(self):
        self.generator = random.Random(0)

    def __len__(self):
        return 10

    def __iter__(self):
        return (self.generator.randrange(10) for _ in range(10))


class Listing(Line):
    def on_after_batch_transfer(self, batch):
        return torch.cat(list(batch.values())) if isinstance(batch, dict) else batch


def seeded():
    return torch.Generator().manual_seed(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: values(range(10), 2, shuffle=True),
        lambda: values(range(10), 2, shuffle=True, generator=seeded()),
        lambda: values(range(10), 2, sampler=OwnSampler()),
        lambda: values(range(10), 2, sampler=torch.utils.data.WeightedRandomSampler([1] * 10, 10)),
        lambda: values(range(10), 2, sampler=torch.utils.data.DistributedSampler(range(10), 1, 0)),
        lambda: DataLoader(Shuffling(), 2),
        lambda: DataLoader(Shuffling(), 4, num_workers=2),
        lambda: DataLoader(Shuffling(), 5, num_workers=1, persistent_workers=True),
        lambda: DataLoader(Counting(), 2),
        lambda: (torch.rand(2) for _ in range(99)),
        lambda: {
            "a": values(range(5), shuffle=True),
            "b": values(range(9), 5, shuffle=True, generator=seeded()),
        },
    ],
)
def test_every_kind_of_loader_goes_on_where_it_was(make):
    def seen(ckpt_path=None, **arguments):
        torch.manual_seed(0 if ckpt_path is None else 1)
        model, data = Listing(), make()
        limit = 5 if hasattr(data, "__next__") else None
        trainer(max_epochs=2, limit_train_batches=limit, **arguments).fit(
            model, data, ckpt_path=ckpt_path
        )
        return model.seen

    whole = seen()
    assert whole[: len(whole) // 2] != whole[len(whole) // 2 :]
    for steps in range(1, len(whole)):
        assert seen(max_steps=steps) + seen("last") == whole


@pytest.mark.parametrize("kind", [Shuffling, Counting])
def test_asking_for_a_streams_last_batch_changes_no_draw_and_no_resume(kind):
    def steps(asks, ckpt_path=None, **arguments):
        torch.manual_seed(0)
        model, noted = Line(), []

        def note(trainer):
            last = asks and trainer.is_last_batch
            noted.append((last, torch.rand(()).item(), random.random()))

        fit = trainer(max_epochs=2, callbacks=[on(on_train_batch_start=note)], **arguments).fit
        fit(model, DataLoader(kind(), 2), ckpt_path=ckpt_path)
        return [(*one, batch) for one, batch in zip(noted, model.seen, strict=True)]

    whole = steps(asks=True)
    assert [step[0] for step in whole] == [False, False, False, False, True] * 2
    assert [step[1:] for step in whole] == [step[1:] for step in steps(asks=False)]
    for stop in range(1, 10):
        assert steps(True, max_steps=stop) + steps(True, "last") == whole


def test_a_stream_with_state_is_not_replayed():
    trainer(max_steps=3).fit(Line(), DataLoader(Counting(), 2))
    data = Counting()
    trainer().fit(Line(), DataLoader(data, 2), ckpt_path="last")
    assert data.reads == 4


def test_manual_gradients_survive():
    class EveryThird(Line):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    save = when_done(2, lambda t: t.save_checkpoint("own.ckpt"))
    trainer(callbacks=[save]).fit(EveryThird(), values([1, 2, 4]))
    model = EveryThird()
    trainer().fit(model, values([1, 2, 4]), ckpt_path="own.ckpt")
    assert (model.seen, model.w.item()) == ([[4]], -7)


def test_a_finished_run_trains_no_further():
    def fit(patience, **arguments):
        model = Scripted([1] * 9)
        fitted = trainer(callbacks=[EarlyStopping("score", patience=patience)], **arguments)
        fitted.fit(model, values([1, 1]), values([1]), ckpt_path="last")
        return len(model.seen)

    assert [fit(2, max_epochs=9), fit(2, max_epochs=9), fit(3, max_epochs=9)] == [6, 0, 2]
    assert [fit(99, max_epochs=5), fit(99, max_epochs=5)] == [2, 0]
    assert [fit(99, max_epochs=9, max_steps=13), fit(99, max_epochs=9, max_steps=13)] == [3, 0]


def test_data_may_change_at_an_epoch_boundary_only():
    trainer().fit(Line(), values([1, 2]))
    model = Line()
    trainer(max_epochs=9, max_steps=4).fit(model, values([7, 8, 9]), ckpt_path="last")
    assert model.seen == [[7], [8]]
    with pytest.raises(CheckpointError, match="middle of an epoch of 3 batches"):
        trainer(max_epochs=9).fit(Line(), values(range(5)), ckpt_path="last")


def test_resuming_an_older_checkpoint_overwrites_nothing():
    first = trainer(max_epochs=3, callbacks=[ModelCheckpoint(save_top_k=-1)])
    first.fit(Regressor(), pairs())
    log, folder = rows(first), first.checkpoint_callback.dirpath
    second = trainer(max_epochs=2)
    second.fit(Regressor(), pairs(), ckpt_path=f"{folder}/epoch=0-step=6.ckpt")
    assert (rows(first), rows(second), len(names_in(folder))) == (log, log[:2], 3)


def test_seeded_runs_agree_and_others_differ():
    def trained():
        model = Regressor(net=lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 2)))
        trainer().fit(model, pairs(shuffle=True))
        return model.net[1].weight

    first, second = trained(), trained()
    torch.manual_seed(0)
    assert torch.equal(first, trained())
    assert not torch.equal(first, second)


def test_a_stream_stopped_at_its_last_batch():
    trainer(max_steps=3).fit(Scored(), DataLoader(Stream([1, 2, 3])), values([5]))
    model, resumed = Scored(), trainer()
    resumed.fit(model, DataLoader(Stream([1, 2, 3])), values([5]), ckpt_path="last")
    assert (model.seen, resumed.callback_metrics, resumed.current_epoch) == ([], {"score": 5}, 1)


class Stacking(Line):
    """Keeps a list that no checkpoint holds, as Lightning's documentation suggests."""

    def on_train_epoch_end(self):
        self.log("mean", torch.stack([torch.tensor(batch) for batch in self.seen]).mean())


@pytest.mark.parametrize("how", ["max_steps", "step trigger", "signal"])
def test_epoch_end_hooks_never_run_with_no_batch_before_them(how):
    callbacks = {
        "step trigger": [ModelCheckpoint(every_n_train_steps=3)],
        "signal": [when_done(3, lambda t: os.kill(os.getpid(), signal.SIGTERM))],
    }
    limits = {"max_steps": 2} if how == "max_steps" else {}
    first = trainer(callbacks=callbacks.get(how), **limits)
    with contextlib.suppress(SystemExit):
        first.fit(Stacking(), values([1, 2, 3]))
    log, second = rows(first), trainer(**limits)
    second.fit(Stacking(), values([1, 2, 3]), ckpt_path="last")
    assert (second.global_step, rows(second)) == (first.global_step, log)


@pytest.mark.parametrize("saver", ["callback", "module", "validation"])
def test_saving_from_ones_own_hook(saver):
    class Halving(Scored):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()

        def validation_step(self, batch, batch_idx):
            self.total.update(batch)
            self.log("total", self.total)

        def on_validation_epoch_end(self):
            save(self.trainer, "validation")

        def on_train_epoch_end(self):
            self.optimizers().param_groups[0]["lr"] /= 2
            save(self.trainer, "module")

    def save(t, where="callback"):
        if where == saver and not t.current_epoch and not t.ckpt_path:
            t.save_checkpoint("own.ckpt")

    results = []
    for path in (None, "own.ckpt"):
        model = Halving()
        fitted = trainer(max_epochs=3, callbacks=[on(on_train_epoch_end=lambda t: save(t))])
        fitted.fit(model, values([1]), values([1, 2]), ckpt_path=path)
        results.append((model.w.item(), [row["total"] for row in rows(fitted)]))
    assert results == [(-1.75, [3, 3, 3])] * 2


def test_a_scheduler_inside_a_scheduler():
    class Wrapper(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.inner = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
            self.optimizer = optimizer

        def step(self):
            self.inner.step()

    class Wrapped(Line):
        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [Wrapper(optimizer)]

    for epochs in (2, 4):
        trainer(max_epochs=epochs).fit(model := Wrapped(), values([1]), ckpt_path="last")
    assert model.w.item() == -1.875


def test_resuming_a_finished_run_keeps_its_test_rows():
    first = trainer()
    first.fit(Scored(), values([1]), values([2]))
    first.test(dataloaders=values([3]))
    trainer().fit(Scored(), values([1]), values([2]), ckpt_path="last")
    assert [row.get("test_score") for row in rows(first)] == [None, 3]
