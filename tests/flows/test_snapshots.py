"""What a run takes with it, and the copy of its resume state."""

import random
from pathlib import Path

import pytest

from tests.flows.cluster import Project, bare_environment
from tests.support.damage import damage
from tests.support.processes import wait_for
from tests.tasks.pipelines import edited_stage
from treadle import storage
from treadle.errors import TreadleError
from treadle_flows import deployments
from treadle_flows.runs import snapshot
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.mirror import Mirror
from treadle_flows.runs.store import Store
from treadle_flows.runs.workspace import workspace
from treadle_tasks import params


@pytest.fixture
def toy(tmp_path):
    return Project.toy(tmp_path / "toy", bare_environment(tmp_path / "home"))


def test_a_snapshot_has_tracked_and_declared_files_but_no_credentials(toy):
    for name in (".env", "keys/prod.env", "notes.txt", "credentials.json"):
        storage.write_bytes(toy.root / name, b"x")
    (toy.root / "archive").symlink_to(toy.control)
    toy.command("git", "add", ".env", "keys", "notes.txt", "archive")
    files = set(snapshot.select(Checkout(toy.root), params.load(toy.root)))
    assert {"toy.py", "notes.txt", "params.yaml", "dvc.yaml"} <= files
    assert not files & {".env", "keys/prod.env", "credentials.json", ".dvc/config", "archive"}


def test_a_snapshot_has_ignored_code_and_untracked_parameter_files(toy):
    (toy.root / ".git/info/exclude").write_text("toy.py")
    for name in ("mine.yaml", "vars.yaml"):
        (toy.root / name).write_text("a: 1")
    with edited_stage(toy.root, "fit") as stage:
        stage["params"].append({"mine.yaml": ["a"]})
        stage["vars"] = ["vars.yaml:a"]
    files = snapshot.select(Checkout(toy.root), params.load(toy.root))
    assert {"toy.py", "mine.yaml", "vars.yaml"} <= set(files)


def test_a_damaged_archive_is_named_and_not_unpacked(toy, tmp_path):
    store = Store(str(tmp_path / "store"), {})
    (toy.root / "noise").write_bytes(random.Random(0).randbytes(100_000))
    snapshot.save(store, "code.tar.gz", toy.root, ["noise"], Checkout(toy.root).credentials)
    damage(tmp_path / "store/code.tar.gz")
    with pytest.raises(TreadleError, match=r"code\.tar\.gz is damaged"):
        snapshot.restore(store, "code.tar.gz", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_files_that_settings_name_as_credentials_enter_no_archive(toy, tmp_path, monkeypatch):
    named = ["conf/aws", "conf/profiles", "conf/gcs.json", "conf/login", "conf/token"]
    for name in [*named, "conf/plain", "../home/.aws/credentials", ".dvc/cache/data"]:
        storage.write_bytes(toy.root / name, b"made up")
    (toy.root / "pyproject.toml").write_text('[tool.prefect]\napi.key = "made up"')
    (toy.root / ".dvc/config.local").write_text(
        "['remote \"a\"']\nurl = s3://a\ncredentialpath = ../conf/aws\n"
        f"configpath = {toy.root}/conf/profiles\n"
        "['remote \"b\"']\nurl = gs://b\ncredentialpath = ../conf/gcs.json\n"
        "['remote \"c\"']\nurl = ssh://127.0.0.1/c\nkeyfile = ../conf/login\n"
    )
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "conf/token")
    (toy.root / "conf/twin").hardlink_to(toy.root / "conf/aws")
    links = {"alias": "aws", "home": "../../home/.aws/credentials", "data": "../.dvc/cache/data"}
    for name, target in (links | {"dvc": "../.dvc/config.local"}).items():
        (toy.root / "conf" / name).symlink_to(target)
    toy.command("git", "add", "conf", "pyproject.toml")

    checkout, harmless = Checkout(toy.root), ["conf/data", "conf/plain"]
    selected = snapshot.select(checkout, params.load(toy.root))
    assert [name for name in selected if name.startswith(("conf", "pyproject"))] == harmless
    # A stage's inputs are sent from a workspace, which links the folders that git ignores.
    store = Store(str(tmp_path / "store"), {})
    with workspace(tmp_path / "runs", tmp_path / "cache") as space:
        space.link("conf", toy.root / "conf")
        snapshot.save(store, "inputs", space.root, ["conf"], checkout.credentials)
    snapshot.restore(store, "inputs", tmp_path / "worker")
    assert [entry.name for entry in storage.walk(tmp_path / "worker")] == harmless


def test_an_experiment_holds_the_workspaces_files_and_leaves_git_alone(toy, tmp_path):
    checkout = Checkout(toy.root)
    status, head = toy.command("git", "status", "--porcelain").stdout, checkout.head()
    storage.write_bytes(tmp_path / "work/new ü.py", b"new")
    checkout.keep_experiment("trial", head, tmp_path / "work", ["new ü.py", "params.yaml"])
    ref = f"refs/exps/{head[:2]}/{head[2:]}/trial"
    changes = toy.command("git", "diff", "-z", "--name-status", head, ref).stdout
    assert changes.split("\0")[:-1] == ["A", "new ü.py", "D", "params.yaml"]
    assert (toy.command("git", "status", "--porcelain").stdout, checkout.head()) == (status, head)


def test_workspaces_are_separate_and_never_write_through_a_link(tmp_path):
    storage.write_bytes(tmp_path / "data/rows.csv", b"rows")
    with workspace(tmp_path / "runs", tmp_path / "cache", depth=1) as first:
        first.link("../data", tmp_path / "data")
        first.link("../data/rows.csv", tmp_path / "data/rows.csv")
        assert (first.root / "../data/rows.csv").read_bytes() == b"rows"
        with workspace(tmp_path / "runs", tmp_path / "cache") as second:
            assert not first.root.is_relative_to(second.root)
    assert not first.root.exists() and (tmp_path / "data/rows.csv").read_bytes() == b"rows"


def test_the_mirror_gives_back_the_newest_state_of_the_same_fit_only(tmp_path):
    store, here = Store(str(tmp_path / "store"), {}), tmp_path / "here"
    with pytest.raises(KeyboardInterrupt), Mirror(store, "fit", here).following("run"):
        storage.write_bytes(here / "key/best-1.ckpt", b"1")
        storage.write_bytes(here / "key/last.ckpt", b"1")
        wait_for(lambda: len(store.entries("resume")) == 3, "the first copy")
        storage.remove(here / "key/best-1.ckpt")
        storage.write_bytes(here / "key/last.ckpt", b"2")
        raise KeyboardInterrupt
    assert len(store.entries("resume")) == 2
    for key in ("fit", "other"):
        Mirror(store, key, tmp_path / key).restore()
    assert [entry.name for entry in storage.walk(tmp_path / "fit")] == ["key/last.ckpt"]
    assert (tmp_path / "fit/key/last.ckpt").read_bytes() == b"2"
    assert storage.walk(tmp_path / "fit")[0].modified == pytest.approx(
        storage.walk(here)[0].modified, abs=1e-5
    )
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("name", ["fashion", "no", "2024", "my shop", "größe: x"])
def test_a_projects_name_survives_prefect_yaml(tmp_path, name):
    (tmp_path / "prefect.yaml").write_text(deployments.prefect_yaml(name))
    read = deployments.read(tmp_path)
    assert read.project == name and read.of("fit") == (name, "gpu", None)


def test_the_repositorys_deployments_are_those_of_a_new_project():
    checked_in = Path(__file__).parents[2] / "prefect.yaml"
    assert checked_in.read_text() == deployments.prefect_yaml("fashion")
