import argparse
import collections
import dataclasses
import enum
import os
import resource
import shutil
import signal
import threading
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.engine.models import (
    Crash,
    Line,
    Regressor,
    Scored,
    Scripted,
    assert_same_weights,
    crash_after,
    names_in,
    on,
    pairs,
    rows,
    start_python,
    trainer,
    values,
)
from treadle import checkpoint, storage
from treadle.callbacks import ModelCheckpoint
from treadle.errors import CheckpointError, ConfigurationError


def fit_scores(scores, ckpt_path=None, root=".", **options):
    callback = ModelCheckpoint(**{"monitor": "score", **options})
    fitted = trainer(max_epochs=len(scores), callbacks=[callback], default_root_dir=root)
    fitted.fit(Scripted(scores), values([1]), values([1]), ckpt_path=ckpt_path)
    return callback


class Improving(Scored):
    def training_step(self, batch, batch_idx):
        self.log("falling", -self.global_step)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("validation", [None, values([1])])
def test_the_default_keeps_one(validation):
    trainer().fit(Line(), values([1]))
    trainer(max_epochs=5).fit(Scored(), values([1]), validation)
    assert names_in("lightning_logs/version_1/checkpoints") == ["epoch=4-step=5.ckpt"]
    assert trainer(enable_checkpointing=False).checkpoint_callbacks == []


@pytest.mark.parametrize("save_last", [False, True])
@pytest.mark.parametrize("monitor", [None, "falling"])
@pytest.mark.parametrize(
    ("epochs", "interval", "n"), [(1, 1.0, 1), (2, 1.0, 2), (1, 0.25, 4), (2, 0.3, 6)]
)
def test_the_number_of_saves(epochs, interval, n, monitor, save_last):
    callback = ModelCheckpoint(monitor=monitor, save_last=save_last)
    fitted = trainer(max_epochs=epochs, val_check_interval=interval, callbacks=[callback])
    with mock.patch("torch.save") as save, mock.patch("torch.load") as load:
        fitted.fit(Improving(), values(range(64)), values([1]))
    assert (save.call_count, load.call_count) == (2 * n + 1 if save_last else n, 0)
    assert all(hasattr(call.args[1], "write") for call in save.call_args_list)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    scores=st.lists(st.sampled_from([1.0, 2.0, 3.0, 4.0, float("nan")]), min_size=1, max_size=6),
    size=st.sampled_from([-1, 0, 1, 2]),
    mode=st.sampled_from(["min", "max"]),
)
def test_only_strictly_better_scores_displace_and_nan_never_ranks(scores, size, mode):
    callback = fit_scores(scores, save_top_k=size, mode=mode, filename="{epoch}", save_last=True)
    ranked = [epoch for epoch, score in enumerate(scores) if score == score]
    ranked.sort(key=lambda epoch: scores[epoch] * (1 if mode == "min" else -1))
    kept = [f"epoch={epoch}.ckpt" for epoch in (ranked if size == -1 else ranked[:size])]
    assert names_in(callback.dirpath) == sorted([*kept, "last.ckpt"])
    assert sorted(Path(path).name for path in callback.best_k_models) == sorted(kept)
    assert Path(callback.best_model_path).name == (kept[0] if kept else "")
    assert callback.best_model_score == (scores[ranked[0]] if kept else None)
    assert torch.load(callback.last_model_path)["epoch"] == len(scores) - 1


def test_file_names():
    callback = fit_scores([0.25], dirpath="kept", filename="{epoch:02d}-{score:.1f}")
    assert callback.best_model_path == str(Path("kept/epoch=00-score=0.2.ckpt").absolute())
    fit_scores([3, 2, 1], dirpath="fixed", filename="best")
    assert names_in("fixed") == ["best.ckpt"]
    fit_scores([3, 2, 1], dirpath="fixed", filename="best")
    assert names_in("fixed") == ["best-v1.ckpt", "best.ckpt"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every_n_train_steps": 5}, [5, 10]),
        ({"every_n_epochs": 2}, [6, 12]),
        ({"every_n_epochs": 2, "every_n_train_steps": 4}, [4, 6, 8, 12]),
        ({"train_time_interval": timedelta(0)}, range(1, 13)),
        ({"train_time_interval": timedelta(hours=1)}, []),
        ({"monitor": "falling", "every_n_train_steps": 5}, [5, 10]),
        ({"monitor": "score", "every_n_train_steps": 5}, [6, 12]),
    ],
)
def test_triggers(tmp_path, options, steps):
    callback = ModelCheckpoint(filename="{step}", save_top_k=-1, **options)
    trainer(max_epochs=4, callbacks=[callback]).fit(Improving(), values([1, 2, 3]), values([1]))
    assert {path.name for path in tmp_path.rglob("*.ckpt")} == {f"step={n}.ckpt" for n in steps}


def test_a_score_ranks_the_weights_that_it_was_measured_on():
    class Shifting(Line):
        def validation_step(self, batch, batch_idx):
            self.log("w", self.w)

        def on_train_epoch_end(self):
            self.w.data += 100

    callback = ModelCheckpoint(monitor="w", save_top_k=-1)
    trainer(max_epochs=2, callbacks=[callback]).fit(Shifting(), values([1]), values([1]))
    assert list(callback.best_k_models.values()) == [-1, 98]
    for path, score in callback.best_k_models.items():
        assert torch.load(path)["state_dict"]["w"] == score
    resumed = Shifting()
    trainer(max_epochs=2).fit(resumed, values([1]), ckpt_path=callback.best_model_path)
    assert resumed.w.item() == 198


@pytest.mark.parametrize("validation", [None, values([1])])
def test_a_monitor_that_is_never_logged(validation):
    fitted = trainer(callbacks=[ModelCheckpoint(monitor="loss")])
    with pytest.raises(ConfigurationError, match=r"'loss'.*never logged.*'falling'"):
        fitted.fit(Improving(), values([1]), validation)


def test_a_fit_cut_short_always_leaves_its_work():
    for monitor, name in [
        (None, "epoch=0-step=2.ckpt"),
        ("falling", "epoch=0-step=2.ckpt"),
        ("score", "last.ckpt"),
    ]:
        callback = ModelCheckpoint(monitor=monitor)
        trainer(max_steps=2, callbacks=[callback]).fit(Improving(), values(range(9)), values([1]))
        assert names_in(callback.dirpath) == [name]


def test_a_copied_folder_keeps_its_ranking_and_the_old_one_is_untouched():
    def contents():
        return {path: path.read_bytes() for path in Path("old").rglob("*") if path.is_file()}

    fit_scores([0.3], root="old", save_last=True)
    before = contents()
    shutil.copytree("old", "new")
    callback = fit_scores([0.3, 0.9], "last", root="new", save_last=True)
    assert callback.best_model_score == pytest.approx(0.3)
    assert Path(callback.best_model_path).is_relative_to(Path("new").absolute())
    last = "old/lightning_logs/version_0/checkpoints/last.ckpt"
    assert fit_scores([0.3, 0.1], last, root="third").best_model_score == pytest.approx(0.1)
    assert contents() == before


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Config:
    folder: Path
    sizes: tuple


class Configured(Line):
    def __init__(self, path, rate, loss, colour, config, layer, function, note="none"):
        super().__init__()
        self.save_hyperparameters()


def test_a_file_is_plain_data_and_hyperparameters_come_back():
    given = {
        "path": Path("a/b"),
        "rate": np.float32(0.5),
        "loss": nn.CrossEntropyLoss(torch.ones(2), label_smoothing=0.1),
        "colour": Colour.RED,
        "config": Config(Path("c"), (1, np.int64(2))),
        "layer": nn.ReLU,
        "function": nn.functional.gelu,
    }
    fitted = trainer()
    fitted.fit(Configured(**given), values([2]))
    path = fitted.checkpoint_callback.best_model_path
    raw = torch.load(path, weights_only=True)
    keys = {"epoch", "global_step", "state_dict", "optimizer_states", "lr_schedulers", "callbacks"}
    assert keys <= raw.keys()
    assert (raw["treadle"]["format_version"], raw["hyper_parameters"]["path"]) == (1, "a/b")
    loaded = Configured.load_from_checkpoint(path, note="new")
    loss = loaded.hparams.pop("loss")
    assert (type(loss), loss.label_smoothing) == (nn.CrossEntropyLoss, 0.1)
    del given["loss"]
    assert (loaded.hparams, loaded.w.item()) == ({**given, "note": "new"}, -2)


def test_a_hyperparameter_with_no_plain_form_must_be_passed_again():
    class Wrapping(Line):
        def __init__(self, transform=None, skipped=1):
            super().__init__()
            self.save_hyperparameters(ignore="skipped")

    fitted = trainer()
    fitted.fit(Wrapping(lambda x: x), values([1]))
    path = fitted.checkpoint_callback.best_model_path
    with pytest.raises(CheckpointError, match="transform="):
        Wrapping.load_from_checkpoint(path)
    assert Wrapping.load_from_checkpoint(path, transform=abs).hparams == {"transform": abs}


def test_hyperparameters_given_as_one_namespace_or_through_a_subclass():
    class Base(Line):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters(options)

    fitted = trainer()
    fitted.fit(Base(argparse.Namespace(rate=1, depth=2)), values([1]))
    loaded = Base.load_from_checkpoint(fitted.checkpoint_callback.best_model_path, depth=3)
    assert loaded.hparams == {"rate": 1, "depth": 3}

    class Child(Configured):
        def __init__(self, extra, **rest):
            super().__init__(*range(7), **rest)

    assert Child("x", note="y").hparams.items() >= {"extra": "x", "note": "y", "rate": 1}.items()


def test_state_keeps_its_types():
    state = {
        "recent": collections.deque([1, 2], 3),
        "seen": {1, 2},
        "lists": collections.defaultdict(list, a=[(b"x", range(3))]),
    }
    checkpoint.save({"state_dict": {}, "own": state, "array": np.eye(2)[::-1]}, "x.ckpt")
    loaded = checkpoint.load("x.ckpt")
    assert (loaded["own"], loaded["own"]["recent"].maxlen) == (state, 3)
    assert (loaded["own"]["lists"]["new"], loaded["array"].tolist()) == ([], [[0, 1], [1, 0]])
    with pytest.raises(CheckpointError, match=r"object at \['own'\]\[0\]"):
        checkpoint.save({"state_dict": {}, "own": [object()]}, "x.ckpt")


@pytest.mark.parametrize("saved_compiled", [False, True])
@pytest.mark.parametrize("loaded_compiled", [False, True])
def test_a_compiled_submodule(saved_compiled, loaded_compiled):
    def build(compiled):
        model = Regressor(net=lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)))
        model.net = torch.compile(model.net, backend="eager") if compiled else model.net
        return model

    first, second, fitted = build(saved_compiled), build(loaded_compiled), trainer()
    fitted.fit(first, pairs())
    path = fitted.checkpoint_callback.best_model_path
    assert list(torch.load(path)["state_dict"]) == list(build(False).state_dict())
    trainer().fit(second, pairs(), ckpt_path=path)
    torch.testing.assert_close([*first.state_dict().values()], [*second.state_dict().values()])


def test_weights_only():
    callback = fit_scores([1], save_weights_only=True)
    assert "optimizer_states" not in torch.load(callback.best_model_path)
    with pytest.raises(CheckpointError, match="load_from_checkpoint"):
        fit_scores([1], callback.best_model_path)


def test_the_loop_goes_on_while_a_copy_is_written():
    trained_on, save = threading.Event(), torch.save

    def slow_save(state, file):
        assert trained_on.wait(30)
        save(state, file)

    release = on(on_train_batch_end=lambda t: t.global_step == 3 and trained_on.set())
    callback = ModelCheckpoint(every_n_train_steps=2)
    with mock.patch("torch.save", slow_save):
        trainer(callbacks=[release, callback]).fit(Line(), values([1, 1, 1]))
    assert torch.load(callback.best_model_path)["state_dict"]["w"] == -2


def test_no_thread_outlives_a_fit_or_a_later_save():
    before, fitted = set(threading.enumerate()), trainer(max_epochs=3)
    fitted.fit(Line(), values([1]))
    fitted.save_checkpoint("later.ckpt")
    with pytest.raises(Crash):
        trainer(max_epochs=3, callbacks=[crash_after(2)]).fit(Line(), values([1]))
    assert set(threading.enumerate()) <= before


def test_large_tensors_of_one_shape_keep_their_own_values():
    def net():
        return nn.Sequential(
            *(nn.Linear(a, b) for a, b in [(4, 600), (600, 600), (600, 600), (600, 2)])
        )

    model, fitted = Regressor(net=net), trainer(max_epochs=2)
    fitted.fit(model, pairs(8))
    saved = torch.load(fitted.checkpoint_callback.best_model_path)
    live = model.state_dict(), fitted.optimizers[0].state_dict()["state"]
    torch.testing.assert_close((saved["state_dict"], saved["optimizer_states"][0]["state"]), live)


def test_a_folder_that_cannot_be_written_fails_the_fit():
    Path("file").touch()
    with pytest.raises(CheckpointError, match="Could not write"):
        fit_scores([1], dirpath="file/below")


def test_a_full_disk_fails_the_fit_and_spares_the_previous_file():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(t):
        if t.current_epoch == 1 and t.checkpoint_callback.best_model_path:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

    callback = ModelCheckpoint("kept", "model")
    fitted = trainer(
        max_epochs=3, logger=False, callbacks=[on(on_train_epoch_start=fill), callback]
    )
    try:
        with pytest.raises(CheckpointError, match="File too large"):
            fitted.fit(Line(), values([1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names_in("kept") == ["model.ckpt"]
    assert checkpoint.load(callback.best_model_path)["global_step"] == 1


def test_a_kill_while_saving_spares_the_previous_file():
    script = """
import os, torch
from tests.engine.models import Line, trainer, values
from treadle.callbacks import ModelCheckpoint
save = torch.save
def dying(state, file):
    if state["global_step"] == 2:
        file.write(b"half"); file.flush(); os.kill(os.getpid(), 9)
    save(state, file)
torch.save = dying
trainer(max_epochs=3, callbacks=[ModelCheckpoint("kept", "model")]).fit(Line(), values([1]))
"""
    process = start_python("-c", script)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert checkpoint.load("kept/model.ckpt")["global_step"] == 1
    resumed = trainer(max_epochs=3, callbacks=[ModelCheckpoint("kept", "model")])
    resumed.fit(Line(), values([1]), ckpt_path="last")
    assert names_in("kept") == ["model.ckpt"]


def test_a_resume_finishes_a_save_that_was_cut_short():
    write = checkpoint.files.write

    def failing(state, path):
        if state["epoch"] == 1 and path.endswith("last.ckpt"):
            raise CheckpointError("cut")
        write(state, path)

    with mock.patch.object(checkpoint.files, "write", failing), pytest.raises(CheckpointError):
        fit_scores([2, 1, 3], dirpath="kept", save_last=True)
    fit_scores([2, 1, 3], "last", dirpath="kept", save_last=True)
    assert names_in("kept") == ["epoch=1-step=2.ckpt", "last.ckpt"]


class Booby:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def flip_a_weight(path):
    data = path.read_bytes()
    path.write_bytes(data.replace(np.float32(-1).tobytes(), np.float32(-7).tobytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("a,b\n1,2\n"), "not a checkpoint"),
        (flip_a_weight, "checksum"),
        (lambda path: torch.save({"w": torch.ones(1)}, path), "no 'state_dict'"),
        (lambda path: torch.save({"state_dict": {}, "x": Booby()}, path), "pickled"),
        (lambda path: torch.save({**torch.load(path), "state_dict": {"v": 1}}, path), "do not fit"),
        (
            lambda path: torch.save({"state_dict": {}, "treadle": {"format_version": 99}}, path),
            "Upgrade",
        ),
        (Path.unlink, "no checkpoint at"),
    ],
)
def test_a_bad_file_is_a_clear_error(damage, message):
    path = Path(fit_scores([1]).best_model_path)
    damage(path)
    with pytest.raises(CheckpointError, match=message):
        fit_scores([1, 1], path)
    assert not Path("unpickled").exists()


def test_automatic_resume_falls_back_and_says_so(capsys):
    callback = fit_scores([1, 2, 3], save_last=True)
    os.truncate(callback.last_model_path, 500)
    fit_scores([1, 2, 3], "last")
    printed = capsys.readouterr()
    assert "Falling back" in printed.err
    assert "Resuming from step 1" in printed.out
    for path in Path(callback.dirpath).iterdir():
        os.truncate(path, 500)
    with pytest.raises(CheckpointError, match="damaged"):
        fit_scores([1, 2, 3], "last")


def test_last_is_the_newest_run_even_if_an_older_one_got_further():
    fit_scores([3, 2, 1], dirpath="shared")
    for path in Path("shared").iterdir():
        os.utime(path, (0, 0))
    fit_scores([5], dirpath="shared")
    assert fit_scores([5, 6], "last", dirpath="shared").best_model_score == 5


def test_checkpoints_and_logs_on_s3(s3_url):
    def fit(root, epochs, ckpt_path=None):
        torch.manual_seed(0)
        model, callback = Regressor(), ModelCheckpoint(monitor="val_loss", save_last=True)
        fitted = trainer(max_epochs=epochs, default_root_dir=root, callbacks=[callback])
        fitted.fit(model, pairs(shuffle=True), pairs(), ckpt_path=ckpt_path)
        return model, fitted

    whole, local = fit(".", 3)
    fit(s3_url, 2)
    resumed, remote = fit(s3_url, 3, "last")
    assert_same_weights(whole, resumed, exact=True)
    folder = f"{s3_url}/lightning_logs/version_0"
    assert storage.list_names(f"{folder}/checkpoints") == ["epoch=2-step=18.ckpt", "last.ckpt"]
    assert_same_weights(whole, Regressor.load_from_checkpoint(f"{folder}/checkpoints/last.ckpt"))
    log = Path(local.log_dir, "metrics.csv").read_bytes()
    assert (len(rows(local)), storage.read_bytes(f"{folder}/metrics.csv")) == (6, log)
    with pytest.raises(CheckpointError, match="Could not write"):
        remote.save_checkpoint("s3://treadle/" + "k" * 2000)


def test_a_resume_spares_the_named_file_later_ones_and_other_runs():
    first = fit_scores([1], dirpath="named").best_model_path
    fit_scores([1, 0], first, dirpath="named")
    assert names_in("named") == ["epoch=0-step=1.ckpt", "epoch=1-step=2.ckpt"]
    fit_scores([1, -1], first, dirpath="named")
    assert "epoch=1-step=2-v1.ckpt" in names_in("named")

    other = Path(fit_scores([0], dirpath="shared", filename="best").best_model_path)
    before = other.read_bytes()
    fit_scores([5], dirpath="shared", filename="best")
    fit_scores([5, 4], "last", dirpath="shared", filename="best")
    assert (other.read_bytes(), names_in("shared")) == (before, ["best-v1.ckpt", "best.ckpt"])


def test_callbacks_keep_their_own_state_in_any_order():
    def fit(epochs, order):
        callbacks = [ModelCheckpoint("kept", "all-{epoch}", save_top_k=-1), ModelCheckpoint("kept")]
        fitted = trainer(max_epochs=epochs, callbacks=callbacks[::order])
        fitted.fit(Line(), values([1]), ckpt_path="last")

    fit(2, 1)
    fit(3, -1)
    assert names_in("kept") == [*(f"all-epoch={n}.ckpt" for n in range(3)), "epoch=2-step=3.ckpt"]


def test_a_modules_own_callback_keeps_its_ranking_for_test():
    model, fitted = Scored(), trainer()
    model.configure_callbacks = lambda: ModelCheckpoint(monitor="score")
    fitted.fit(model, values([1]), values([1]))
    fitted.test(dataloaders=values([1]))
    assert fitted.ckpt_path == fitted.checkpoint_callback.best_model_path
    assert [callback.monitor for callback in fitted.checkpoint_callbacks] == ["score"]
