"""The projects of every release: their champions answer as then, and their data is of use."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tests.flows.cluster import Project, bare_environment
from tests.released import stored
from tests.tasks.projects import figures, run_stages
from treadle_tasks import layout
from treadle_tasks.data import Splits
from treadle_tasks.project import refresh

BUILT_IN = ("table", "images", "graphs")
# Other CPUs round otherwise.
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def project(archive, tmp_path):
    return Project(stored.unpack(archive, tmp_path), bare_environment(tmp_path / "home"))


@pytest.fixture
def predictions(project):
    return pd.read_csv(project.root.parent / "predictions.csv")


def without_outputs(project):
    """As in a new clone, where only the registry has the model."""
    for path in (layout.PREPARED, layout.SPLITS, layout.MODEL.parent):
        shutil.rmtree(project.root / path)
    return project


def assert_predicts(project, predictions, *options):
    output = project.treadle("predict", "../new", "--output", "now.csv", *options).stdout
    now = pd.read_csv(project.root / "now.csv")
    pd.testing.assert_frame_equal(now[predictions.columns], predictions, check_dtype=False, **CLOSE)
    return output


@pytest.mark.parametrize("archive", stored.projects(quick=["table", "images", "scaler"]))
def test_the_champion_predicts_the_same(project, predictions):
    assert "version 1, the champion" in assert_predicts(without_outputs(project), predictions)


@pytest.mark.parametrize("archive", stored.projects(quick=()))
def test_the_workspaces_model_predicts_the_same(project, predictions):
    assert_predicts(project, predictions, "--model", layout.MODEL)


def table_inputs(folder, card, _):
    table = pd.read_csv(folder / "new/2.csv", parse_dates=["day"])
    table["day"] = (table.day - pd.Timestamp(0)).dt.total_seconds()
    columns = [
        table[one["name"]].map(one["categories"]) if "categories" in one else table[one["name"]]
        for one in card["preprocessing"]["columns"]
    ]
    return [torch.tensor(np.stack(columns, axis=1), dtype=torch.float64)]


def image_inputs(folder, card, predictions):
    pixels = np.stack([Image.open(folder / "new" / name) for name in predictions.file])
    return [torch.tensor(pixels).reshape(-1, *card["preprocessing"]["shape"])]


def graph_inputs(folder, card, _):
    with np.load(folder / "new/2.npz") as clouds:
        pos, x = (torch.tensor(clouds[name]).double() for name in ("pos", "x"))
    nearest = torch.cdist(pos, pos).topk(card["params"]["data"]["neighbours"], largest=False)
    firsts = pos.shape[1] * torch.arange(len(pos))[:, None, None]
    return [torch.cat([pos, x], dim=2).flatten(0, 1), (nearest.indices + firsts).flatten(0, 1)]


def points(folder, *_):
    return [torch.tensor(pd.read_csv(folder / "new/spirals.csv")[["x", "y"]].to_numpy()).float()]


def scaled_points(folder, *_):
    (rows,) = points(folder)
    return [(rows - rows.mean(0)) / rows.std(0)]


INPUTS = {
    "table": table_inputs,
    "images": image_inputs,
    "graphs": graph_inputs,
    "custom": points,
    "scaler": scaled_points,
}


@pytest.mark.parametrize("archive", stored.projects(quick=["0.1.0-custom"]))
def test_the_exported_champion_predicts_the_same(project, predictions):
    without_outputs(project).treadle("export", "--output", "champion.pt2")
    extra = {"treadle.json": ""}
    program = torch.export.load(project.root / "champion.pt2", extra_files=extra).module()
    card = json.loads(extra["treadle.json"])
    outputs = program(*INPUTS[project.name](project.root.parent, card, predictions))
    found = outputs[0] if project.name in BUILT_IN else outputs.softmax(1)
    expected = predictions.filter(regex="^prediction" if project.name == "graphs" else "^probab")
    np.testing.assert_allclose(found, expected, **CLOSE)


def stages(project, *names):
    refresh(project.root)  # It moves the project to this version.
    if project.name in BUILT_IN:
        run_stages(project.root, *names)
    else:  # Each of these has a my_model.py, so they need processes of their own.
        for name in names:
            project.treadle("stage", name)


@pytest.mark.parametrize("archive", stored.projects(quick=BUILT_IN))
def test_the_stored_model_and_data_give_the_same_figures(project):
    then = figures(project.root, "test")
    (project.root / layout.metrics_file("test")).unlink()
    stages(project, "test")
    now = figures(project.root, "test")
    assert {name: now[name] for name in then} == pytest.approx(then, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("archive", stored.projects(quick=BUILT_IN))
def test_a_model_learns_from_the_stored_data_and_splits(project):
    metric = "r2" if project.name == "graphs" else "accuracy"
    then = figures(project.root, "test")[metric]
    for path in (layout.MODEL, layout.metrics_file("test")):
        (project.root / path).unlink()
    stages(project, "fit", "test")
    assert figures(project.root, "test")[metric] == pytest.approx(then, abs=0.05)


@pytest.mark.parametrize("archive", stored.projects(only=BUILT_IN))
def test_the_same_source_gives_the_same_splits(project, tmp_path):
    then = Splits(shutil.copytree(project.root / layout.SPLITS, tmp_path / "splits"))
    stages(without_outputs(project), "prepare_data", "setup")
    now = Splits(project.root / layout.SPLITS)
    # The gate knows by `identity` which samples a stored champion has seen.
    for name in ("train", "validation", "test", "identity", "group"):
        np.testing.assert_array_equal(getattr(now, name), getattr(then, name), err_msg=name)


@pytest.mark.parametrize("archive", stored.projects(only=["custom", "scaler"], quick=()))
def test_the_same_source_gives_a_datamodule_the_same_splits(project):
    """Its splits are not stored, but other test samples would give the model another loss."""
    sizes = Splits(project.root / layout.SPLITS).summary["sizes"]
    loss = figures(project.root, "test")["loss"]
    for path in (layout.PREPARED, layout.SPLITS):
        shutil.rmtree(project.root / path)
    (project.root / layout.metrics_file("test")).unlink()
    stages(project, "prepare_data", "setup", "test")
    assert Splits(project.root / layout.SPLITS).summary["sizes"] == sizes
    assert figures(project.root, "test")["loss"] == pytest.approx(loss, rel=1e-3)
