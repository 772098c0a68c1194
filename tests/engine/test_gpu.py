from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.engine import restless
from tests.engine.models import Line, Regressor, assert_same_weights, pairs, trainer, values
from tests.engine.test_resume import stop_by_crash
from treadle import DataModule, checkpoint

pytestmark = pytest.mark.gpu
on_gpu = partial(trainer, accelerator="cuda", devices=1)


def several(**arguments):
    return pytest.param({"devices": 2, **arguments}, marks=pytest.mark.multi_gpu)


class Classifier(Regressor):
    def loss(self, batch):
        assert batch[0].device == self.device == self.net.weight.device
        return nn.functional.cross_entropy(self(batch), batch[1])

    def test_step(self, batch, batch_idx):
        self.log("accuracy", (self(batch).argmax(1) == batch[1]).float().mean())


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"precision": "bf16-mixed"},
        {"precision": "16-mixed"},
        {"precision": "bf16-mixed", "compile": True},
        {"strategy": "ddp"},
        {"strategy": "fsdp"},
        {"devices": [0, 0]},
        several(),
        several(strategy="fsdp", precision="bf16-mixed"),
    ],
    ids=str,
)
def test_three_classes_in_three_epochs(arguments):
    labels = torch.arange(600) % 3
    data = DataLoader(TensorDataset(torch.eye(3)[labels] * 3 + torch.randn(600, 3), labels), 20)
    model = Classifier(partial(torch.optim.AdamW, lr=0.05), lambda: nn.Linear(3, 3))
    fitted = on_gpu(max_epochs=3, **arguments)
    fitted.fit(model, data, data)
    assert fitted.test(dataloaders=data)[0]["accuracy"] > 0.8
    assert model.device.type == "cpu"
    assert all(tensor.is_cpu for tensor in torch.load(fitted.ckpt_path)["state_dict"].values())


@pytest.mark.parametrize("arguments", [{}, several()], ids=str)
def test_a_custom_batch_is_moved_by_the_hook(arguments):
    class Box:
        def __init__(self, items):
            self.tensor = torch.stack(items)

    class Boxes(DataModule):
        def train_dataloader(self):
            return values([3, 3], 2, collate_fn=Box)

        def transfer_batch_to_device(self, batch, device):
            return super().transfer_batch_to_device(batch.tensor, device)

    model, devices = Line(), []
    model.on_train_batch_start = lambda batch: devices.append(batch.device.type)
    on_gpu(**arguments).fit(model, Boxes())
    assert (devices, model.w.item()) == (["cuda"], -3)


@pytest.mark.parametrize(
    "optimizer", [partial(torch.optim.SGD, lr=0.05, momentum=0.9), torch.optim.AdamW]
)
@pytest.mark.parametrize(
    "arguments", [{}, {"compile": True}, {"accumulate_grad_batches": 2}], ids=str
)
def test_a_gpu_gives_the_cpus_result(optimizer, arguments):
    models = Regressor(optimizer), Regressor(optimizer)
    for model, make in zip(models, (trainer, on_gpu), strict=True):
        torch.manual_seed(0)
        options = arguments if make is on_gpu else {**arguments, "compile": False}
        make(max_epochs=3, **options).fit(model, pairs(22, shuffle=True), pairs())
    assert_same_weights(*models)


@pytest.mark.parametrize("precision", ["32", "16-mixed"])
def test_resume_is_exact(precision):
    options = {"accelerator": "cuda", "devices": 1, "precision": precision, "deterministic": True}
    restless.fit("whole", **options)
    for done in (4, 8, 11, 17):
        stop_by_crash(f"{done}", done, **options)
        restless.fit(f"{done}", ckpt_path="last", seed=1, **options)
        assert restless.outcome(f"{done}") == restless.outcome("whole")


def test_a_checkpoint_resumes_on_the_other_kind_of_device():
    for epochs, make in enumerate((on_gpu, trainer, on_gpu), 1):
        fitted = make(max_epochs=epochs)
        fitted.fit(model := Regressor(), pairs(), ckpt_path="last")
    trainer(max_epochs=3).fit(whole := Regressor(), pairs())
    assert_same_weights(model, whole)
    assert checkpoint.load(fitted.checkpoint_callback.best_model_path)["global_step"] == 18


def test_the_steps_never_wait_for_the_gpu():
    class Watched(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if 2 <= batch_idx < 40 else "default")

    try:
        fitted = on_gpu(gradient_clip_val=1, precision="bf16-mixed")
        fitted.fit(Watched(), pairs(200, shuffle=True))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert fitted.global_step == 50
