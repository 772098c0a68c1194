from tests.engine.models import Scored, trainer, values
from treadle import Callback, DataModule, Module
from treadle.callbacks import ModelCheckpoint
from treadle.hooks import DataHooks, ModuleHooks


def recording(base, names, label, calls):
    def recorder(name):
        def hook(self, *arguments):
            calls.append(f"{label}{name}")
            return getattr(base, name)(self, *arguments)

        return hook

    return type(base.__name__, (base,), {name: recorder(name) for name in names})


def public(cls):
    return [name for name, value in vars(cls).items() if callable(value) and name[0] != "_"]


class Data(DataModule):
    def train_dataloader(self):
        return values([1])

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


def record(entry, **arguments):
    calls = []
    own = ("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")
    steps = [n for n in public(Module) if "_model_" in n or n.endswith("_step")]
    shared = ("prepare_data", "setup", "teardown", "on_save_checkpoint")
    names = {*public(ModuleHooks), *shared, *own, *steps, "configure_optimizers"}
    callback_hooks = set(public(Callback)) - {"state_dict", "on_checkpoint_written"}
    closing = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")
    callbacks = [
        recording(ModelCheckpoint, closing, "checkpoint.", calls)(),
        recording(Callback, callback_hooks, "callback.", calls)(),
    ]
    model = recording(Scored, names, "", calls)()
    data = recording(Data, public(DataHooks), "data.", calls)()
    getattr(trainer(callbacks=callbacks, **arguments), entry)(model, data)
    return calls


def both(*names):
    return [call for name in names for call in (f"callback.{name}", name)]


TRANSFER = [
    "data.on_before_batch_transfer",
    "data.transfer_batch_to_device",
    "data.on_after_batch_transfer",
]
OPENING = [
    "configure_callbacks",
    "data.prepare_data",
    "prepare_data",
    "data.setup",
    *both("setup"),
    "configure_model",
]
CLOSING = ["data.teardown", *both("teardown")]


def evaluation(word):
    scored = word != "predict"
    return [
        f"on_{word}_model_eval",
        *both(f"on_{word}_start", "on_epoch_start", f"on_{word}_epoch_start"),
        *TRANSFER,
        *both(f"on_{word}_batch_start"),
        f"{word}_step",
        *[f"{word}_step_end"] * scored,
        *both(f"on_{word}_batch_end"),
        *[f"{word}_epoch_end"] * scored,
        *both(f"on_{word}_epoch_end", "on_epoch_end", f"on_{word}_end"),
        *["checkpoint.on_validation_end"] * (word == "validation"),
        f"on_{word}_model_train",
    ]


def test_fit():
    assert record("fit", num_sanity_val_steps=1) == [
        *OPENING,
        "configure_optimizers",
        *both("on_fit_start"),
        "data.val_dataloader",
        "callback.on_sanity_check_start",
        *evaluation("validation"),
        "callback.on_sanity_check_end",
        "data.train_dataloader",
        *both("on_train_start", "on_epoch_start", "on_train_epoch_start"),
        *TRANSFER,
        *both("on_train_batch_start"),
        "training_step",
        "training_step_end",
        *both("on_before_zero_grad"),
        "optimizer_zero_grad",
        *both("on_before_backward"),
        "backward",
        *both("on_after_backward", "on_before_optimizer_step"),
        "configure_gradient_clipping",
        "optimizer_step",
        *both("on_train_batch_end"),
        "checkpoint.on_train_batch_end",
        *evaluation("validation"),
        "training_epoch_end",
        *both("on_train_epoch_end", "on_epoch_end"),
        "checkpoint.on_train_epoch_end",
        "callback.on_save_checkpoint",
        "data.on_save_checkpoint",
        "on_save_checkpoint",
        *both("on_train_end"),
        "checkpoint.on_train_end",
        *both("on_fit_end"),
        *CLOSING,
    ]


def test_validate_test_and_predict():
    stages = [("validate", "val", "validation"), ("test",) * 3, ("predict",) * 3]
    for entry, loader, word in stages:
        assert record(entry) == [*OPENING, f"data.{loader}_dataloader", *evaluation(word), *CLOSING]
