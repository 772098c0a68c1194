import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

from tests.engine.models import (
    Line,
    Regressor,
    Scored,
    Scripted,
    Stream,
    assert_same_weights,
    batches,
    by_hand,
    names_in,
    on,
    pairs,
    trainer,
    values,
)
from treadle.errors import ConfigurationError, NonFiniteError


def weight_after(data, model=None, **arguments):
    model = model or Line()
    trainer(**arguments).fit(model, data)
    return model.w.item()


@pytest.mark.parametrize("data", [values(range(1, 6)), DataLoader(Stream(range(1, 6)))])
def test_a_short_window(data):
    assert weight_after(data, accumulate_grad_batches=4) == -7.5


def test_uneven_micro_batches():
    assert weight_after(batches([1, 2, 3], [10]), accumulate_grad_batches=2) == pytest.approx(-4)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    groups=st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=5), min_size=1, max_size=7),
    size=st.integers(1, 5),
)
def test_any_window_equals_one_batch(groups, size):
    windows = [[n for g in groups[i : i + size] for n in g] for i in range(0, len(groups), size)]
    expected = -sum(sum(window) / len(window) for window in windows)
    arguments = {"accumulate_grad_batches": size, "enable_checkpointing": False, "logger": False}
    assert weight_after(batches(*groups), **arguments) == pytest.approx(expected, abs=1e-4)


def test_a_returned_batch_size_is_the_weight_and_unknown_ones_are_equal():
    class Tokens(Line):
        def training_step(self, batch, batch_idx):
            return {"loss": self.w * batch["value"], **batch.get("extra", {})}

    data = [{"value": 1, "extra": {"batch_size": 3}}, {"value": 5, "extra": {"batch_size": 1}}]
    assert weight_after(data, Tokens(), accumulate_grad_batches=2) == pytest.approx(-2)
    assert weight_after([{"value": 1}, {"value": 5}], Tokens(), accumulate_grad_batches=2) == -3


@pytest.mark.parametrize("automatic", [True, False])
def test_an_fp16_overflow_skips_the_update_its_scheduler_and_the_step(automatic):
    class Halving(Line):
        automatic_optimization = automatic

        def training_step(self, batch, batch_idx):
            loss = (self.w.half() * batch.half()).float().mean()
            if not automatic:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def on_before_optimizer_step(self, optimizer):
            self.seen.append(optimizer.param_groups[0]["lr"])

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model, fitted = Halving(), trainer(precision="16-mixed")
    fitted.fit(model, values([100, 1, 1]))
    assert model.seen == ([1, 0.5] if automatic else [1, 1])
    assert (fitted.global_step, model.w.item()) == (2, -sum(model.seen))


def test_bf16_covers_the_step():
    dtypes = []
    model = Regressor()
    model.net.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    trainer(precision="bf16-mixed").fit(model, pairs(4), pairs(4))
    assert dtypes == [torch.bfloat16] * 2
    assert trainer(precision="auto").precision in ("bf16-mixed", "32-true")


@pytest.mark.parametrize("automatic", [True, False])
def test_global_step_counts_rounds_not_optimizers(automatic):
    class Five(Line):
        automatic_optimization = automatic

        def __init__(self):
            super().__init__()
            self.parts = nn.ParameterList(torch.zeros(()) for _ in range(5))

        def training_step(self, batch, batch_idx):
            self.seen.append(batch_idx)
            if automatic:
                return sum(self.parts)
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                assert sum(part.requires_grad for part in self.parts) == 1
                self.manual_backward(sum(self.parts))
                optimizer.step()
                self.untoggle_optimizer(optimizer)
            return None

        def configure_optimizers(self):
            return [SGD([part], lr=1) for part in self.parts]

    model = Five()
    with warnings.catch_warnings(action="error", category=UserWarning):
        trainer(max_epochs=None, max_steps=100).fit(model, values(range(30)))
    assert len(model.seen) == 100
    assert [part.item() for part in model.parts] == [-100] * 5


def test_train_and_eval_modes():
    def modes_in_training(model):
        seen = []
        look = on(on_train_batch_start=lambda t, m: seen.append([p.training for p in m.net]))
        trainer(max_epochs=2, callbacks=[look]).fit(model, pairs(4), pairs(4))
        return seen

    def net():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))

    assert modes_in_training(Regressor(net=net).eval()) == [[True, True, True]] * 2
    model = Regressor(net=net)
    model.net[0].eval()
    assert modes_in_training(model) == [[False, True, True]] * 2


def test_a_hook_set_to_none_is_absent():
    class Validating(Scored):
        def val_dataloader(self):
            return values([1])

    for name in ("validation_step", "val_dataloader"):
        model, fitted = Validating(), trainer()
        setattr(model, name, None)
        fitted.fit(model, values([1]))
        assert (fitted.global_step, fitted.callback_metrics) == (1, {})


def test_backward_takes_as_many_arguments_as_it_names():
    class Short(Line):
        def backward(self, loss):
            super().backward(loss * 2)

    class Long(Line):
        def backward(self, loss, optimizer, optimizer_idx):
            assert (type(optimizer), optimizer_idx) == (SGD, 0)
            super().backward(loss * 3, optimizer, optimizer_idx)

    class Open(Line):
        def backward(self, loss, *args, **kwargs):
            (loss * 4).backward(*args, **kwargs)

    assert [weight_after(values([1]), cls()) for cls in (Short, Long, Open)] == [-2, -3, -4]


def test_a_hook_that_needs_more_arguments_is_named():
    model = Line()
    model.training_step = lambda batch, batch_idx, optimizer_idx: None
    with pytest.raises(ConfigurationError, match="training_step requires optimizer_idx"):
        trainer().fit(model, values([1]))


def test_step_end_and_epoch_end():
    class Flow(Line):
        def training_step(self, batch, batch_idx):
            self.output = super().training_step(batch, batch_idx)
            return self.output

        def training_step_end(self, output):
            assert output is self.output
            assert output.grad_fn is not None
            return output * 10

        def training_epoch_end(self, outputs):
            self.outputs = outputs

    model, fitted = Flow(), trainer()
    fitted.fit(model, values([1, 2]))
    assert model.w.item() == -30
    assert [list(output) for output in model.outputs] == [["loss"]] * 2
    assert not any(output["loss"].requires_grad for output in model.outputs)
    assert fitted.callback_metrics == fitted.progress_bar_metrics == {}


def test_outputs_are_kept_only_for_an_epoch_end_hook():
    class Dicts(Line):
        def training_step(self, batch, batch_idx):
            assert self.trainer.current_run.outputs == []
            return {"loss": super().training_step(batch, batch_idx), "more": [self.w * 2]}

    fitted = trainer()
    fitted.fit(Dicts(), values([1, 2]))
    assert fitted.callback_metrics == {"loss": -2}


def test_none_from_the_step_or_the_loader():
    class Skipping(Line):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch.item() % 2 else None

        def training_epoch_end(self, outputs):
            assert len(outputs) == 2

    model, fitted = Skipping(), trainer(max_epochs=2)
    with pytest.warns(UserWarning, match="None") as caught:
        fitted.fit(model, [None, *values([1, 2, 3, 4]), None])
    assert [str(warning.message).split(",")[0] for warning in caught] == [
        "train_dataloader yielded None",
        "training_step returned None",
    ]
    assert (model.w.item(), fitted.global_step) == (-8, 4)


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_a_window_that_ends_in_a_skipped_batch_still_updates():
    assert weight_after([*values([3]), None], accumulate_grad_batches=2) == -3


def test_minus_one_skips_the_rest_of_the_epoch():
    model = Line()
    model.on_train_batch_start = lambda batch, batch_idx: -1 if batch_idx == 2 else None
    assert weight_after(values([1, 2, 3, 4]), model, max_epochs=2) == -6


@pytest.mark.parametrize(
    ("form", "rate"),
    [
        (lambda o, s: o, 1),
        (lambda o, s: (o,), 1),
        (lambda o, s: ([o], []), 1),
        (lambda o, s: ([o], [s]), 1 / 4),
        (lambda o, s: {"optimizer": o, "lr_scheduler": s}, 1 / 4),
        (lambda o, s: ({"optimizer": o, "lr_scheduler": {"scheduler": s, "frequency": 2}},), 1 / 2),
        (lambda o, s: ([o], [{"scheduler": s, "interval": "step"}]), 1 / 16),
    ],
)
def test_forms_of_configure_optimizers(form, rate):
    model = Line()
    optimizer = SGD(model.parameters(), lr=1)
    model.configure_optimizers = lambda: form(optimizer, lr_scheduler.StepLR(optimizer, 1, 0.5))
    trainer(max_epochs=2, accumulate_grad_batches=2).fit(model, values([1, 1, 1]))
    assert optimizer.param_groups[0]["lr"] == rate


@pytest.mark.parametrize(("every", "rate"), [(1, 1 / 8), (2, 1 / 2)])
def test_a_plateau_scheduler_sees_each_measurement_once(every, rate):
    class Plateau(Scripted):
        monitor = "score"

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": self.monitor}

    fitted = trainer(max_epochs=4, check_val_every_n_epoch=every)
    fitted.fit(Plateau([1] * 4), values([1]), values([1]))
    assert fitted.optimizers[0].param_groups[0]["lr"] == rate
    Plateau.monitor = "sore"
    with pytest.raises(ConfigurationError, match=r"never logged.*\['score'\]"):
        trainer().fit(Plateau([1]), values([1]), values([1]))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lbfgs(accumulate):
    def lbfgs(parameters):
        return torch.optim.LBFGS(parameters, lr=0.3, max_iter=3)

    model, fitted = Regressor(lbfgs).double(), trainer(accumulate_grad_batches=accumulate)
    first_loss = model.loss([tensor.double() for tensor in next(iter(pairs(8, 8)))]).item()
    model.on_after_batch_transfer = lambda batch: [tensor.double() for tensor in batch]
    fitted.fit(model, pairs(8, 8 // accumulate))
    data = [[tensor.double() for tensor in batch] for batch in pairs(8, 8)]
    assert_same_weights(model, by_hand(Regressor(lbfgs).double(), data))
    assert fitted.callback_metrics["train_loss_epoch"] == pytest.approx(first_loss)


def test_manual_optimisation_has_schedulers_and_refuses_what_it_cannot_honour():
    class Manual(Line):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            assert isinstance(optimizer, SGD)
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.clip_gradients(optimizer, 2, "value")
            optimizer.step()
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]

    assert weight_after(values([8, 1]), Manual()) == -2.5
    with pytest.raises(ConfigurationError, match="automatic"):
        weight_after(values([1]), Manual(), gradient_clip_val=1)


def test_a_loss_that_is_not_finite_names_its_step_and_spares_the_checkpoint():
    class Diverging(Line):
        def training_step(self, batch, batch_idx):
            return self.w * (float("nan") if self.global_step == 4 else 1)

    fitted = trainer(max_epochs=5)
    with pytest.raises(NonFiniteError, match="at step 4"):
        fitted.fit(Diverging(), values([1, 1, 1]))
    assert names_in(fitted.checkpoint_callback.dirpath) == ["epoch=0-step=3.ckpt"]


def test_weights_that_are_not_finite_are_never_written():
    spoil = on(on_train_epoch_end=lambda t, m: t.current_epoch and m.w.data.fill_(float("inf")))
    model, fitted = Line(), trainer(max_epochs=3, callbacks=[spoil])
    model.register_buffer("mask", torch.tensor([float("-inf")]))
    with pytest.raises(NonFiniteError, match="weights of w"):
        fitted.fit(model, values([1]))
    assert names_in(fitted.checkpoint_callback.dirpath) == ["epoch=0-step=1.ckpt"]
    assert fitted.checkpoint_callback.best_model_path.endswith("epoch=0-step=1.ckpt")


def test_no_tensor_is_read_per_step(monkeypatch):
    reads = []
    for name in ("item", "tolist", "__float__", "__bool__", "__int__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, f=original: reads.append(1) or f(t))
    trainer(enable_progress_bar=True).fit(Regressor(), pairs(1000, 1))
    assert len(reads) < 100
