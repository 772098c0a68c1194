"""The pipeline under DVC itself."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from ruamel.yaml import YAML

from tests.support.damage import cached, damage, damaged_objects, largest
from tests.support.manual import CHECKOUT
from tests.tasks.pipelines import edited_stage
from tests.tasks.projects import change, command, create, figures, run_stages
from treadle import storage
from treadle_flows.deployments import prefect_yaml
from treadle_tasks import layout, params, project
from treadle_tasks.data import Prepared
from treadle_tasks.scoring import TrainedModel
from treadle_tasks.usage.prediction import predict

FULL_SET = Path("/usr/share/datasets/fashion-mnist")
IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


def stale(root):
    return set(json.loads(command(root, "dvc", "status", "--json").splitlines()[-1]))


def treadle_run(root, tmp_path, **options):
    home = {"HOME": str(tmp_path), "PREFECT_HOME": str(tmp_path / "prefect")}
    return command(root, "treadle", "run", **options, **home)


def listing_of(root, stage):
    name = YAML(typ="safe").load(root / "dvc.lock")["stages"][stage]["outs"][0]["md5"]
    return root / ".dvc/cache/files/md5" / name[:2] / name[2:]


def imported(output):
    return {line.split("|")[-1].strip() for line in output.splitlines() if "import time:" in line}


def commit(root):
    command(root, "git", "add", "--all")
    command(root, "git", "-c", "user.name=T", "-c", "user.email=t@localhost", "commit", "-m", "Run")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = create(tmp_path_factory.mktemp("dvc"), "table", overrides={"trainer.max_epochs": 2})
    (root / "prefect.yaml").write_text(prefect_yaml("test"))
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


def test_a_damaged_array_from_the_cache_stops_the_stage_and_is_made_again(root):
    array = largest(root / layout.PREPARED)
    sound = array.read_bytes()
    damage(cached(root, array))
    shutil.rmtree(root / layout.PREPARED)
    params.write_overrides(root, {"split.seed": 1})
    assert "was damaged. Run `dvc repro`" in command(root, "dvc", "repro", "setup", ok=False)
    assert command(root, "dvc", "repro", "setup").count("Running stage") == 2
    assert array.read_bytes() == sound and not damaged_objects(root / ".dvc/cache")


@pytest.mark.soak
@pytest.mark.parametrize("links", ["copy", "hardlink", "symlink"])
def test_treadle_run_makes_again_whatever_is_damaged_in_the_cache(root, tmp_path, links):
    command(root, "dvc", "config", "cache.type", links)
    lock, outputs = (root / "dvc.lock").read_bytes(), [largest(root / layout.PREPARED)]
    outputs.append(root / layout.MODEL)
    sound = [path.read_bytes() for path in outputs]
    for path in outputs:
        damage(cached(root, path))
        path.unlink()
    command(root, "dvc", "checkout")  # DVC takes them for sound.
    damage(listing_of(root, "setup"))
    treadle_run(root, tmp_path)
    assert [path.read_bytes() for path in outputs] == sound
    assert (root / "dvc.lock").read_bytes() == lock and not damaged_objects(root / ".dvc/cache")


@pytest.mark.soak
def test_a_listing_with_a_wrong_name_is_not_locked_as_the_output(root):
    listing, lock = listing_of(root, "prepare_data"), (root / "dvc.lock").read_bytes()
    listing.chmod(0o644)
    listing.write_text(listing.read_text().replace("options.json", "optionr.json"))
    listing.chmod(0o444)
    shutil.rmtree(root / layout.PREPARED)
    assert "was damaged. Run `dvc repro`" in command(root, "dvc", "repro", "setup", ok=False)
    command(root, "dvc", "repro", "setup")
    assert (root / "dvc.lock").read_bytes() == lock


@pytest.mark.soak
def test_damaged_added_data_is_restored_from_the_remote_or_else_left_alone(root, tmp_path):
    rows = root / "data/sample/houses.csv"
    sound = rows.read_bytes()
    command(root, "git", "rm", "-r", "--cached", "--quiet", "data/sample")
    command(root, "dvc", "add", "data/sample")
    command(root, "dvc", "remote", "add", "store", tmp_path / "remote")
    command(root, "dvc", "push", "--remote=store", "data/sample.dvc")
    damage(cached(root, rows))
    rows.unlink()
    command(root, "dvc", "checkout")
    for _ in range(2):
        output = command(root, "dvc", "repro", "--force", "-s", "prepare_data", ok=False)
        assert "houses.csv is damaged, and DVC has no sound copy" in output and rows.exists()
    command(root, "dvc", "remote", "default", "store")
    assert "has been restored" in command(root, "dvc", "repro", "--force", "-s", "prepare_data")
    assert rows.read_bytes() == sound and len(Prepared(root / layout.PREPARED)) == 2000


@pytest.mark.soak
def test_a_damaged_copy_of_an_s3_source_is_downloaded_again(root, s3_url):
    storage.copy(root / "data/sample/houses.csv", f"{s3_url}/houses.csv")
    change(root, {"data.source": s3_url})
    rows = root / layout.SOURCE_COPY / "houses.csv"
    damage(cached(root, rows))
    rows.unlink()
    command(root, "dvc", "checkout", layout.SOURCE_PIN)
    for _ in range(2):
        assert "treadle refresh" in command(root, "dvc", "repro", "prepare_data", ok=False)
    command(root, "treadle", "refresh")
    command(root, "dvc", "repro", "prepare_data")
    assert rows.read_bytes() == (root / "data/sample/houses.csv").read_bytes()


LATE_CHANGES = {
    "rows": "echo 2025-01-01,hills,80,3,1990,no,250000 >> data/sample/houses.csv",
    "value": "echo 'limit: 2' > mine.yaml",
}


@pytest.mark.parametrize(
    ("late", "way"),
    [
        ("rows", "dvc"),
        pytest.param("value", "dvc", marks=pytest.mark.soak),
        *(pytest.param(late, "treadle", marks=pytest.mark.soak) for late in LATE_CHANGES),
    ],
)
def test_a_change_after_the_stages_process_has_ended_leaves_it_stale(root, tmp_path, late, way):
    (root / "mine.yaml").write_text("limit: 1\n")
    (root / "once").touch()
    with edited_stage(root, "prepare_data") as stage:
        stage["cmd"] += f" && if [ -e once ]; then rm once; {LATE_CHANGES[late]}; fi"
        stage["params"].append({"mine.yaml": ["limit"]})
    if way == "dvc":
        assert "changed as it ended" in command(root, "dvc", "repro", "prepare_data")
    else:
        assert "changed while it ran" in treadle_run(root, tmp_path, ok=False)
    assert "prepare_data" in stale(root)
    assert "Running stage" in command(root, "dvc", "repro", "prepare_data")  # Not the run cache.
    assert len(Prepared(root / layout.PREPARED)) == 2000 + (late == "rows")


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
        assert predict(TrainedModel(root / layout.MODEL), source, str(tmp_path / "out.csv")) == 2000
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
