import json
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim import SGD, swa_utils

from tests.engine.models import Line, Regressor, Scored, Scripted, on, pairs, rows, trainer, values
from treadle.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateMonitor,
    ModelCheckpoint,
    ProgressBar,
    WeightAveraging,
)
from treadle.errors import ConfigurationError
from treadle.profilers import PyTorchProfiler, SimpleProfiler

NAN = float("nan")


@pytest.mark.parametrize(
    ("scores", "options", "arguments", "epochs"),
    [
        ([5, 4, 4, 4, 1, 1], {"patience": 2}, {}, 4),
        ([5, 4, 4, 3, 3, 3, 3], {"patience": 2}, {}, 6),
        ([1, 2, 1, 1], {"patience": 1, "mode": "max"}, {}, 3),
        ([5, 4.9, 4.8, 1], {"patience": 2, "min_delta": 0.5}, {}, 3),
        ([5, 4, 4, 1], {"patience": 0}, {}, 3),
        ([5, NAN, 1], {}, {}, 2),
        ([5, 2, 1], {"stopping_threshold": 3}, {}, 2),
        ([5, 9, 1], {"divergence_threshold": 8}, {}, 2),
        ([1] * 9, {"patience": 2}, {"check_val_every_n_epoch": 2}, 6),
        ([1] * 9, {"patience": 1}, {"min_epochs": 5}, 5),
    ],
)
def test_early_stopping(scores, options, arguments, epochs):
    callback = EarlyStopping("score", **options)
    for _ in range(2):  # A callback that is used again starts afresh.
        fitted = trainer(max_epochs=len(scores), callbacks=[callback], **arguments)
        fitted.fit(Scripted(scores), values([1]), values([1]))
        assert fitted.current_epoch == epochs


def test_early_stopping_on_a_training_value_or_a_missing_one():
    still = partial(Regressor, partial(SGD, lr=0))
    fitted = trainer(max_epochs=9, callbacks=[EarlyStopping("train_loss_epoch", patience=2)])
    fitted.fit(still(), pairs(), pairs())
    assert fitted.current_epoch == 3
    with pytest.raises(ConfigurationError, match="never logged"):
        trainer(callbacks=[EarlyStopping("accuracy")]).fit(still(), pairs(), pairs())


@pytest.mark.parametrize(
    ("interval", "expected"), [("step", [(1, 1 / 2), (3, 1 / 8)]), ("epoch", [(0, 1), (2, 1 / 2)])]
)
def test_learning_rate_monitor(interval, expected):
    class Halving(Line):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

    fitted = trainer(max_epochs=2, log_every_n_steps=2, callbacks=[LearningRateMonitor()])
    fitted.fit(Halving(), values([1, 1]))
    assert [(row["step"], row["lr-SGD"]) for row in rows(fitted)] == expected


@pytest.mark.parametrize(
    ("callback", "average"),
    [
        (WeightAveraging(), -2),
        (WeightAveraging(decay=0.5), -2.25),
        (WeightAveraging(avg_fn=swa_utils.get_ema_avg_fn(0.5)), -2.25),
        (WeightAveraging(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5)), -2.25),
        (EMAWeightAveraging(decay=0.5, update_every_n_steps=2), -2),
    ],
)
def test_the_average_is_validated_saved_and_kept_but_not_trained(callback, average):
    model = Line()
    model.validation_step = lambda: model.log("w", model.w)
    fitted = trainer(max_epochs=3, callbacks=[callback, ModelCheckpoint(monitor="w")])
    fitted.fit(model, values([1]), values([1]))
    saved = torch.load(fitted.checkpoint_callback.best_model_path)
    assert model.w == fitted.callback_metrics["w"] == saved["state_dict"]["w"] == average
    assert saved["current_model_state"]["w"] == -3


def test_progress_in_a_log_is_a_few_whole_lines(capsys):
    class Shown(Scored):
        def validation_step(self, batch, batch_idx):
            self.log("score", 0.25, prog_bar=True)

    trainer(max_epochs=50, enable_progress_bar=True, enable_checkpointing=False).fit(
        Shown(), values([1, 2]), values([1])
    )
    printed = capsys.readouterr().out
    lines = printed.splitlines()
    assert "\r" not in printed
    assert len(lines) < 25
    assert lines[-1].startswith("Epoch 50/50 batch 2/2")
    assert lines[-1].endswith("score=0.25")
    often = trainer(callbacks=[ProgressBar(log_every_seconds=0)], enable_progress_bar=True)
    often.fit(Shown(), values([1, 2]), values([1]))
    assert "Epoch 1/1 batch 1/2" in capsys.readouterr().out


def test_progress_in_a_terminal_redraws_one_line(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    slow = on(on_train_batch_start=lambda: time.sleep(0.11))
    trainer(enable_progress_bar=True, callbacks=[slow]).fit(Line(), values([1, 2]))
    printed = capsys.readouterr().out
    assert "\rEpoch 1/1 [##########----------] 1/2" in printed
    assert printed.count("\n") == 1


def test_model_summary(capsys):
    model = Regressor()
    model.net[2].requires_grad_(False)
    trainer(weights_summary="full").fit(model, pairs())
    printed = capsys.readouterr().out
    assert ["net.0", "Linear", "train", "40"] in [line.split() for line in printed.splitlines()]
    assert "58 parameters, 40 trainable" in printed


def test_the_simple_profiler_puts_time_where_it_was_spent():
    def slow_data():
        time.sleep(0.3)
        yield torch.ones(1)

    trainer().fit(Line(), values([1]))  # The first optimizer of a process imports much.
    profiler = SimpleProfiler()
    nested = on(on_before_optimizer_step=lambda: time.sleep(0.6))
    trainer(profiler=profiler, callbacks=[nested]).fit(Line(), slow_data())
    seconds = profiler.seconds
    assert seconds["hooks"] >= 0.6
    assert seconds["data"] >= 0.3
    assert 0 < seconds["step"] + seconds["update"] < 0.6


def test_the_torch_profiler_writes_a_trace_of_the_first_batches():
    profiler = PyTorchProfiler(batches=4)
    trainer(profiler=profiler).fit(Regressor(), pairs(80))
    assert profiler.trace_path == Path("lightning_logs/version_0/fit.pt.trace.json").absolute()
    names = [event["name"] for event in json.loads(profiler.trace_path.read_text())["traceEvents"]]
    assert 0 < names.count("treadle.update") <= 4
    assert "aten::linear" in names


def test_early_stopping_watches_the_epoch_mean_of_a_name_that_has_one():
    class Both(Scored):
        def training_step(self, batch, batch_idx):
            self.log("both", 0 if batch_idx else -self.current_epoch, on_epoch=True)
            return super().training_step(batch, batch_idx)

    fitted = trainer(max_epochs=6, callbacks=[EarlyStopping("both", patience=1)])
    fitted.fit(Both(), values([1, 2]), values([1]))
    assert fitted.current_epoch == 6
