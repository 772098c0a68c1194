import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data

from tests.engine.models import Line, Scored, rows, trainer, values
from treadle.callbacks import ModelCheckpoint
from treadle.data.length import batch_length
from treadle.errors import ConfigurationError


class Logging(Line):
    def __init__(self, log):
        super().__init__()
        self.log_batch = log

    def training_step(self, batch, batch_idx):
        self.log_batch(self, batch)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log_batch(self, batch)


def test_defaults_names_and_destinations():
    def log(module, batch):
        prefix = "" if module.training else "val_"
        module.log(f"{prefix}plain", batch.mean())
        module.log(f"{prefix}both", batch.mean(), on_step=True, on_epoch=True, prog_bar=True)
        module.log_dict({f"{prefix}hidden": 1}, logger=False)

    fitted = trainer(log_every_n_steps=2, callbacks=[ModelCheckpoint(monitor="both_epoch")])
    fitted.fit(Logging(log), values([1, 2, 3, 6, 8], 2), values([4, 6]))
    assert fitted.callback_metrics == {
        "plain": 8,
        "both": 4,
        "both_step": 8,
        "both_epoch": 4,
        "hidden": 1,
        "val_plain": 5,
        "val_both": 5,
        "val_both_step": 6,
        "val_both_epoch": 5,
        "val_hidden": 1,
    }
    on_bar = {"both_step": 8, "both_epoch": 4, "val_both_step": 6, "val_both_epoch": 5}
    assert fitted.progress_bar_metrics == on_bar
    assert fitted.logged_metrics == {**on_bar, "plain": 8, "val_plain": 5}
    assert rows(fitted) == [
        {"epoch": 0, "step": 1, "plain": 4.5, "both_step": 4.5},
        {"epoch": 0, "step": 0, "val_both_step": 4},
        {"epoch": 0, "step": 1, "val_both_step": 6},
        {"epoch": 0, "step": 2, "val_plain": 5, "val_both_epoch": 5},
        {"epoch": 0, "step": 2, "both_epoch": 4},
    ]
    assert fitted.checkpoint_callback.best_model_score == 4


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(-99, 99), min_size=1, max_size=30), st.integers(1, 9))
def test_epoch_results_do_not_depend_on_the_batch_size(numbers, size):
    def log(module, batch):
        module.log("mean", batch.mean())
        module.log("sum", batch.sum().item(), reduce_fx="sum")
        module.log("max", batch.max().long(), reduce_fx=torch.max)
        module.log("min", np.float32(batch.min()), reduce_fx="min")

    (result,) = trainer(logger=False).validate(Logging(log), values(numbers, size), verbose=False)
    expected = {"mean": np.mean(numbers), "sum": sum(numbers), "max": max(numbers)}
    assert result == pytest.approx({**expected, "min": min(numbers)}, abs=1e-4)


def test_weights_precision_and_later_changes():
    def log(module, batch):
        module.log("weighted", batch.mean(), batch_size=batch.sum())
        module.log("half", torch.tensor(1.0, dtype=torch.bfloat16), reduce_fx="sum")
        module.log("count", 2**24 + 1, reduce_fx="max")
        value = torch.ones(())
        module.log("changed", value)
        value += 5

    (result,) = trainer().validate(Logging(log), values([1, 3] * 300), verbose=False)
    assert result == {"weighted": 2.5, "half": 600, "count": 2**24 + 1, "changed": 1}


GRAPHS = Batch.from_data_list([Data(x=torch.ones(5, 1))] * 3)


@pytest.mark.parametrize(
    ("batch", "length"),
    [
        ({"step": torch.tensor(1), "x": torch.ones(3, 9)}, 3),
        (GRAPHS, 3),
        ({"graphs": [GRAPHS]}, 3),
        (["a", "b", "c"], 3),
        ((["a", "b", "c"], None), 3),
        (((torch.ones(3, 1), torch.ones(3, 2)), (torch.ones(3), torch.ones(3))), 3),
        (([torch.ones(1, 9)] * 3, [{"boxes": torch.ones(n, 4)} for n in (2, 5, 7)]), 3),
        (object(), None),
    ],
)
def test_batch_length(batch, length):
    assert batch_length(batch) == length


def test_metric_objects_are_computed_and_reset_for_each_pass():
    def log(module, batch):
        module.metric(batch)
        module.log("train" if module.training else "val", module.metric, on_epoch=True)

    model = Logging(log)
    model.metric = torchmetrics.MeanMetric()
    fitted = trainer(max_epochs=2, num_sanity_val_steps=1, val_check_interval=1)
    fitted.fit(model, values([1, 2, 6], 2), values([10, 20, 60], 2))
    expected = {"train": 3, "train_step": 6, "train_epoch": 3, "val": 30}
    assert fitted.callback_metrics == pytest.approx(expected)
    assert model.metric.update_count == 0
    assert trainer().validate(model, values([7]), verbose=False) == [{"val": 7}]
    trainer().fit(model, values([1]))


def test_a_metric_collection():
    def log(module, batch):
        module.metrics.update(batch, torch.zeros_like(batch))
        module.log_dict(module.metrics)

    model = Logging(log)
    parts = {"mae": torchmetrics.MeanAbsoluteError(), "mse": torchmetrics.MeanSquaredError()}
    model.metrics = torchmetrics.MetricCollection(parts, prefix="val_")
    for _ in range(2):
        results = trainer().validate(model, values([1, 2, 6], 2), verbose=False)
        assert results == [pytest.approx({"val_mae": 3, "val_mse": 41 / 3})]


def test_epoch_hooks_read_the_means_and_may_log_more():
    class Derived(Scored):
        def on_validation_epoch_end(self):
            self.log("double", self.trainer.callback_metrics["score"] * 2)

    assert trainer().validate(Derived(), values([1, 2])) == [{"score": 1.5, "double": 3}]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (lambda m, batch: m.log("x", batch), r"shape \(2,\)"),
        (lambda m, batch: m.log("x", "text"), "one number"),
        (lambda m, batch: m.log("x", 1, reduce_fx=torch.median), "not supported"),
        (lambda m, batch: m.log("x", 1, on_step=False, on_epoch=False), "on_epoch=True"),
    ],
)
def test_bad_values(log, message):
    with pytest.raises(ConfigurationError, match=message):
        trainer().validate(Logging(log), values([1, 2], 2))


def test_logging_where_nothing_would_report_it():
    model = Line()
    with pytest.warns(UserWarning, match="outside"):
        model.log("x", 1)
    model.on_train_end = lambda: model.log("x", 1)
    with pytest.raises(ConfigurationError, match="this hook"):
        trainer().fit(model, values([1]))


def test_an_object_logged_only_per_step_is_reset_too():
    def log(module, batch):
        module.metric(batch)
        module.log("sum", module.metric)

    model, totals = Logging(log), []
    model.metric = torchmetrics.SumMetric()
    model.on_train_epoch_end = lambda: totals.append(model.metric.compute())
    trainer(max_epochs=3).fit(model, values([1, 2]))
    assert totals == [3, 3, 3]


def test_a_module_inside_a_module_can_log_and_a_logged_step_sets_the_axis():
    def log(module, batch):
        module.inner.log_dict({"inner": module.inner.global_step, "step": 70})

    model, fitted = Logging(log), trainer(log_every_n_steps=2)
    model.inner = Line()
    fitted.fit(model, values([1, 2]))
    assert rows(fitted) == [{"epoch": 0, "step": 70, "inner": 1}]
