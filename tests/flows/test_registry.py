import os
import resource
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.flows.cluster import BIN, Project, bare_environment
from tests.support.s3 import ACCESS_KEY, SECRET_KEY
from treadle import storage
from treadle.errors import TreadleError
from treadle_flows.promotion import housekeeping, registry
from treadle_flows.promotion.choice import chosen_model
from treadle_flows.promotion.registry import Decision, Registry, Version
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.remote import without_credentials
from treadle_flows.runs.store import Store
from treadle_tasks import layout
from treadle_tasks.data.made_files import sha256
from treadle_tasks.params import Promotion


@pytest.fixture(params=["folder", "s3"])
def models(request, tmp_path):
    root = (
        str(tmp_path / "store") if request.param == "folder" else request.getfixturevalue("s3_url")
    )
    return Registry(Store(root, {"url": root}))


@pytest.fixture
def project(tmp_path, monkeypatch):
    made = Project.create(tmp_path / "shop", bare_environment(tmp_path / "home"), recipe="table")
    monkeypatch.chdir(made.root)
    return made


def add(models, folder, name, accuracy=0.9, size=1):
    model = folder / f"{name}.ckpt"
    model.write_text(name * size)
    version = Version(
        **dict.fromkeys(["flow", "flow_run", "run", "data_hash", "inputs", "treadle"], name),
        metrics={"accuracy": accuracy},
        parameters={"promotion": Promotion().model_dump()},
        model_sha256=sha256(model),
    )
    return models.add(version, {registry.MODEL: model})


def chosen(choice):
    with chosen_model(choice) as files:
        return files.path


def test_runs_that_finish_together_get_a_number_each_and_one_champion(models, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        added = list(pool.map(lambda name: add(models, tmp_path, name), "abc"))
        won = list(pool.map(lambda one: models.promote(one.version, "", after=None), added))
    assert sorted(one.version for one in added) == models.numbers() == [1, 2, 3]
    assert won.count(True) == 1 and models.reign().version == added[won.index(True)].version
    assert [models.fetch_model(one, tmp_path / "out").read_text() for one in added] == list("abc")


def test_only_old_refused_versions_are_pruned(models, tmp_path):
    for name in "abcdef":
        add(models, tmp_path, name)
    for number in (1, 2, 3, 5, 6):  # 4 is from a run of `train`.
        models.decide(number, Decision(promoted=number == 1, reason=""))
    for number in (1, 3, 1):  # 3 is promoted against the gate, then rolled back.
        assert models.promote(number, "", after=models.reign())
    assert housekeeping.prune(models, keep=1) == [2, 5]
    assert housekeeping.prune(models, keep=1) == []
    for number in (1, 3, 4, 6):
        assert models.fetch_model(models.version(number), tmp_path / "out").exists()
    with pytest.raises(TreadleError, match="Version 2 was refused, and has been pruned"):
        models.promote(2, "", after=models.reign())
    assert models.reign().version == 1


def test_what_dead_runs_left_is_pruned_after_two_weeks(tmp_path):
    models = Registry(Store(str(tmp_path / "store"), {}))
    kept = {add(models, tmp_path, "a").file(registry.MODEL), "registry/versions/000001.json"}
    for name in ("runs/dead/x", "resume/dead/0/x", "registry/files/dead/x", "resume/live/0/old"):
        models.store.write(name, {})
    half_pruned = add(models, tmp_path, "b")
    models.settle(half_pruned.version, pruned=True)
    kept |= {"registry/versions/000002.json", "registry/fates/000002.json"}
    long_ago = time.time() - 15 * 86_400
    for path in (tmp_path / "store").rglob("*"):
        os.utime(path, (long_ago, long_ago))
    models.store.write("resume/live/0/new", {})
    housekeeping.prune(models, keep=1)
    left = {entry.name for entry in models.store.entries("")}
    assert left == kept | {"resume/live/0/old", "resume/live/0/new"}


def test_a_damaged_model_or_a_later_format_is_refused(models, tmp_path):
    version = add(models, tmp_path, "a")
    storage.write_bytes(models.store.locate(version.file(registry.MODEL)), b"")
    with pytest.raises(TreadleError, match="is damaged"):
        models.fetch_model(version, tmp_path / "out")
    storage.write_bytes(models.store.locate("registry/versions/000002.json"), b'{"format": 2}')
    with pytest.raises(TreadleError, match="later Treadle"):
        models.versions()


def test_a_write_that_runs_out_of_room_fails_clearly_and_leaves_the_champion(project, tmp_path):
    models = housekeeping.open_registry(Checkout())
    add(models, tmp_path, "a")
    add(models, tmp_path, "b")
    models.promote(1, "", after=None)
    done = subprocess.run(
        [BIN / "treadle", "promote", "2"],
        env=project.environment | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and done.stderr.startswith("error: ")
    assert chosen(None).read_text() == "a"
    assert [reign.version for reign in models.reigns()] == [1]


def test_the_model_is_chosen_by_name_number_or_path(project, tmp_path):
    with pytest.raises(TreadleError, match="treadle run"):
        chosen(None)
    with pytest.raises(TreadleError, match="no champion yet"):
        chosen("champion")
    storage.write_bytes(layout.MODEL, b"here")
    models = housekeeping.open_registry(Checkout())
    add(models, tmp_path, "a", accuracy=0.5)
    add(models, tmp_path, "b", accuracy=0.75)
    assert chosen(None) == layout.MODEL
    project.treadle("promote", 2)
    choices = {None: "b", "champion": "b", "1": "a", str(layout.MODEL): "here"}
    assert {one: chosen(one).read_text() for one in choices} == choices
    missing = project.treadle("promote", 9, check=False)
    assert missing.returncode == 1 and missing.stdout.startswith("error: There is no version 9.")
    _, first, second = (line.split() for line in project.treadle("models").stdout.splitlines())
    assert first[-2:] == ["0.5", "#"] and second[-2:] == ["0.75", "#" * 12] and "champion" in second


def test_promoting_by_hand_accepts_a_new_level(project, tmp_path):
    models = housekeeping.open_registry(Checkout())
    models.promote(add(models, tmp_path, "a").version, "", after=None)
    models.promote(add(models, tmp_path, "b").version, "", after=models.reign(), best=1)
    assert "now the level to keep" in project.treadle("promote", 2).stdout
    assert (models.reign().version, models.reign().best) == (2, None)
    assert "already" in project.treadle("promote", 2).stdout


def test_a_local_registry_joins_one_that_the_remote_already_has(project, tmp_path):
    local = housekeeping.open_registry(Checkout())
    local.promote(add(local, tmp_path, "ours").version, "", after=None)
    folder = tmp_path / f"remote/treadle/shop-{Checkout().deployments.id}"
    remote = Registry(Store(str(folder), {}))
    remote.promote(add(remote, tmp_path, "theirs").version, "", after=None)
    project.use_remote("../../remote")
    listed = [(model["flow_run"], model["champion"]) for model in project.models()]
    assert listed == [("theirs", True), ("ours", False)]
    assert chosen("2").read_text() == "ours"


def test_the_remotes_own_credentials_are_used_and_not_passed_on(project, s3_server, tmp_path):
    project.use_remote(s3_server.new_url())
    own = {"endpointurl": s3_server.endpoint, "region": "us-east-1"}
    secret = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    lines = [f"{name} = {value}" for name, value in (own | secret).items()]
    (project.root / ".dvc/config.local").write_text("\n".join(["['remote \"store\"']", *lines]))
    models = housekeeping.open_registry(Checkout())
    add(models, tmp_path, "a")
    assert len(project.models()) == 1
    passed_on = without_credentials(models.store.remote)
    assert own.items() <= passed_on.items() and not secret.keys() & passed_on.keys()


def test_another_kind_of_remote_is_a_clear_error(project):
    project.use_remote("ssh://localhost/store")
    with pytest.raises(TreadleError, match="kind ssh://, but Treadle needs S3 or a folder"):
        Checkout().store()


def test_a_record_that_lacks_fields_is_named(tmp_path):
    models = Registry(Store(str(tmp_path), {}))
    models.store.write("registry/versions/000001.json", {"version": 1})
    with pytest.raises(TreadleError, match=r"000001\.json is damaged"):
        models.versions()


def test_a_login_in_the_endpoint_is_refused_and_not_shown(project):
    remote = "[core]\nremote = r\n['remote \"r\"']\nurl = s3://b\n"
    remote += "endpointurl = http://me:hunter2@127.0.0.1\n"
    (project.root / ".dvc/config").write_text(remote)
    with pytest.raises(TreadleError, match="holds a login") as raised:
        Checkout().store()
    assert "hunter2" not in str(raised.value)
