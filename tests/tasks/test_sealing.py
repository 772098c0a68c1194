"""A user's own model answers with the code and files that it was trained with, or not at all."""

import contextlib
import dataclasses
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch

from tests.support.own_model import (
    FIT,
    ROWS,
    accuracy,
    add_prepare_data,
    add_scaler,
    edit,
    right_half,
)
from tests.tasks.projects import change, command, create, figures, run_stages
from treadle.errors import TreadleError
from treadle_flows import cli
from treadle_tasks import inspection, layout
from treadle_tasks.data.project_code import ProjectCode
from treadle_tasks.recipes import sample_ids
from treadle_tasks.recipes.seal import difference
from treadle_tasks.scoring import TrainedModel
from treadle_tasks.usage import refitting
from treadle_tasks.usage.prediction import predict

TRAINING = layout.STAGES[:3]


@pytest.fixture
def root(tmp_path):
    made = create(tmp_path / "spirals", "custom")
    (made / "prefect.yaml").unlink()
    return made


def train(root, *stages):
    with ProjectCode(root).running():
        return run_stages(root, *stages or TRAINING)


def treadle(root, *arguments):
    """A command, in this process to save the imports."""
    with ProjectCode(root).running(), contextlib.suppress(SystemExit):
        cli.application()(list(map(str, arguments)), exit_on_error=False)


def accuracy_on_half(root, *options):
    half = right_half(root, root.parent)
    treadle(root, "predict", half, "--output", "out.csv", *options)
    return accuracy(half, root / "out.csv")


def test_the_workspaces_model_notices_changed_code_but_not_comments(root):
    train(root)
    edit(root, "import treadle\n", "import treadle  # the engine\n\n\n")
    assert accuracy_on_half(root) > 0.97
    edit(root, "nn.ReLU()", "nn.Tanh()")
    output = command(root, "treadle", "predict", "data/sample", ok=False)
    assert "other code or settings than are now in my_model.py" in output
    with pytest.raises(TreadleError, match="other code"):
        treadle(root, "export")
    assert not (root / "predictions.csv").exists() and not (root / "models/model.pt2").exists()


def test_a_changed_package_is_named(root, tmp_path, monkeypatch):
    def install(version, activation):
        text = f"from torch.nn import {activation} as Bend\n__version__ = '{version}'\n"
        (tmp_path / "bends.py").write_text(text)
        sys.modules.pop("bends", None)

    monkeypatch.syspath_prepend(tmp_path)
    edit(root, "nn.ReLU()", "bends.Bend()")
    edit(root, "import treadle\n", "import bends\nimport treadle\n")
    install("1.0", "ReLU")
    train(root)
    install("1.0.1", "ReLU")
    assert accuracy_on_half(root) > 0.97
    install("2.0.0.0", "Tanh")
    with pytest.raises(TreadleError, match=r"no longer answers.*bends was 1\.0 and is now 2\.0"):
        accuracy_on_half(root)
    del sys.modules["bends"]


def test_a_module_that_needs_its_datamodule_is_replayed_too(root, monkeypatch):
    late = (
        "    def setup(self, stage):\n        self.gain = self.trainer.datamodule.rows.shape[1]\n"
    )
    edit(root, "    def forward(", f"{late}\n    def forward(")
    gain = "self.gain / float(__import__('os').environ['GAIN'])"
    edit(root, "self.layers(points)", f"self.layers(points * {gain})")
    monkeypatch.setenv("GAIN", "3")
    train(root)
    assert accuracy_on_half(root) > 0.97
    monkeypatch.setenv("GAIN", "1")
    with pytest.raises(TreadleError, match="no longer answers"):
        accuracy_on_half(root)


def test_two_models_with_modules_of_one_name_answer_in_one_process(root, tmp_path):
    other = shutil.copytree(root, tmp_path / "other")
    for home, name in ((root, "ReLU"), (other, "Tanh")):
        (home / "src/parts").mkdir(parents=True)
        (home / "src/parts/bend.py").write_text(f"from torch.nn import {name} as Bend\n")
        edit(
            home,
            "        self.layers = ",
            "        from parts.bend import Bend\n        self.layers = ",
        )
        edit(home, "nn.ReLU()", "Bend()")
        change(home, {"trainer.max_epochs": 25})
        train(home)
    models = [TrainedModel(home / layout.MODEL, home) for home in (root, other)]
    half = right_half(root, tmp_path)
    for model in models * 2:
        predict(model, str(half), str(tmp_path / "out.csv"))
        assert accuracy(half, tmp_path / "out.csv") > 0.97
    assert not {"my_model", "parts", "parts.bend"} & sys.modules.keys()


def test_what_a_module_takes_from_its_datamodule_is_not_lost_in_an_export(root):
    late = "    gain = 1\n\n    def setup(self, stage):\n"
    late += "        self.{} = self.trainer.datamodule.rows.shape[1]\n"
    edit(root, "    def forward(", f"{late.format('unused')}\n    def forward(")
    edit(root, "self.layers(points)", "self.layers(points * self.gain)")
    change(root, {"trainer.max_epochs": 1})
    treadle(train(root), "export")
    edit(root, "self.unused", "self.gain")
    with pytest.raises(TreadleError, match="takes something from the DataModule"):
        treadle(train(root), "export")


def test_a_module_that_cannot_be_exported_is_one_error(root, capfd):
    edit(
        root,
        "return self.layers(points)",
        "return self.layers(points) if points.sum() < 1e9 else 0",
    )
    change(root, {"trainer.max_epochs": 1})
    train(root)
    capfd.readouterr()
    with pytest.raises(TreadleError, match="must not branch"):
        treadle(root, "export")
    assert len("".join(capfd.readouterr()).splitlines()) == 1


def test_code_that_is_imported_by_name_is_sealed_too(root, capsys):
    (root / "gains.py").write_text("GAIN = 1\n")
    edit(root, ROWS, f"{ROWS}        self.rows[:, :2] *= __import__('gain' + 's').GAIN\n")
    train(root)
    assert "imports gains.py as it runs" in capsys.readouterr().out
    (root / "gains.py").write_text("GAIN = -1\n")
    with pytest.raises(TreadleError, match=r"now in gains\.py"):
        accuracy_on_half(root)
    edit(root, "'gain' + 's'", "'gains'")
    change(root, {})
    assert "- gains.py" in (root / "dvc.yaml").read_text()


@pytest.mark.soak
@pytest.mark.parametrize(
    "entry", ["    deps:\n      - gain.json\n", "    params:\n      - gain.json: [gain]\n"]
)
def test_the_workspaces_model_notices_changed_settings(root, entry):
    (root / "gain.json").write_text('{"gain": 1}')
    gain = "__import__('json').loads(Path('gain.json').read_text())['gain']"
    edit(root, ROWS, f"{ROWS}        self.rows[:, :2] *= {gain}\n")
    before, after = (root / "dvc.yaml").read_text().split("  fit:\n")
    after = after.replace(entry.partition("\n")[0] + "\n", entry, 1)
    (root / "dvc.yaml").write_text(f"{before}  fit:\n{after}")
    command(root, "dvc", "repro", "fit")
    command(root, "treadle", "predict", "data/sample")
    (root / "gain.json").write_text('{"gain": -1}')
    assert "now in gain.json" in command(root, "treadle", "predict", "data/sample", ok=False)


def test_a_scaler_outside_data_dir_is_neither_fitted_again_nor_overwritten(root):
    add_scaler(root)
    for quoted in ("'scaler.npy'", '"scaler.npy"'):
        edit(root, f"self.data_dir / {quoted}", quoted)
    learnt = (train(root) / "scaler.npy").read_bytes()
    with pytest.raises(TreadleError, match=r"scaler\.npy outside data_dir"):
        accuracy_on_half(root)
    assert (root / "scaler.npy").read_bytes() == learnt


def test_a_scaler_is_not_fitted_again(root, capsys):
    add_scaler(root)
    train(root)
    assert "prepare_data wrote scaler.npy" in capsys.readouterr().out
    assert accuracy_on_half(root) > 0.97

    # With as many rows as in training, its size tells nothing.
    rows = np.loadtxt(root / "data/sample/spirals.csv", delimiter=",", skiprows=1)
    np.savetxt(root / "same.csv", np.abs(rows), delimiter=",", header="x,y,class")
    with pytest.raises(TreadleError, match=r"writes scaler\.npy.*--learnt scaler\.npy"):
        treadle(root, "predict", "same.csv")
    treadle(root, "predict", "same.csv", "--learnt", "scaler.npy")
    with pytest.raises(TreadleError, match=r"wrote no file 'scalar\.npy'"):
        treadle(root, "predict", "same.csv", "--learnt", "scalar.npy")

    change(root, {"data.learnt": "scaler.*"})
    train(root)
    treadle(root, "predict", "same.csv")
    np.save(root / "data/prepared/files/scaler.npy", np.ones((2, 2), "float32"))
    with pytest.raises(TreadleError, match=r"scaler\.npy, and that file is gone or has changed"):
        accuracy_on_half(root)


def test_a_scaler_that_setup_fits_is_noticed(root):
    edit(root, ROWS, f"{ROWS}        self.rows[:, :2] -= self.rows[:, :2].mean(0)\n")
    with pytest.raises(TreadleError, match=r"fits something.*--refit"):
        accuracy_on_half(train(root))
    assert not (root / "out.csv").exists()
    assert accuracy_on_half(root, "--refit") < 0.8


def test_padding_and_rounding_are_not_taken_for_refitting():
    tokens, numbers = torch.tensor([[5, 6, 1], [7, 1, 1]]), torch.tensor([[0.3], [0.7]])
    padded = torch.nn.functional.pad(tokens, (2, 0), value=1)
    before = refitting.hashes([(tokens, numbers)])
    assert (refitting.hashes([(padded, numbers * (1 + 1e-7))]) == before).all()
    assert (refitting.hashes([(tokens + 1, numbers)]) != before).all()


def test_a_scaler_in_the_datamodules_state_is_restored(root):
    state = """
    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]

    def train_dataloader("""
    edit(root, "\n    def train_dataloader(", state)
    edit(root, ROWS, f"{ROWS}        self.mean = self.rows[:, :2].mean(0)\n")
    edit(root, "= self.rows[:, :2], self", "= self.rows[:, :2] - self.mean, self")
    edit(root, "TensorDataset(self.rows[:, :2])", "TensorDataset(self.rows[:, :2] - self.mean)")
    assert accuracy_on_half(train(root)) > 0.97


def test_converted_input_is_never_taken_from_training(root):
    add_prepare_data(root, "np.save(self.data_dir / 'rows.npy', self.read())")
    edit(root, ROWS, "        self.rows = torch.from_numpy(np.load(self.data_dir / 'rows.npy'))\n")
    train(root)
    with pytest.raises(TreadleError, match=r"writes rows\.npy.*--converted rows\.npy"):
        accuracy_on_half(root)
    assert accuracy_on_half(root, "--converted", "*.npy") > 0.97


@pytest.mark.parametrize("skips", [False, True])
def test_input_that_is_converted_with_a_learnt_file(root, skips):
    add_prepare_data(
        root,
        f"if not ({skips} and (self.data_dir / 'scaler.npy').exists()): {FIT}",
        "(mean, deviation), rows = np.load(self.data_dir / 'scaler.npy'), self.read()",
        "rows[:, :2] = (rows[:, :2] - mean) / deviation",
        "np.save(self.data_dir / 'rows.npy', rows)",
    )
    edit(root, ROWS, "        self.rows = torch.from_numpy(np.load(self.data_dir / 'rows.npy'))\n")
    change(root, {"data.converted": ["rows.npy"]})
    train(root)
    with pytest.raises(TreadleError, match=r"writes scaler\.npy"):
        accuracy_on_half(root)
    if skips:
        assert accuracy_on_half(root, "--learnt", "scaler.npy") > 0.97
    else:
        with pytest.raises(TreadleError, match="skip the fitting"):
            accuracy_on_half(root, "--learnt", "scaler.npy")


def test_a_file_that_predictions_do_not_read_needs_no_listing(root):
    add_prepare_data(root, "np.save(self.data_dir / 'copy.npy', self.read())")
    assert accuracy_on_half(train(root)) > 0.97


def test_an_export_holds_no_rows_and_is_checked(root):
    edit(root, "torch.zeros(1, 2)", "torch.tensor([[0.123, 0.456]])")
    treadle(train(root), "export")
    stored = torch.load(root / layout.MODEL)["treadle_seal"]["inputs"][0]
    assert stored.shape == (8, 2)
    with zipfile.ZipFile(root / "models/model.pt2") as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    for row in (*stored, torch.tensor([0.123, 0.456])):
        assert row.numpy().tobytes() not in contents and f"{row[0]:.5f}".encode() not in contents

    edit(root, "self.layers(points)", "self.layers(points) * (1 + torch.compiler.is_exporting())")
    with pytest.raises(TreadleError, match="exported program does not answer as the model does"):
        treadle(train(root), "export", "--output", "other.pt2")
    assert not (root / "other.pt2").exists()


def test_the_tolerance_allows_for_rounding_and_one_tie():
    values, classes = torch.tensor([0.0, 50.0, torch.nan]), torch.arange(8)
    assert difference(values, values + 0.01) is None
    assert "is 0.1 for a stored input that gave 0" in difference(
        values, values + values.new_tensor([0.1, 0, 0])
    )
    assert difference(values, values.nan_to_num()) and difference(values, values[:2])
    assert difference(classes, classes.clamp(1)) is None
    assert "2 stored samples" in difference(classes, classes.clamp(2))


RETURNS = {
    'self.score(batch, "test")': {"auc", "constant_accuracy"},
    '{"prediction": self(batch[0]).argmax(1), "target": batch[1]}': {"balanced_accuracy"},
    '{"accuracy": self(batch[0]).argmax(1) == batch[1]}': set(),
    "nn.functional.cross_entropy(self(batch[0]), batch[1], reduction='none')": set(),
    '{"prediction": self(batch[0]), "target": torch.eye(3)[batch[1]]}': {"auc"},
    '{"prediction": self(batch[0]), "target": 1 - torch.eye(3)[batch[1]]}': None,
    '{"labels": batch[1], "loss": torch.ones(())}': None,
}


@pytest.mark.parametrize(("returned", "gained"), RETURNS.items())
def test_what_a_test_step_may_return_for_each_sample(root, returned, gained):
    step = f'self.score(batch, "test")\n        return {returned}'
    edit(root, 'return self.score(batch, "test")', step)
    change(root, {"trainer.max_epochs": 1})
    train(root, *TRAINING, "test")
    assert (root / inspection.OWN_SAMPLES).exists() == (gained is not None)
    names = figures(root, "test").keys() - {"accuracy", "loss"}
    assert names >= gained if gained else not names


@dataclasses.dataclass(slots=True)
class Pair:
    inputs: torch.Tensor
    labels: torch.Tensor


BATCHES = {
    "pair": lambda x, y: (x, y),
    "time first": lambda x, y: (x.T, y),
    "ragged": lambda x, y: ([row[: 1 + int(row[0]) % 3] for row in x], y),
    "sparse": lambda x, y: (x.to_sparse(), y),
    "slots": Pair,
    "text": lambda x, y: {"text": [str(row.tolist()) for row in x], "labels": y.float()},
}


@pytest.mark.parametrize("form", BATCHES.values(), ids=BATCHES)
def test_a_sample_is_known_in_any_batch_and_with_any_label(form):
    def ids(x, y):
        columns = sample_ids.column_hashes(form(x, y))
        return sample_ids.identities(columns, sample_ids.place_of(y.numpy(), columns)).tolist()

    x, y = torch.arange(1.0, 71).view(10, 7), torch.arange(10) % 2
    assert len(set(ids(x, y))) == 10
    assert ids(x[4:], 1 - y[4:]) == ids(x, y)[4:]
    assert sample_ids.column_hashes([[object()] * 10, y]) == []


def test_a_random_splits_training_samples_are_known_to_the_gate(root):
    edit(
        root,
        "stable_split(\n",
        "(lambda rows, _, **__: torch.utils.data.random_split(rows, [0.6, 0.2, 0.2]))(\n",
    )
    change(root, {"trainer.max_epochs": 1})
    before = dict(np.load(train(root, *TRAINING, "test") / inspection.OWN_SAMPLES))
    assert not np.isin(before["judged"], before["seen"]).any()
    change(root, {"split.seed": 1, "trainer.batch_size": 7})
    after = np.load(train(root, *TRAINING, "test") / inspection.OWN_SAMPLES)
    assert 0.7 < np.isin(after["judged"], before["seen"]).mean() < 0.9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.monitor": "val_accuracy", "model.mode": "min"}, "more val_accuracy is better"),
        ({"model.monitor": "val/mIoU", "model.mode": "min"}, "more val/mIoU is better"),
        ({"model.monitor": "val_dice_loss", "model.mode": "max"}, "less val_dice_loss is better"),
        ({"model.monitor": "val_quality"}, "Set mode to max or min"),
        ({"promotion.metric": "auc", "promotion.mode": "min"}, "more auc is better"),
    ],
)
def test_a_mode_against_the_metrics_name_is_refused(root, overrides, message):
    with pytest.raises(TreadleError, match=message):
        change(root, overrides)


def test_the_best_epoch_is_kept_or_a_wrong_mode_is_noticed(root):
    change(root, {"model.monitor": "val_accuracy", "model.args.lr": 0.002})
    assert figures(train(root), "fit")["best_epoch"] > 5
    edit(root, "{prefix}_accuracy", "{prefix}_quality")
    change(root, {"model.monitor": "val_quality", "model.mode": "min"})
    with pytest.raises(TreadleError, match="val_quality rose as val_loss fell"):
        train(root)
