from functools import partial

import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim import SGD, Adam, AdamW

from tests.engine.models import Line, Regressor, Stream, assert_same_weights, pairs, rows, trainer
from tests.engine.test_distributed import Manual


class Scheduled(Regressor):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "batch_size": len(batch[0])}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Branching(Regressor):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss * 2 if loss > 2 else loss


class Measured(Regressor):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        self.error(self(batch), batch[1])
        self.log("error", self.error, on_epoch=True)
        return super().training_step(batch, batch_idx)


def normed():
    return nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 2))


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("build", "arguments", "said"),
    [
        (
            partial(Scheduled, partial(AdamW, weight_decay=0.1), normed),
            {"gradient_clip_val": 1},
            "",
        ),
        (
            partial(
                Regressor, partial(SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1)
            ),
            {},
            "",
        ),
        (Branching, {}, "the update is not compiled with the step, because torch.compile reports"),
        (Regressor, {"accumulate_grad_batches": 2}, "gradients are accumulated"),
        soak(partial(Regressor, partial(Adam, weight_decay=0.1)), {}, ""),
        soak(
            partial(Regressor, partial(SGD, lr=0.1)),
            {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
            "",
        ),
        soak(Manual, {}, "only the submodules"),
        (Measured, {}, "updates a torchmetrics object"),
    ],
)
def test_compiled_training_equals_eager(capsys, build, arguments, said):
    results = []
    for compile in (False, True):
        model = build()
        fitted = trainer(max_epochs=2, compile=compile, log_every_n_steps=1, **arguments)
        fitted.fit(model, pairs(), pairs())
        results.append((model, rows(fitted)))
    assert_same_weights(results[0][0], results[1][0])
    assert results[1][1] == [pytest.approx(row, rel=1e-3) for row in results[0][1]]
    warned = capsys.readouterr().err
    assert said in warned if said else "compile=True" not in warned


def test_a_compiled_run_resumes_exactly():
    def fit(ckpt_path=None, **arguments):
        torch.manual_seed(0)
        model = Regressor(net=lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 2)))
        trainer(compile=True, **arguments).fit(model, pairs(shuffle=True), ckpt_path=ckpt_path)
        return model

    whole = fit()
    fit(max_steps=2)
    assert_same_weights(whole, fit("last"), exact=True)


@pytest.mark.soak
def test_a_compiled_step_may_ask_for_a_streams_last_batch():
    class Closing(Line):
        def training_step(self, batch, batch_idx):
            return self.w * batch * (10 if self.trainer.is_last_batch else 1)

    model = Closing()
    trainer(compile=True, max_epochs=2).fit(model, Stream([1, 2, 3]))
    assert model.w.item() == -2 * (1 + 2 + 30)
