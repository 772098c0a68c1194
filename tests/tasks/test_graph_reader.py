import numpy as np
import pandas as pd
import pytest

from tests.tasks.projects import create, run_stages
from treadle_tasks import layout, splitting
from treadle_tasks.errors import DataError
from treadle_tasks.params import Data, Split
from treadle_tasks.readers import graphs
from treadle_tasks.scoring import TrainedModel
from treadle_tasks.usage.prediction import predict

LINE = np.array([[0.0], [1.0], [3.0], [7.0]])


def prepare(tmp_path, **arrays):
    np.savez(tmp_path / "a.npz", pos=np.stack([LINE, -LINE]), y=np.ones((2, 4), int))
    np.savez(tmp_path / "b.npz", **arrays)
    return graphs.prepare(tmp_path, Data(neighbours=2), tmp_path / ".out")


def test_single_and_stacked_clouds_of_different_sizes(tmp_path):
    prepared = prepare(tmp_path, POS=LINE[:3], y=np.array([1, 5, 5]))
    assert prepared["offsets"].tolist() == [0, 4, 8, 11]
    assert prepared["neighbours"][:4].tolist() == [[0, 1], [1, 0], [2, 1], [3, 2]]
    assert prepared.manifest["classes"] == ["1", "5"]
    assert prepared["targets"][prepared.items(np.array([2, 0]))].tolist() == [0, 1, 1, 0, 0, 0, 0]
    assert [prepared.origin(at) for at in (1, 2)] == ["a.npz, row 2", "b.npz"]


def test_clouds_with_classes_and_no_features_train_and_predict(tmp_path):
    (tmp_path / "in").mkdir()
    pos = np.random.default_rng(0).random((60, 20, 3))
    np.savez(tmp_path / "in/clouds.npz", pos=pos, y=3 * (pos[..., 0] > 0.5))
    run_stages(create(tmp_path, "graphs", tmp_path / "in", overrides={"trainer.max_epochs": 4}))
    predict(TrainedModel(tmp_path / layout.MODEL), str(tmp_path / "in"), str(tmp_path / "out.csv"))
    found = pd.read_csv(tmp_path / "out.csv").prediction
    assert (found == 3 * (pos[..., 0].ravel() > 0.5)).mean() > 0.9


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pos": LINE}, "b.npz has no array `y`"),
        ({"pos": LINE, "y": np.ones(3)}, r"`y` has the shape \(3,\)"),
        ({"pos": LINE, "y": np.array([1, 2, np.nan, 4])}, "b.npz, node 2: `y` is not finite"),
        ({"pos": LINE, "y": LINE, "x": LINE}, "`x` has 1 columns, and earlier files have 0"),
        ({"pos": LINE[:1], "y": LINE[:1]}, "fewer than data.neighbours"),
        ({"pos": LINE, "y": np.array([{}] * 4)}, "not plain arrays"),
        ({"pos": LINE, "y": np.array(["a"] * 4)}, "should hold numbers"),
    ],
)
def test_bad_data_is_reported_with_its_file(tmp_path, arrays, message):
    with pytest.raises(DataError, match=message):
        prepare(tmp_path, **arrays)


def test_untrained_classes_are_looked_for_among_all_training_nodes(tmp_path, capsys):
    labels = np.zeros((40, 50), int)
    labels[:, -1] = 1
    np.savez(tmp_path / "a.npz", pos=np.random.default_rng(0).random((40, 50, 2)), y=labels)
    prepared = graphs.prepare(tmp_path / "a.npz", Data(), tmp_path / "out")
    splitting.write(prepared, Split(validation=0.25, test=0.25), tmp_path / "splits")
    assert "cannot be learnt" not in capsys.readouterr().out


def test_features_under_another_name_are_mentioned(tmp_path, capsys):
    prepare(tmp_path, pos=LINE, y=LINE, features=LINE)
    assert "b.npz has no features `x`. Passed over: features." in capsys.readouterr().out
