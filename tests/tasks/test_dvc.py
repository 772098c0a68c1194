"""The pipeline under DVC itself."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from ruamel.yaml import YAML

from tests.support.manual import CHECKOUT
from tests.tasks.projects import change, command, create, figures, run_stages
from treadle import storage
from treadle_tasks import layout, params, project
from treadle_tasks.data import Prepared
from treadle_tasks.usage.prediction import predict

FULL_SET = Path("/usr/share/datasets/fashion-mnist")
IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


def stale(root):
    return set(json.loads(command(root, "dvc", "status", "--json").splitlines()[-1]))


def imported(output):
    return {line.split("|")[-1].strip() for line in output.splitlines() if "import time:" in line}


def commit(root):
    command(root, "git", "add", "--all")
    command(root, "git", "-c", "user.name=T", "-c", "user.email=t@localhost", "commit", "-m", "Run")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = create(tmp_path_factory.mktemp("dvc"), "table", overrides={"trainer.max_epochs": 2})
    command(root, "dvc", "repro")
    commit(root)
    return root


@pytest.fixture
def root(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "with space")


def test_a_fresh_clone_of_the_repository_reproduces_and_leaves_only_its_lock(tmp_path):
    for name in ("engine", "tasks", ".dvc"):
        litter = shutil.ignore_patterns("__pycache__", "cache", "tmp", "config.local")
        shutil.copytree(CHECKOUT / name, tmp_path / name, ignore=litter)
    for name in ("dvc.yaml", "params.yaml", ".gitignore", ".dvcignore"):
        shutil.copy(CHECKOUT / name, tmp_path)
    command(tmp_path, "git", "init", "--quiet")
    commit(tmp_path)

    first, *outputs = command(tmp_path, "dvc", "repro", **IMPORTS).split("Running stage")
    assert figures(tmp_path, "test")["accuracy"] >= 0.85
    assert command(tmp_path, "git", "status", "--porcelain") == "?? dvc.lock\n"
    for stage, output in zip(layout.STAGES, outputs, strict=True):
        assert not {"prefect", "pandas", "torchvision"} & imported(output), stage
        assert ("torch" in imported(output)) == (stage not in ("prepare_data", "setup"))
        declared = YAML(typ="safe").load(tmp_path / "dvc.yaml")["stages"][stage]["deps"]
        for module in imported(output) - {"treadle_tasks.errors", "treadle_tasks.lifetime"}:
            file = Path("tasks", *module.split(".")).with_suffix(".py")
            if (tmp_path / file).exists():
                assert any(file.is_relative_to(dep) for dep in declared), (stage, module)

    again = command(tmp_path, "dvc", "repro", **IMPORTS)
    assert "up to date" in again
    assert "torch" not in imported(first + again)
    with (tmp_path / "tasks/treadle_tasks/reports/page.py").open("a") as file:
        file.write("# edited\n")
    assert stale(tmp_path) == {"validate", "test"}


def test_from_clean_the_lock_has_the_same_bytes(trained, tmp_path):
    command(tmp_path, "git", "clone", "--quiet", trained, "other place")
    root = tmp_path / "other place"
    (root / "dvc.lock").unlink()
    assert command(root, "dvc", "repro").count("Running stage") == 5
    assert command(root, "git", "status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("overrides", "stages"),
    [
        ({"resources.devices": 2, "resources.pool": "gpu", "promotion.floor": 0.5}, set()),
        ({"data.decimal": ".", "split.seed": 1}, {"prepare_data", "setup"}),
        ({"optimizer.lr": 0.01}, {"fit"}),
    ],
)
def test_a_value_makes_only_the_stage_that_reads_it_stale(root, overrides, stages):
    params.write_overrides(root, overrides)
    assert stale(root) == stages


def test_a_changed_source_or_version_is_noticed(root):
    with (root / "data/sample/houses.csv").open("a") as file:
        file.write("2025-01-01,hills,80,3,1990,no,250000\n")
    assert stale(root) == {"prepare_data"}
    (root / "treadle.version").write_text("9\n")
    assert stale(root) == set(layout.STAGES)


def test_metrics_and_plots_show(root):
    shown = json.loads(command(root, "dvc", "metrics", "show", "--json"))[""]["data"]
    assert shown["reports/test.json"]["data"] == figures(root, "test")
    plots = json.loads(command(root, "dvc", "plots", "show", "--json"))
    assert not plots.get("errors")
    assert len(plots["data"]) == 5
    assert all(plot[0]["content"]["data"]["values"] for plot in plots["data"].values())


def test_an_experiment_runs_only_what_its_value_touches(root):
    output = command(root, "dvc", "exp", "run", "-S", "trainer.max_epochs=3")
    assert output.count("Running stage") == 3
    assert figures(root, "fit")["epochs"] == 3


def test_outputs_travel_through_an_s3_remote(root, tmp_path, s3_url):
    command(root, "dvc", "remote", "add", "--default", "store", s3_url)
    commit(root)
    command(root, "dvc", "push")
    command(tmp_path, "git", "clone", "--quiet", root, "clone")
    command(tmp_path / "clone", "dvc", "pull")
    assert (tmp_path / "clone" / layout.MODEL).read_bytes() == (root / layout.MODEL).read_bytes()
    assert stale(tmp_path / "clone") == set()


@pytest.mark.parametrize("days", [5, pytest.param(1010, marks=pytest.mark.soak)])
def test_an_s3_source_is_pinned_until_it_is_refreshed(tmp_path, s3_url, days):
    def upload(day):
        storage.write_bytes(f"{s3_url}/{day:04}.csv", f"day,y\n{day},{day}.5\n".encode())

    def rows():
        command(root, "dvc", "repro", "prepare_data")
        return len(Prepared(root / layout.PREPARED))

    upload(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(upload, range(1, days)))
    command(tmp_path, "treadle", "init", "p", "--recipe=table", f"--data={s3_url}/", "--target=y")
    root = tmp_path / "p"
    assert command(root, "git", "status", "--porcelain") == ""
    assert rows() == days
    commit(root)
    upload(days)
    assert stale(root) == {"setup", "fit", "validate", "test"}
    assert "Pinned" in command(root, "treadle", "refresh")
    assert rows() == days + 1
    command(root, "git", "checkout", "--", ".")
    command(root, "dvc", "checkout", "data/source.dvc")
    shutil.rmtree(root / layout.PREPARED)
    assert len(Prepared(run_stages(root, "prepare_data") / layout.PREPARED)) == days


def test_the_source_can_move_to_one_s3_object_and_back(root, tmp_path, s3_url):
    url = f"{s3_url}/Houses.csv"
    storage.copy(root / "data/sample/houses.csv", url)
    params.write_overrides(root, {"data.source": url})
    assert "treadle refresh" in command(root, "treadle", "stage", "prepare_data", ok=False)
    assert "Pinned" in command(root, "treadle", "refresh")
    assert "Nothing has changed" in command(root, "treadle", "refresh")
    command(root, "dvc", "repro", "prepare_data")
    assert Prepared(root / layout.PREPARED).files == ["Houses.csv"]
    for source in (url, s3_url):
        assert predict(root / layout.MODEL, source, str(tmp_path / "out.csv")) == 2000
        assert len(pd.read_csv(tmp_path / "out.csv")) == 2000
    change(root, {"data.source": "data/sample"})
    assert not (root / layout.SOURCE_PIN).exists()
    assert project.refresh(root) == []
    (root / layout.SOURCE_COPY).write_text("someone's own")
    params.write_overrides(root, {"data.source": url})
    assert "is in use" in command(root, "treadle", "refresh", ok=False)
    params.write_overrides(root, {"data.source": "data/sample"})
    assert len(Prepared(run_stages(root, "prepare_data") / layout.PREPARED)) == 2000


@pytest.mark.soak
@pytest.mark.skipif(not FULL_SET.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_full_data_set_is_one_change_and_reaches_92_percent(tmp_path):
    create(tmp_path, "images", overrides={"data.source": str(FULL_SET)})
    command(tmp_path, "dvc", "repro")
    assert figures(tmp_path, "test")["accuracy"] >= 0.92
