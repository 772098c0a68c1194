import argparse
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import DataLoader, random_split
from torch_geometric.data import Batch, Data

from tests.engine.models import Line, Scored, trainer, values
from treadle import DataModule, Module, Trainer, checkpoint
from treadle.errors import ConfigurationError

STAGES = ("fit", "validate", "test", "predict")


class Counting(DataModule):
    def __init__(self, folder: Path = Path("data"), size: int | None = 2, fancy: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.calls = []

    def prepare_data(self):
        self.calls.append("prepare")

    def setup(self, stage):
        self.calls.append(stage)

    def train_dataloader(self):
        self.calls.append(("train", self.trainer.current_epoch))
        return values([1, 2])

    def val_dataloader(self):
        self.calls.append(("val", self.trainer.current_epoch))
        return values([3])

    def test_dataloader(self):
        self.calls.append("test loader")
        return values([4])


def flags(data):
    return [stage for stage in STAGES if getattr(data, f"has_setup_{stage}")]


@pytest.mark.parametrize("cls", [DataModule, Counting, type("Sub", (Counting,), {})])
def test_flags_follow_calls_by_the_user(cls):
    data = cls()
    assert (data.has_prepared_data, flags(data)) == (False, [])
    data.prepare_data()
    data.setup("fit")
    data.setup(stage="test")
    assert (data.has_prepared_data, flags(data)) == (True, ["fit", "test"])
    data.setup()
    assert flags(data) == list(STAGES)
    assert flags(cls()) == []


def test_the_trainer_repeats_nothing_unless_teardown_undid_it():
    data = Counting()
    data.setup("test")
    for _ in range(2):
        trainer().fit(Line(), data)
        trainer().test(Scored(), datamodule=data, verbose=False)
    hooks = [call for call in data.calls if isinstance(call, str)]
    assert hooks == ["test", "prepare", "fit", "test loader", "test loader"]

    data = type("Tidy", (Counting,), {"teardown": lambda self, stage: None})()
    for _ in range(2):
        trainer().fit(Line(), data)
    assert data.calls.count("fit") == 2
    assert not data.has_setup_fit


@pytest.mark.parametrize(
    ("per_node", "local_rank", "node_rank", "runs"),
    [(True, 0, 1, True), (True, 1, 0, False), (False, 0, 0, True), (False, 0, 1, False)],
)
def test_who_prepares_data(monkeypatch, per_node, local_rank, node_rank, runs):
    monkeypatch.setattr(Trainer, "local_rank", local_rank)
    monkeypatch.setattr(Trainer, "node_rank", node_rank)
    data = Counting()
    data.prepare_data_per_node = per_node
    trainer().fit(Line(), data)
    assert ("prepare" in data.calls) == runs


def test_instances_add_no_wrapping_and_pickle():
    setup = Counting.setup
    data = [Counting() for _ in range(3000)][-1]
    assert Counting.setup is setup
    fitted = trainer()
    fitted.fit(Line(), data)
    assert (data.trainer, fitted.datamodule) == (fitted, data)
    copy = pickle.loads(pickle.dumps(data))
    assert (copy.has_setup_fit, copy.trainer) == (True, None)
    del fitted
    assert data.trainer is None


def test_argparse():
    parser = argparse.ArgumentParser()
    assert Counting.add_argparse_args(parser) is parser
    parser.add_argument("--other")
    arguments = parser.parse_args(["--folder", "x", "--size", "7", "--fancy", "false"])
    expected = {"folder": Path("x"), "size": 7, "fancy": False}
    assert Counting.from_argparse_args(arguments).hparams == expected
    assert Counting.from_argparse_args(parser.parse_args(["--fancy"])).hparams.fancy is True


def test_state_and_checkpoint_hooks():
    class Stateful(Counting):
        def state_dict(self):
            return {"position": 7}

        def load_state_dict(self, state):
            self.calls.append(state)

        def on_save_checkpoint(self, saved):
            saved["vocabulary"] = ["a"]

        def on_load_checkpoint(self, saved):
            self.calls.append(saved["vocabulary"])

    fitted = trainer()
    fitted.fit(Line(), Stateful(size=5))
    path = fitted.checkpoint_callback.best_model_path
    assert checkpoint.load(path)["vocabulary"] == ["a"]
    resumed, loaded = Stateful(), Stateful.load_from_checkpoint(path)
    trainer().fit(Line(), resumed, ckpt_path=path)
    assert resumed.calls[2:4] == loaded.calls == [{"position": 7}, ["a"]]
    assert loaded.hparams.size == 5


@pytest.mark.parametrize(("every", "epochs"), [(0, [0]), (1, [0, 1, 2, 3]), (2, [0, 2])])
def test_reloading(every, epochs):
    class Estimating(Scored):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 8
            return super().configure_optimizers()

    data = Counting()
    arguments = {"reload_dataloaders_every_n_epochs": every, "num_sanity_val_steps": 1}
    trainer(max_epochs=4, **arguments).fit(Estimating(), data)
    assert data.calls[2:] == [(kind, epoch) for epoch in epochs for kind in ("train", "val")]


def test_reloading_once_per_epoch_after_a_resume():
    trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(Line(), Counting())
    data = Counting()
    trainer(max_epochs=4, reload_dataloaders_every_n_epochs=1).fit(Line(), data, ckpt_path="last")
    assert data.calls[2:] == [("train", 2), ("train", 3)]


def test_an_unseeded_split_is_the_same_for_fit_test_and_resume():
    class Splitting(DataModule):
        def setup(self, stage):
            self.train, self.test = random_split(torch.arange(50.0), [40, 10])

        def train_dataloader(self):
            return DataLoader(self.train, 10)

        def test_dataloader(self):
            return DataLoader(self.test, 10)

    data, fitted = Splitting(), trainer()
    fitted.fit(Scored(), data)
    held_out = data.test.indices
    fitted.test(verbose=False)
    later = Splitting()
    trainer(max_epochs=2).fit(Scored(), later, ckpt_path="last")
    assert data.test.indices == later.test.indices == held_out


@pytest.mark.parametrize("owner", ["module", "datamodule"])
def test_a_custom_batch_is_moved_by_the_hook(owner):
    class Box:
        def __init__(self, tensor):
            self.tensor = tensor

    class Moving:
        def transfer_batch_to_device(self, batch, device):
            return super().transfer_batch_to_device(batch.tensor * 2, device)

        def train_dataloader(self):
            return [Box(torch.tensor([3.0]))]

    model = type("Model", (Moving, Line), {})() if owner == "module" else Line()
    data = type("Data", (Moving, DataModule), {})() if owner == "datamodule" else None
    trainer().fit(model, datamodule=data)
    assert model.seen == [[6]]


def test_the_default_transfer_keeps_containers():
    @dataclass(frozen=True)
    class Item:
        tensor: torch.Tensor
        name: str

    class Pair(NamedTuple):
        item: Item
        graphs: Batch

    graphs = Batch.from_data_list([Data(x=torch.ones(2, 1))] * 3)
    batch = {"a": [Pair(Item(torch.ones(1), "n"), graphs)], "b": 3}
    moved = Module().transfer_batch_to_device(batch, torch.device("meta"))
    (pair,) = moved["a"]
    assert (pair.item.tensor.is_meta, pair.graphs.x.is_meta) == (True, True)
    assert (pair.item.name, moved["b"], pair.graphs.num_graphs) == ("n", 3, 3)


def test_missing_or_doubled_data_is_an_error():
    with pytest.raises(ConfigurationError, match="no training data"):
        trainer().fit(Line())
    with pytest.raises(ConfigurationError, match="not both"):
        trainer().fit(Line(), values([1]), datamodule=Counting())
    with pytest.raises(ConfigurationError, match="test_dataloader"):
        trainer().test(Scored())
    with pytest.raises(ConfigurationError, match="no batches"):
        trainer().fit(Line(), values([]))


def test_only_the_outermost_setup_counts():
    class Bare(DataModule):
        def setup(self, stage=None):
            super().setup()

    data = Bare()
    data.setup("fit")
    assert flags(data) == ["fit"]
