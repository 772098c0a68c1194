"""Each built-in recipe, from its sample to predictions, an exported program and a report."""

import json
import re
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tests.tasks.projects import change, command, create, figures, run_stages, weights
from treadle.errors import TreadleError
from treadle_tasks import inspection, layout
from treadle_tasks.data import Prepared, Splits
from treadle_tasks.recipes import backbones
from treadle_tasks.recipes.images import augment
from treadle_tasks.scoring import TrainedModel
from treadle_tasks.usage.export import export
from treadle_tasks.usage.gate_scores import score
from treadle_tasks.usage.prediction import predict

HOSTILE = ["=1+1", "<script>alert(1)</script>", "plain"]


@pytest.fixture(scope="module")
def houses(tmp_path_factory):
    return run_stages(create(tmp_path_factory.mktemp("houses"), "table"))


@pytest.fixture(scope="module")
def clouds(tmp_path_factory):
    return run_stages(create(tmp_path_factory.mktemp("clouds"), "graphs"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Photos of mixed sizes, tinted by class."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for at in range(90):
        pixels = random.integers(0, 150, (*random.integers(20, 40, 2), 3), np.uint8)
        pixels[..., at % 3] += 100
        folder = root / "photos" / ("red", "green", "blue")[at % 3]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{at:02}.png")
    overrides = {"trainer.max_epochs": 3, "split.test": 0.2, "split.validation": 0.2}
    return run_stages(create(root, "images", root / "photos", overrides=overrides))


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    frame = pd.DataFrame({"<b>x": random.uniform(0, 3, 600), "z": random.normal(size=600)})
    frame["label"] = np.array(HOSTILE)[(frame["<b>x"] + frame.z / 3).clip(0, 2).astype(int)]
    frame["z"] = frame.z.round()
    frame.to_csv(root / "rows.csv", index=False)
    return run_stages(create(root, "table", root / "rows.csv", "label", {"trainer.max_epochs": 15}))


def predictions(root, source, tmp_path, name="out.csv"):
    predict(TrainedModel(root / layout.MODEL), str(source), str(tmp_path / name))
    readers = {
        "csv": pd.read_csv,
        "xlsx": partial(pd.read_excel, engine="openpyxl"),
        "parquet": pd.read_parquet,
    }
    return readers[name.split(".")[1]](tmp_path / name)


def rows_for_testing(root):
    return Splits(root / layout.SPLITS).test


def copy(root, tmp_path):
    return shutil.copytree(root, tmp_path / "copy")


def test_the_samples_train_well_untouched(houses, clouds, photos):
    assert figures(houses, "test")["r2"] > 0.95
    assert figures(clouds, "test")["r2"] > 0.85
    assert figures(photos, "test")["accuracy"] == 1


def test_the_published_weights_are_those_of_the_best_epoch(houses, tmp_path):
    curves = json.loads((houses / layout.CURVES).read_text())
    best = min(curves, key=lambda epoch: epoch["val_loss"])
    assert figures(houses, "fit")["best_epoch"] == best["epoch"] < len(curves)
    assert torch.load(houses / layout.MODEL)["global_step"] == best["step"]
    assert not (houses / layout.RESUME).exists()


def test_regression_metrics_are_those_of_the_predictions(houses, tmp_path):
    found = predictions(houses, houses / "data/sample", tmp_path)
    actual = pd.read_csv(houses / "data/sample/houses.csv").price
    assert found.row.tolist() == list(range(2, 2002))
    assert (found.spread > 0).all()
    rows = rows_for_testing(houses)
    error = (found.prediction - actual)[rows]
    expected = {
        "rmse": np.sqrt((error**2).mean()),
        "mae": error.abs().mean(),
        "median_error": error.abs().median(),
        "constant_median_error": (actual[rows] - actual[rows].median()).abs().median(),
        "constant_rmse": actual[rows].std(ddof=0),
        "r2": 1 - (error**2).mean() / actual[rows].var(ddof=0),
    }
    assert {key: figures(houses, "test")[key] for key in expected} == pytest.approx(expected, 1e-4)


def test_classification_metrics_are_those_of_the_predictions(classes, tmp_path):
    rows = rows_for_testing(classes)
    found = predictions(classes, classes / "rows.csv", tmp_path, "out.parquet").iloc[rows]
    actual = pd.read_csv(classes / "rows.csv").label[rows]
    chances = [found.loc[at, f"probability_{label}"] for at, label in actual.items()]
    metrics = figures(classes, "test")
    assert 0.7 < metrics["accuracy"] == (found.prediction == actual).mean() < 1
    assert metrics["loss"] == pytest.approx(-np.log(chances).mean(), 1e-4)
    recalls = (found.prediction == actual).groupby(actual).mean()
    assert metrics["balanced_accuracy"] == pytest.approx(recalls.mean())
    assert metrics["constant_accuracy"] == actual.value_counts(normalize=True).max()
    assert metrics["constant_auc"] == 0.5 < 0.9 < metrics["auc"]
    assert "a constant: 0.3333" in (classes / layout.REPORT).read_text()
    pairs = pd.read_json(classes / layout.PLOTS / "test/confusion.json")
    assert pairs.actual.tolist() == actual.tolist()
    assert pairs.predicted.tolist() == found.prediction.tolist()


def test_new_rows_may_be_reordered_respelt_and_incomplete(houses, tmp_path, capsys):
    frame = pd.read_csv(houses / "data/sample/houses.csv", parse_dates=["sold"])[::97]
    frame.to_csv(tmp_path / "plain.csv", index=False)
    other = frame.drop(columns="price").iloc[::-1, ::-1].rename(columns=str.upper).assign(note="x")
    other.to_csv(tmp_path / "other.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    plain = predictions(houses, tmp_path / "plain.csv", tmp_path).prediction.to_numpy()
    other = predictions(houses, tmp_path / "other.csv", tmp_path).prediction.to_numpy()
    np.testing.assert_allclose(other[::-1], plain, rtol=1e-5)

    frame.assign(district="moon", rooms=None).to_csv(tmp_path / "new.csv", index=False)
    unseen = predictions(houses, tmp_path / "new.csv", tmp_path).prediction
    assert np.corrcoef(unseen, plain)[0, 1] > 0.6
    assert "21 of 21 rows have a category that the model has not" in capsys.readouterr().out
    frame.drop(columns="area").to_csv(tmp_path / "short.csv", index=False)
    with pytest.raises(TreadleError, match=r"short\.csv has no column 'area'"):
        predictions(houses, tmp_path / "short.csv", tmp_path)


def test_users_text_stays_text(classes, tmp_path):
    in_text = set(predictions(classes, classes / "rows.csv", tmp_path).prediction)
    assert in_text == {"'=1+1", *HOSTILE[1:]}
    in_workbook = set(predictions(classes, classes / "rows.csv", tmp_path, "out.xlsx").prediction)
    assert in_workbook == set(HOSTILE)
    page = (classes / layout.REPORT).read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "<b>x" not in page


def test_predict_refuses_to_overwrite_its_input(classes):
    rows = str(classes / "rows.csv")
    with pytest.raises(TreadleError, match="is the input"):
        predict(TrainedModel(classes / layout.MODEL), rows, rows)


def test_images_are_predicted_from_a_folder_or_one_file(photos, tmp_path):
    found = predictions(photos, photos / "photos", tmp_path)
    assert found.file.tolist() == sorted(found.file)
    assert found.prediction.tolist() == [name.split("/")[0] for name in found.file]
    np.testing.assert_allclose(found.filter(like="probability_").sum(axis=1), 1, rtol=1e-5)
    one = predictions(photos, photos / "photos" / found.file[0], tmp_path)
    assert one.confidence.tolist() == pytest.approx([found.confidence[0]], 1e-4)


def test_a_cloud_is_predicted_alike_alone_and_in_a_batch(clouds, tmp_path):
    found = predictions(clouds, clouds / "data/sample", tmp_path)
    stack = np.load(clouds / "data/sample/plates_32.npz")
    np.savez(tmp_path / "one.npz", pos=stack["pos"][5], x=stack["x"][5])
    alone = predictions(clouds, tmp_path / "one.npz", tmp_path)
    within = found[(found.file == "plates_32.npz") & (found.cloud == 5)]
    assert alone.node.tolist() == within.node.tolist() == list(range(32))
    np.testing.assert_allclose(alone.prediction, within.prediction, rtol=1e-4)


RUN_EXPORTED = """
import json, sys, torch
sys.modules["treadle"] = sys.modules["treadle_tasks"] = None
for name in sys.argv[1:]:
    extra = {"treadle.json": ""}
    program = torch.export.load(f"{name}.pt2", extra_files=extra).module()
    for inputs, expected in torch.load(f"{name}.pt"):
        torch.testing.assert_close(program(*inputs)[0], expected, rtol=1e-4, atol=1e-5)
    print(json.loads(extra["treadle.json"])["recipe"])
"""


def test_exported_programs_run_without_treadle(houses, clouds, photos, tmp_path):
    for name, root in (("a", houses), ("b", clouds), ("c", photos)):
        model = TrainedModel(root / layout.MODEL)
        export(model, str(tmp_path / f"{name}.pt2"))
        prepared = Prepared(root / layout.PREPARED)
        cases = [
            (
                model.recipe.inputs(prepared, rows),
                torch.tensor(model.predict(prepared, rows).values),
            )
            for rows in (np.arange(1), np.arange(7))
        ]
        torch.save(cases, tmp_path / f"{name}.pt")
    output = command(tmp_path, "python", "-c", RUN_EXPORTED, "a", "b", "c")
    assert output.split()[-3:] == ["table", "graphs", "images"]


def test_reports_are_self_contained_and_outputs_hold_no_path(houses, clouds, photos):
    for root, own in ((houses, "Residuals"), (clouds, "node"), (photos, "Confusion matrix")):
        page = (root / layout.REPORT).read_text()
        for part in (own, "val_loss", "Calibration", "Worst mistakes", "weight_decay", "samples"):
            assert part in page
        assert not re.search(r"""(src|href)=(?!"data:)|url\(|https?:""", page)
        for folder in ("data/prepared", "data/splits", "models", "reports"):
            for path in filter(lambda path: path.is_file(), (root / folder).rglob("*")):
                assert root.name.encode() + b"/" not in path.read_bytes(), path


def test_an_old_model_is_scored_on_new_data_with_its_own_preprocessing(houses, tmp_path):
    def scores(root):
        folders = Prepared(root / layout.PREPARED), Splits(root / layout.SPLITS)
        return score(TrainedModel(houses / layout.MODEL), *folders)

    before, root = scores(houses), copy(houses, tmp_path)
    assert before["id"].tolist() == inspection.split_ids(houses)["test"].tolist()
    frame = pd.read_csv(root / "data/sample/houses.csv")
    more = frame.assign(area=frame.area * 50, district="moon")
    pd.concat([more, frame]).iloc[:, ::-1].to_csv(root / "data/sample/houses.csv", index=False)
    after = scores(run_stages(root, "prepare_data", "setup"))
    old = np.isin(after["id"], before["id"])
    assert after["target"][old].tolist() == before["target"].tolist()
    np.testing.assert_allclose(after["prediction"][old], before["prediction"], rtol=1e-5)
    assert inspection.data_summary(root)["rows"] == 4000

    change(root, {"data.columns": {"rooms": "category"}})
    with pytest.raises(TreadleError, match="learnt 'rooms' as a number"):
        scores(run_stages(root, "prepare_data", "setup"))


def test_a_warm_start_takes_weights_that_fit_and_says_when_they_do_not(photos, tmp_path, capsys):
    root = copy(photos, tmp_path)
    shutil.copy(root / layout.MODEL, root / "start.ckpt")
    change(root, {"model.init_from": "start.ckpt", "optimizer.lr": 1e-9, "trainer.seed": 1})
    assert "- start.ckpt" in (root / "dvc.yaml").read_text()
    first = "network.0.weight"
    torch.testing.assert_close(weights(run_stages(root, "fit"))[first], weights(photos)[first])
    change(root, {"model.width": 8})
    run_stages(root, "fit")
    assert "Starting from fresh weights" in capsys.readouterr().out


def test_a_warm_start_survives_a_growing_table_but_not_a_new_category(houses, tmp_path, capsys):
    root, stages = copy(houses, tmp_path), layout.STAGES[:3]
    file, start = root / "data/sample/houses.csv", str(houses / layout.MODEL)
    frame = pd.read_csv(file)
    change(root, {"model.init_from": start, "optimizer.lr": 1e-9, "trainer.max_epochs": 1})
    pd.concat([frame, frame.assign(area=frame.area * 2)]).to_csv(file, index=False)
    after = predictions(run_stages(root, *stages), file, tmp_path).prediction
    np.testing.assert_allclose(after, predictions(houses, file, tmp_path).prediction, rtol=1e-3)
    pd.concat([frame, frame.assign(district="moon")]).to_csv(file, index=False)
    run_stages(root, *stages)
    assert "lacks categories that the data now has" in capsys.readouterr().out


def test_a_torchvision_backbone_starts_from_a_file_of_weights(photos, tmp_path):
    from torchvision import models

    root, published = copy(photos, tmp_path), models.mobilenet_v3_small().state_dict()
    torch.save(published, root / "published.pth")
    backbone = {"model.backbone": "mobilenet_v3_small", "model.pretrained": "published.pth"}
    change(
        root, backbone | {"trainer.max_epochs": 1, "trainer.precision": 32, "optimizer.lr": 1e-9}
    )
    found = weights(run_stages(root, "fit", "test"))
    torch.testing.assert_close(
        found["network.features.0.0.weight"], published["features.0.0.weight"]
    )
    assert found["network.classifier.3.bias"].shape == (3,)
    for name, message in (("resnet18", "not resnet18's weights"), ("resnet-18", "Did you mean")):
        change(root, {"model.backbone": name})
        with pytest.raises(TreadleError, match=message):
            run_stages(root, "fit")


def test_later_formats_and_damaged_files_are_refused_clearly(classes, tmp_path):
    root = copy(classes, tmp_path)
    saved = torch.load(root / layout.MODEL)
    saved["treadle_model"] |= {"format": 99, "version": "9.0"}
    torch.save(saved, root / layout.MODEL)
    with pytest.raises(TreadleError, match=r"written by Treadle 9\.0"):
        run_stages(root, "test")
    inputs, manifest = (root / layout.PREPARED / name for name in ("inputs.npy", "manifest.json"))
    inputs.write_bytes(inputs.read_bytes()[:-8])
    with pytest.raises(TreadleError, match=r"inputs\.npy is truncated"):
        run_stages(root, "setup")
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(TreadleError, match="later Treadle"):
        run_stages(root, "setup")


def test_a_model_that_answers_otherwise_than_in_training_is_stopped(houses, photos, tmp_path):
    for root in (houses, photos):
        saved = torch.load(root / layout.MODEL)
        saved["treadle_seal"]["packages"]["torch"] = "2.0.1"
        weights = [one for one in saved["state_dict"].values() if one.ndim > 1]
        for noise in (1e-6, 0.3):  # The first is what another processor's rounding amounts to.
            for weight in weights:
                weight *= 1 + noise * torch.randn_like(weight)
            torch.save(saved, tmp_path / f"{noise}.ckpt")
        TrainedModel(tmp_path / "1e-06.ckpt")
        with pytest.raises(TreadleError, match=r"no longer answers.*torch was 2\.0\.1 and is now"):
            TrainedModel(tmp_path / "0.3.ckpt")


def test_a_metric_of_the_other_task_stops_the_fit_before_it_trains(classes, tmp_path):
    root = copy(classes, tmp_path)
    change(root, {"promotion.metric": "r2"})
    with pytest.raises(TreadleError, match="does not report for classification"):
        run_stages(root, "fit")


def test_rows_that_dvc_does_not_hash_are_not_trained_on(houses, tmp_path):
    root = copy(houses, tmp_path)
    (root / ".dvcignore").write_text("old*\n")
    (root / "data/sample/old.md").write_text("Notes, which no reader takes.")
    run_stages(root, "prepare_data")
    shutil.copy(root / "data/sample/houses.csv", root / "data/sample/old.csv")
    output = command(root, "treadle", "stage", "prepare_data", ok=False)
    assert "old.csv, which .dvcignore hides" in output


def test_patience_ends_a_fit_early(classes, tmp_path):
    root = copy(classes, tmp_path)
    constant = {"optimizer.schedule": "constant", "optimizer.name": "sgd", "optimizer.lr": 0.1}
    change(root, constant | {"trainer.patience": 2, "trainer.max_epochs": 500})
    found = figures(run_stages(root, "fit"), "fit")
    assert found["epochs"] == found["best_epoch"] + 2


@pytest.mark.parametrize(
    ("shape", "width", "pairs"), [((28, 28, 1), 32, 9), ((64, 80, 3), 16, 5), ((8, 8, 3), 1, 0)]
)
def test_the_cnn_starts_with_orthogonal_filters_in_both_signs(shape, width, pairs):
    options = {"backbone": "cnn", "pretrained": False, "width": width, "depth": "auto"}
    filters = backbones.build(options, shape, 2)[0].weight.detach().flatten(1)
    unit = torch.nn.functional.normalize(filters)
    torch.testing.assert_close(unit[:pairs] @ unit[:pairs].T, torch.eye(pairs))
    assert torch.equal(filters[:pairs], -filters[pairs : 2 * pairs])
    assert len(filters.unique(dim=0)) == width


def test_augmentation_only_moves_and_mirrors():
    images = torch.zeros(200, 10, 20, 3, dtype=torch.uint8)
    images[:, 4, 5] = torch.tensor([1, 2, 3], dtype=torch.uint8)
    assert torch.equal(augment(images, 0, flip=False), images)
    torch.manual_seed(0)
    moved = augment(images, 0.1, flip=True)
    image, row, column = moved[..., 0].nonzero().T
    assert moved[image, row, column].tolist() == [[1, 2, 3]] * 200
    assert set(row.tolist()) == {3, 4, 5}
    assert set(column.tolist()) == {*range(3, 8), *range(12, 17)}


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["images", "table", "graphs"])
def test_a_recipe_trains_on_a_gpu(tmp_path, recipe):
    run_stages(create(tmp_path, recipe, overrides={"resources.accelerator": "gpu"}))
    metrics = figures(tmp_path, "test")
    assert figures(tmp_path, "fit")["device"] == "cuda"
    assert metrics.get("accuracy", metrics.get("r2")) > 0.85
