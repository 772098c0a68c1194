import pyarrow as pa
import pytest

from treadle.errors import TreadleError
from treadle_tasks.data import Role
from treadle_tasks.readers.images import idx
from treadle_tasks.readers.sources import Source, roles_of_files
from treadle_tasks.readers.table.dates import read_dates
from treadle_tasks.recipes import backbones


@pytest.mark.parametrize(
    ("names", "roles"),
    [
        (["data.csv", "test.csv"], [Role.TRAIN, Role.TEST]),
        (["2024/a.csv", "Test/b.csv"], [Role.TRAIN, Role.TEST]),
        (["data.csv", "test_results.csv"], [Role.TRAIN, Role.TRAIN]),
        (["test.csv"], [Role.TRAIN]),
    ],
)
def test_a_test_set_needs_no_file_named_train(names, roles):
    assert roles_of_files(names).tolist() == roles


def test_hidden_files_can_be_part_of_a_source(tmp_path):
    for name in (".zarray", ".DS_Store", "._0", "0"):
        (tmp_path / name).touch()
    assert (Source(tmp_path).names, Source(tmp_path, hidden=True).names) == (
        ["0"],
        [".zarray", "0"],
    )


def test_dotted_dates_follow_the_order_that_training_proved():
    cells = pa.array(["01.02.1970"])
    assert read_dates(cells, "auto", "month_first", None)[0].tolist() == [86400]


def test_a_class_named_twice(tmp_path):
    (tmp_path / "classes.txt").write_text("cat\ndog\ncat\n")
    with pytest.raises(TreadleError, match="'cat' twice"):
        idx._class_names(tmp_path / "classes.txt", [0, 1, 2])


def test_a_backbone_has_no_width():
    with pytest.raises(TreadleError, match="fixed size"):
        backbones.build({"backbone": "resnet18", "width": 8, "depth": "auto"}, (32, 32, 3), 2)
