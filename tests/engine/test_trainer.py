import time
from datetime import timedelta

import pytest
import torch

from tests.engine.models import (
    Line,
    Regressor,
    Scored,
    Scripted,
    Stream,
    names_in,
    on,
    pairs,
    run_python,
    trainer,
    values,
)
from treadle import DataModule, LightningDataModule, LightningModule, Module, Trainer
from treadle.callbacks import ModelCheckpoint, ModelSummary
from treadle.errors import ConfigurationError
from treadle.settings import translate_lightning_1


def validated_after(data, **arguments):
    steps = []
    watch = on(on_validation_start=lambda t: steps.append(t.global_step))
    trainer(callbacks=[watch], enable_checkpointing=False, **arguments).fit(
        Scored(), data, values([1])
    )
    return steps


def test_lightning_names_are_the_same_classes():
    assert (LightningModule, LightningDataModule) == (Module, DataModule)


@pytest.mark.parametrize(
    ("count", "arguments", "expected"),
    [
        (64, {"val_check_interval": 0.3}, [19, 38, 57]),
        (100, {"val_check_interval": 0.29}, [29, 58, 87]),
        (3, {"val_check_interval": 0.01}, [1, 2, 3]),
        (5, {"val_check_interval": 2, "max_epochs": 2}, [2, 4, 7, 9]),
        (3, {"val_check_interval": 4, "check_val_every_n_epoch": None, "max_epochs": 3}, [4, 8]),
        (2, {"check_val_every_n_epoch": 2, "max_epochs": 5}, [4, 8]),
        (8, {"limit_train_batches": 4, "val_check_interval": 0.5}, [2, 4]),
        (4, {"limit_val_batches": 0}, []),
    ],
)
def test_when_validation_runs(count, arguments, expected):
    assert validated_after(values(range(count)), **arguments) == expected


def test_a_stream_validates_when_it_ends():
    data = torch.utils.data.DataLoader(Stream(range(5)))
    assert validated_after(data, max_epochs=2) == [5, 10]
    assert validated_after(data, limit_train_batches=9) == [5]
    assert (validated_after(data, max_steps=5), validated_after(data, max_steps=4)) == ([5], [])
    assert validated_after(data, val_check_interval=2) == [2, 4]
    with pytest.raises(ConfigurationError, match="no length"):
        validated_after(data, val_check_interval=0.5)


@pytest.mark.parametrize(
    ("arguments", "steps", "epochs"),
    [
        ({"max_epochs": 3}, 30, 3),
        ({"max_epochs": None, "max_steps": 25}, 25, 2),
        ({"max_epochs": 2, "max_steps": 25}, 20, 2),
        ({"max_steps": 0}, 0, 0),
        ({"max_epochs": 0}, 0, 0),
        ({"limit_train_batches": 0.001}, 1, 1),
        ({"limit_train_batches": 0.5}, 5, 1),
        ({"limit_train_batches": 1}, 1, 1),
        ({"limit_train_batches": 0}, 0, 0),
        ({"max_epochs": 2, "accumulate_grad_batches": 4}, 6, 2),
    ],
)
def test_limits(arguments, steps, epochs):
    fitted = trainer(**arguments)
    fitted.fit(Line(), values(range(10)))
    assert (fitted.global_step, fitted.current_epoch) == (steps, epochs)
    assert fitted.estimated_stepping_batches == steps


def test_should_stop_waits_for_min_epochs():
    stop = on(on_train_batch_end=lambda t: setattr(t, "should_stop", t.global_step >= 2))
    for min_epochs, steps in [(None, 2), (2, 8)]:
        fitted = trainer(max_epochs=9, min_epochs=min_epochs, callbacks=[stop])
        fitted.fit(Line(), values(range(4)))
        assert fitted.global_step == steps


def test_max_time_counts_the_time_before_a_resume():
    slow = on(on_train_batch_end=lambda: time.sleep(0.02))
    first = trainer(max_epochs=None, max_time=timedelta(seconds=0.2), callbacks=[slow])
    first.fit(Line(), values(range(1000)))
    assert first.global_step <= 11
    second = trainer(max_epochs=None, max_time={"seconds": 0.2})
    second.fit(Line(), values(range(1000)), ckpt_path="last")
    assert second.global_step == first.global_step or not first.global_step
    assert trainer(max_time="01:02:03:04").max_time == timedelta(1, 2 * 3600 + 184)


@pytest.mark.parametrize(("given", "count"), [(True, 1), (3, 3)])
def test_fast_dev_run_leaves_no_files(tmp_path, given, count):
    fitted = trainer(fast_dev_run=given, max_epochs=9, num_sanity_val_steps=2)
    fitted.fit(Scored(), values(range(9)), values(range(9)))
    fitted.test(dataloaders=values(range(9)), verbose=False)
    assert (fitted.global_step, fitted.num_val_batches) == (count, [count])
    assert fitted.num_test_batches == [count]
    assert names_in(tmp_path) == []


def test_overfit_batches_repeats_the_same_ones():
    model = Line()
    trainer(overfit_batches=2, max_epochs=2).fit(model, values(range(9), 2, shuffle=True))
    assert model.seen == [[0, 1], [2, 3]] * 2


def test_what_is_readable():
    seen = []

    def look(t):
        flags = (t.sanity_checking, t.validating, t.testing)
        seen.append((t.state.status, t.state.fn, t.state.stage, flags))

    hooks = dict.fromkeys(["on_train_start", "on_validation_start", "on_test_start"], look)
    model, val = Scored(), values(range(3))
    fitted = trainer(callbacks=[on(**hooks)], num_sanity_val_steps=2)
    assert fitted.state.status == "initializing"
    fitted.fit(model, values([1]), val)
    fitted.test(model, [val, values([1])], verbose=False)
    assert seen == [
        ("running", "fit", "sanity_check", (True, False, False)),
        ("running", "fit", "train", (False, False, False)),
        ("running", "fit", "validate", (False, True, False)),
        ("running", "test", "test", (False, False, True)),
    ]
    assert fitted.state.finished
    assert fitted.lightning_module is model
    assert fitted.val_dataloaders is val
    assert fitted.test_dataloaders[0] is val
    counts = (fitted.num_sanity_val_batches, fitted.num_val_batches, fitted.num_test_batches)
    assert counts == ([2], [3], [3, 1])
    ranks = (fitted.global_rank, fitted.local_rank, fitted.node_rank, fitted.world_size)
    assert (ranks, fitted.is_global_zero) == ((0, 0, 0, 1), True)
    assert isinstance(fitted.optimizers[0], torch.optim.SGD)
    assert fitted.checkpoint_callbacks == [fitted.checkpoint_callback]
    assert fitted.strategy.broadcast({"a": 1}) == {"a": 1}
    assert fitted.strategy.all_gather(torch.ones(2)).tolist() == [1, 1]


def test_an_error_reaches_on_exception_and_the_state():
    errors = []
    failing = on(on_train_start=lambda: 1 / 0, on_exception=lambda t, m, e: errors.append(e))
    fitted = trainer(callbacks=[failing])
    with pytest.raises(ZeroDivisionError) as raised:
        fitted.fit(Line(), values([1]))
    assert errors == [raised.value]
    assert (fitted.state.status, fitted.state.finished) == ("interrupted", False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_epoch": 1}, "Did you mean max_epochs"),
        ({"detect_anomaly": True}, "no argument detect_anomaly"),
        ({"max_epochs": 1.5}, "whole number"),
        ({"limit_val_batches": 1.5}, "share"),
        ({"precision": "bf16-true"}, "precision"),
        ({"strategy": "deepspeed"}, "strategy"),
        ({"accelerator": "tpu"}, "accelerator"),
        ({"devices": 0}, "devices"),
        ({"accelerator": "cuda", "devices": 99}, "sees"),
        ({"profiler": "advanced"}, "profiler"),
        ({"max_time": "3 hours"}, "DD:HH:MM:SS"),
        ({"gradient_clip_algorithm": "l1"}, "'norm' or 'value'"),
        ({"callbacks": [ModelCheckpoint]}, "instance"),
        ({"callbacks": [ModelCheckpoint()], "enable_checkpointing": False}, "Drop either"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        trainer(**arguments)


def test_lightning_1_spellings():
    translated = translate_lightning_1({"gpus": 2, "accelerator": "dp"})
    assert translated == {"accelerator": "cuda", "devices": 2, "strategy": "ddp"}
    old = Trainer(
        gpus=0, weights_summary=None, checkpoint_callback=False, reload_dataloaders_every_epoch=True
    )
    assert old.checkpoint_callbacks == []
    assert old.reload_dataloaders_every_n_epochs == 1
    assert not any(isinstance(callback, ModelSummary) for callback in old.callbacks)
    assert trainer(accelerator="ddp").strategy.name == "ddp"


def test_test_says_which_weights_it_uses(capsys):
    class Weight(Scripted):
        def test_step(self, batch, batch_idx):
            self.log("w", self.w)

    model = Weight([3, 1, 2])
    fitted = trainer(max_epochs=3, callbacks=[ModelCheckpoint(monitor="score")])
    fitted.fit(model, values([1]), values([1]))
    assert fitted.test(model, values([1])) == [{"w": -3}]
    assert "present weights" in capsys.readouterr().out
    assert fitted.test(dataloaders=values([1])) == [{"w": -2}]
    assert "epoch=1-step=2.ckpt" in capsys.readouterr().out
    assert fitted.ckpt_path == fitted.checkpoint_callback.best_model_path
    later = trainer(callbacks=[ModelCheckpoint(monitor="score")])
    assert later.test(Weight([]), values([1]), ckpt_path="best") == [{"w": -2}]


def test_a_second_fit_continues_the_same_model_and_starts_another_afresh():
    model, fitted = Regressor(), trainer()
    fitted.fit(model, pairs())
    fitted.max_epochs = 2
    fitted.fit(model, pairs())
    other = Regressor()
    fitted.fit(other, pairs())
    assert fitted.global_step == 12
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_global_settings_hold_only_during_the_run():
    def settings():
        deterministic = torch.are_deterministic_algorithms_enabled()
        return torch.get_default_dtype(), deterministic, torch.backends.cudnn.benchmark

    before, threads, during = settings(), torch.get_num_threads(), []
    look = on(on_train_batch_end=lambda: during.append(settings()))
    model = Line()
    trainer(precision=64, deterministic=True, benchmark=True, callbacks=[look]).fit(
        model, values([0.1])
    )
    assert during == [(torch.float64, True, True)]
    assert (settings(), torch.get_num_threads()) == (before, threads)
    assert model.w.dtype == torch.float64


def test_the_engine_imports_little_and_keeps_no_model_alive():
    script = """
import gc, sys, weakref
import treadle
assert "torch" not in sys.modules
from treadle import Trainer
heavy = "prefect dvc boto3 pydantic torchmetrics torchvision rich torch._dynamo".split()
assert not sys.modules.keys() & heavy, sys.modules.keys() & heavy
import torch
from tests.engine.models import Regressor, pairs
from treadle.callbacks import EarlyStopping, WeightAveraging
gc.disable()
alive = []
for number in range(20):
    assert ("torch._dynamo" in sys.modules) == (number > 10)
    model = Regressor(torch.optim.RMSprop if number == 10 else None)
    callbacks = [EarlyStopping("val_loss"), WeightAveraging()]
    fitted = Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, profiler="simple")
    fitted.fit(model, pairs(), pairs())
    fitted.validate()
    assert model.trainer is fitted
    del fitted
    assert model.trainer is None
    alive += [weakref.ref(model), weakref.ref(model.net[0].weight)]
    del model
print("alive:", sum(reference() is not None for reference in alive))
"""
    assert run_python("-c", script).endswith("alive: 0\n")
