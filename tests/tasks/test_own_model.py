"""The recipe `custom`, with code as people write it for Lightning."""

import contextlib
import json
import sys

import pytest

from tests.tasks.projects import change, command, create, figures, run_stages
from treadle.errors import TreadleError
from treadle_tasks import layout
from treadle_tasks.data import Splits
from treadle_tasks.scoring import TrainedModel
from treadle_tasks.usage.export import export

# The module's name is the one that projects most often have already.
TASKS = """
import json
from pathlib import Path
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split
import treadle as L

class Numbers(L.LightningDataModule):
    def __init__(self, data_dir, count):
        super().__init__()
        self.file, self.count = Path(data_dir, "numbers.pt"), count

    def prepare_data(self):
        assert not self.file.exists()
        torch.save(torch.arange(float(self.count))[:, None], self.file)

    def setup(self, stage):
        parts = random_split(TensorDataset(torch.load(self.file)), [0.6, 0.2, 0.2])
        with open("splits.jsonl", "a") as file:
            print(json.dumps(parts[2].indices), file=file)
        if stage == "fit":
            self.train, self.val = parts[:2]
        if stage == "test":
            self.test = parts[2]

    def state_dict(self): return {"learnt": 7.0}
    def load_state_dict(self, state): self.learnt = state["learnt"]
    def train_dataloader(self): return DataLoader(self.train, 4, shuffle=True)
    def val_dataloader(self): return DataLoader(self.val, 3)
    def test_dataloader(self): return DataLoader(self.test, 3)

class Bare(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx): return (self.weight - batch[0]).square().mean()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)

class Mean(Bare):
    def validation_step(self, batch, batch_idx):
        self.log("val/score", -self.training_step(batch, 0))
    def test_step(self, batch, batch_idx): self.log("test_mean", batch[0].mean())

class Late(Mean):
    def setup(self, stage): self.layer = torch.nn.Linear(self.trainer.datamodule.count, 1)
    def test_step(self, batch, batch_idx): self.log("learnt", self.trainer.datamodule.learnt)
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "tasks", raising=False)
    (create(tmp_path, "custom") / "tasks.py").write_text(TASKS)
    data = {"source": None, "datamodule": "tasks:Numbers", "args": {"count": 50}}
    model = {"module": "tasks.Mean", "args": {}, "monitor": "val/score", "mode": "max"}
    change(tmp_path, {"data": data, "model": model})
    yield tmp_path
    for name in ("tasks", "my_model"):
        sys.modules.pop(name, None)


def test_every_stage_draws_the_same_random_split(root):
    assert "stable_split" in command(root, "dvc", "repro")
    drawn = (root / "splits.jsonl").read_text().splitlines()
    assert len(drawn) == 5
    assert len(set(drawn)) == 1
    assert figures(root, "test") == {"mean": pytest.approx(sum(json.loads(drawn[0])) / 10)}
    assert figures(root, "validate") == {"score": pytest.approx(figures(root, "fit")["val/score"])}
    assert not json.loads(command(root, "dvc", "plots", "show", "--json")).get("errors")
    (root / "tasks.py").write_text(f"{TASKS}# edited\n")
    assert set(json.loads(command(root, "dvc", "status", "--json"))) == set(layout.STAGES)


def test_the_sample_keeps_its_test_points_as_its_data_grows(root, capsys):
    def held_out():
        run_stages(root, "prepare_data", "setup", "fit")
        with contextlib.chdir(root):
            data = TrainedModel(layout.MODEL).recipe.datamodule(layout.PREPARED / "files", "test")
        assert len(data.test) == Splits(root / layout.SPLITS).summary["sizes"]["test"]
        return {tuple(point.tolist()) for point, _ in data.test}

    sample = {"source": "data/sample", "datamodule": "my_model.Points", "args": {}}
    model = {"module": "my_model.Classifier", "monitor": None}
    change(root, {"data": sample, "model": model, "trainer.max_epochs": 1})
    before = held_out()
    rows = "".join(f"{at},0,1\n" for at in range(100))
    (root / "data/sample/a.csv").write_text(f"x,y,class\n{rows}")
    assert before < held_out()
    change(root, {"split.seed": 1})
    assert len(before & held_out()) < len(before) / 2
    assert "stable_split" not in capsys.readouterr().out


def test_layers_made_in_setup_and_the_data_modules_state_are_restored(root):
    (root / "src").mkdir()
    (root / "tasks.py").rename(root / "src/tasks.py")
    change(root, {"model.module": "tasks.Late"})
    assert "- src/tasks.py" in (root / "dvc.yaml").read_text()
    assert figures(run_stages(root), "test") == {"learnt": 7}
    assert "batch_size" not in figures(root, "fit")


def test_a_module_that_only_trains_keeps_its_last_epoch(root):
    change(root, {"model.module": "tasks.Bare", "model.monitor": None})
    run_stages(root)
    assert figures(root, "fit")["best_epoch"] == 10
    assert figures(root, "validate") == figures(root, "test") == {}
    with pytest.raises(TreadleError, match="example_input_array"):
        export(TrainedModel(root / layout.MODEL, root), str(root / "model.pt2"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.module": "tasks.Meen"}, "Did you mean 'Mean'"),
        ({"model.module": "absent.Mean"}, "no absent.py"),
        ({"model.module": "pathlib.Path"}, "not a subclass of treadle.Module"),
        ({"model.args": {"size": 3}}, "unexpected keyword argument 'size'"),
        ({"model.monitor": "val_loss", "model.mode": "min"}, "val/score"),
        ({"data.args.batch_size": 3}, "set trainer.batch_size"),
        ({"data.args.count": 1}, "validation split is empty"),
    ],
)
@pytest.mark.filterwarnings("ignore:Length of split")
def test_a_wrong_name_or_argument_is_explained(root, overrides, message):
    change(root, overrides)
    with pytest.raises(TreadleError, match=message):
        run_stages(root)
