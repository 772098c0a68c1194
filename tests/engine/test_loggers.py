from pathlib import Path
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.engine.models import Crash, Line, Regressor, crash_after, pairs, rows, trainer, values
from treadle.callbacks import ModelCheckpoint
from treadle.loggers import CSVLogger, Logger, TensorBoardLogger


def scalars(folder):
    events = EventAccumulator(folder, purge_orphaned_data=False).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


@pytest.mark.parametrize("done", [5, 7, 11])
def test_both_loggers_continue_without_gaps_or_repeats(done):
    def fit(root, extra=(), ckpt_path=None):
        loggers = [CSVLogger(root), TensorBoardLogger(root, "board")]
        callbacks = [*extra, ModelCheckpoint(every_n_train_steps=3)]
        fitted = trainer(max_epochs=2, log_every_n_steps=1, logger=loggers, callbacks=callbacks)
        fitted.fit(Regressor(), pairs(), pairs(), ckpt_path=ckpt_path)
        return rows(fitted), scalars(f"{root}/board/version_0")

    with pytest.raises(Crash):
        fit("cut", [crash_after(done)])
    table, board = fit("cut", ckpt_path="last")
    assert (table, board) == fit("whole")
    assert [step for step, _ in board["train_loss_step"]] == list(range(12))


def test_a_new_fit_in_a_fixed_folder_sets_the_old_log_aside():
    for _ in range(2):
        fitted = trainer(logger=CSVLogger(".", "logs", "mine"))
        fitted.fit(Regressor(), pairs())
    fitted.validate(dataloaders=pairs())
    assert len(rows(fitted)) == 2
    assert Path("logs/mine/earlier/0/metrics.csv").read_text().count("\n") == 2


def test_names_stay_text_and_credentials_stay_out():
    class Secretive(Line):
        def __init__(self, api_key, source, pad_token):
            super().__init__()
            self.save_hyperparameters()

        def on_train_epoch_end(self):
            self.log("=SUM(A1), or so", 1)

    fitted = trainer()
    fitted.fit(Secretive("hunter2", "https://me:hunter2@host/x", "<pad>"), values([1]))
    assert "'=SUM(A1), or so" in rows(fitted)[0]
    written = Path(fitted.log_dir, "hparams.yaml").read_text()
    assert "hunter2" not in written
    assert "<pad>" in written


def test_a_logger_of_ones_own():
    calls = []

    class Own(Logger):
        def log_metrics(self, metrics, step=None):
            calls.append((step, sorted(metrics)))

        def finalize(self, status):
            calls.append(status)

    fitted = trainer(logger=Own())
    fitted.fit(Regressor(), pairs())
    assert calls == [(5, ["epoch", "train_loss_epoch"]), "success"]
    assert Path("checkpoints/epoch=0-step=6.ckpt").exists()


def test_a_mock_logger_and_the_silent_one_of_a_quick_run():
    logger = mock.Mock()
    trainer(logger=logger).fit(Regressor(), pairs())
    assert logger.log_metrics.call_count == 1
    model = Line()
    model.on_train_start = lambda: model.seen.append(model.logger.experiment.add_text("a", "b"))
    trainer(fast_dev_run=True).fit(model, values([1]))
    assert model.seen == [None, [1]]
