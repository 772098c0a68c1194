"""A version's data: whole, sound, out of `dvc gc`'s reach, and brought back without loss."""

import hashlib
import json
import re
import shutil
import tarfile

import pytest

from tests.flows.cluster import Project, bare_environment
from tests.flows.test_identity import RELEASED, clone
from tests.flows.test_registry import add
from tests.support.damage import cached, damage, damaged_objects, largest
from tests.support.processes import wait_for
from tests.tasks.pipelines import edited_stage
from treadle import storage
from treadle_flows.promotion import housekeeping
from treadle_flows.promotion.registry import SNAPSHOT, Decision, Registry
from treadle_flows.runs import kept_data, snapshot
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.store import Store
from treadle_tasks import layout, params

ROWS = "data/sample/houses.csv"


def append(project, count, path=ROWS):
    start = rows(project, path)
    with (project.root / path).open("a") as file:
        file.writelines(f"2025-01-01,hills,{start + n},3,1990,no,250000\n" for n in range(count))


def rows(project, path=ROWS):
    return len((project.root / path).read_text().splitlines()) - 1


def houses(cluster, tmp_path, name):
    cluster.staff("cpu")
    settings = {"trainer.max_epochs": 2, "model.members": 2, "resources.accelerator": "cpu"}
    project = Project.create(tmp_path / name, cluster.environment, settings, recipe="table")
    project.use_remote(tmp_path / "remote")
    project.command("git", "commit", "-qam", "Set up")
    project.treadle("deploy")
    cluster.post(f"/deployments/{cluster.deployment('nightly', project)['id']}/pause_deployment")
    return project


@pytest.fixture
def released(tmp_path):
    with tarfile.open(RELEASED) as archive:
        archive.extractall(tmp_path, filter="data")
    return Project(tmp_path / "table", bare_environment(tmp_path / "home"))


def test_applying_an_experiment_saves_edits_and_rows_first(released):
    root, extra = released.root, "data/extra.csv"
    storage.write_bytes(root / extra, b"header\n")
    (root / ".env").write_text("KEY=old")
    released.command("dvc", "add", extra)
    released.command("git", "add", "data", ".env")
    released.command("git", "commit", "-m", "More")
    released.treadle("models", "--fetch", 1)
    append(released, 3, extra)
    append(released, 5, "data/raw/1.csv")
    (root / ".env").write_text("KEY=hunter2")
    params.write_overrides(root, {"optimizer.lr": 0.5})

    output = released.treadle("models", "--apply", "version-1").stdout
    assert (rows(released, "data/raw/1.csv"), params.load(root).optimizer.lr) == (600, 0.02)
    (saved,) = re.findall(r"--apply (work-\w+)", output)
    released.treadle("models", "--apply", saved)
    assert (rows(released, "data/raw/1.csv"), rows(released, extra)) == (605, 3)
    assert params.load(root).optimizer.lr == 0.5 and (root / ".env").read_text() == "KEY=hunter2"
    assert "hunter2" not in released.command("git", "log", "-p", "--glob=refs/exps/??/*").stdout


@pytest.mark.soak
def test_applying_refuses_to_overwrite_a_model_that_dvc_has_no_copy_of(released):
    released.treadle("models", "--fetch", 1)
    (released.root / layout.MODEL).write_text("trained by hand")
    refusal = released.treadle("models", "--apply", "version-1", check=False)
    assert refusal.returncode == 1 and "would overwrite models/model.ckpt" in refusal.stdout
    assert (released.root / layout.MODEL).read_text() == "trained by hand"


def test_fetching_a_released_version_whose_data_is_gone_is_an_error(released):
    other = clone(released, "other")
    other.command("dvc", "gc", "--workspace", "--cloud", "--force")
    done = other.treadle("models", "--fetch", 1, check=False)
    assert done.returncode == 1 and "error: Version 1 cannot be brought back" in done.stdout
    assert "version-1" not in other.command("git", "for-each-ref").stdout


def test_data_goes_with_the_last_version_that_needs_it(tmp_path):
    models = Registry(Store(str(tmp_path / "store"), {}))
    needs = {"a": ["aa1", "bb1"], "b": ["aa1", "cc1", "dd1"], "c": ["ee1"], "running": ["dd1"]}
    for run, names in needs.items():
        kept_data.claim(models.store, run, names)
        for name in names:
            models.store.write(f"{kept_data.OBJECTS}/files/md5/{name[:2]}/{name[2:]}", {})
    for run in "abc":
        version = add(models, tmp_path, run)
        models.decide(version.version, Decision(promoted=run == "a", reason=""))
    models.promote(1, "", after=None)
    assert housekeeping.prune(models, keep=1) == [2]
    left = [kept_data.object_name(one.name) for one in models.store.entries(kept_data.OBJECTS)]
    assert left == ["aa1", "bb1", "dd1", "ee1"]
    assert kept_data.runs(models.store) == {"a", "c", "running"}


@pytest.mark.soak
@pytest.mark.parametrize("added", ["data/sample", ROWS])
def test_rows_that_added_data_has_gained_are_in_the_version(cluster, tmp_path, added):
    project = houses(cluster, tmp_path, f"gained-{len(added)}")
    project.command("git", "rm", "-r", "--cached", "--quiet", added)
    project.command("git", "commit", "-m", "Leave the data to DVC")
    project.command("dvc", "add", added)
    if added == ROWS:  # The other `.dvc` file stays untracked.
        project.command("git", "add", "data")
        project.command("git", "commit", "-m", "Add")
    append(project, 50)
    status = project.command("git", "status", "--porcelain").stdout
    run = cluster.finish(cluster.start("train", project))
    version = project.version_of(run)
    assert version["rows"] == 2050 and (project.root / ROWS).stat().st_nlink == 1
    assert project.command("git", "status", "--porcelain").stdout == status

    append(project, 7)
    assert project.command("dvc", "checkout", f"{added}.dvc", check=False).returncode != 0
    (advice,) = re.findall(r"`treadle (models --apply \S+)`", cluster.logs(run))
    (saved,) = re.findall(r"--apply (work-\w+)", project.treadle(*advice.split()).stdout)
    assert rows(project) == 2050 and "up to date" in project.command("dvc", "status").stdout
    project.command("dvc", "gc", "--all-commits", "--all-experiments", "--force")
    project.treadle("models", "--apply", saved)
    assert rows(project) == 2057

    other = clone(project, "other")
    other.command("dvc", "gc", "--workspace", "--cloud", "--force")
    assert not list(tmp_path.glob("remote/files/md5/*/*.dir"))
    other.treadle("models", "--fetch", 1)
    other.command("dvc", "exp", "apply", "version-1")
    other.command("dvc", "repro", "--force", "--single-item", "fit")
    again = hashlib.sha256((other.root / layout.MODEL).read_bytes()).hexdigest()
    assert (rows(other), again) == (2050, version["model_sha256"])


@pytest.mark.soak
def test_deployed_runs_make_again_what_is_damaged_in_the_cache_or_the_remote(cluster, tmp_path):
    project, remote = houses(cluster, tmp_path, "damaged"), tmp_path / "remote"

    def train(**overrides):
        run = cluster.finish(cluster.start("train", project, overrides=overrides))
        assert not damaged_objects(tmp_path)
        return project.version_of(run)["model_sha256"], cluster.logs(run)

    first, _ = train()
    kept = sorted(remote.glob("treadle/*/data/objects/**/*"))
    project.treadle("models", "--apply", project.models()[0]["experiment"])
    array = cached(project.root, largest(project.root / layout.PREPARED))
    model = cached(project.root, project.root / layout.MODEL)
    damage(array)
    damage(model)
    shutil.rmtree(remote / "files")
    again, logs = train()
    assert again == first and logs.count("was damaged") == 2
    assert sorted(remote.glob("treadle/*/data/objects/**/*")) == kept  # Stored once.

    # A worker's input is damaged in the remote, and then what it hands back.
    cluster.staff("cpu", "gpu-1")
    for spoiled in (array, model):
        damage(remote / spoiled.relative_to(project.root / ".dvc/cache"))
        model.unlink()
        again, logs = train(**{"resources.pool": "gpu"})
        assert again == first and "Sending fit once more" in logs

    # Of a version's two copies, one is enough.
    (copy,) = remote.glob(f"treadle/*/data/objects/files/md5/{array.parent.name}/{array.name}")
    damage(copy)
    other = clone(project, "other")
    other.treadle("models", "--fetch", 1)
    assert copy.read_bytes() == array.read_bytes()
    other.command("dvc", "exp", "apply", "version-1")
    assert json.loads(other.command("dvc", "status", "--json").stdout) == {}
    assert not damaged_objects(tmp_path)


@pytest.mark.soak
def test_rows_that_come_as_a_deployed_stage_ends_are_not_taken_for_read(cluster, tmp_path):
    project, source = houses(cluster, tmp_path, "late"), tmp_path / "late/data/own.csv"
    shutil.copy(project.root / ROWS, source)
    params.write_overrides(project.root, {"data.source": "data/own.csv"})
    ended, go = tmp_path / "ended", tmp_path / "go"
    with edited_stage(project.root, "prepare_data") as stage:
        stage["cmd"] += f" && touch {ended} && until [ -e {go} ]; do sleep 0.1; done"
    run = cluster.start("train", project)
    wait_for(ended.exists, "the stage to end")
    append(project, 50, "data/own.csv")
    go.touch()
    assert "changed while it ran" in cluster.finish(run, "FAILED")["state"]["message"]
    assert project.version_of(cluster.finish(cluster.start("train", project)))["rows"] == 2050


def leave_to_dvc(project, path):
    project.command("git", "rm", "-r", "--cached", "--quiet", "--ignore-unmatch", path)
    project.command("git", "commit", "--allow-empty", "-m", "Leave the data to DVC")
    project.command("dvc", "add", path)
    project.command("git", "add", "--all")
    project.command("git", "commit", "-m", "Add")


@pytest.mark.soak
def test_applying_changes_nothing_outside_the_projects_folder(released, tmp_path):
    top = Project(tmp_path, released.environment)
    shutil.rmtree(released.root / ".git")
    with (released.root / "prefect.yaml").open("a") as file:
        file.write('id: ""\n')

    def write(text, *names):
        for name in names:
            storage.write_bytes(tmp_path / "app" / name, text.encode())

    def outside():
        files = {path.name: path.read_text() for path in (tmp_path / "app").iterdir()}
        return files, top.command("git", "ls-files", "--stage").stdout

    write("old", "edited", "committed", "staged")
    top.command("git", "init", "-q")
    top.command("git", "add", "app", "table")
    top.command("git", "commit", "-m", "First")
    released.treadle("models", "--fetch", 1)
    write("later", "committed", "added")
    top.command("git", "add", "app")
    top.command("git", "commit", "-m", "Later")
    write("in the index", "staged")
    top.command("git", "add", "app")
    write("at work", "edited", "staged", "untracked")
    params.write_overrides(released.root, {"optimizer.lr": 0.5})
    before = outside()

    (saved,) = re.findall(r"work-\w+", released.treadle("models", "--apply", "version-1").stdout)
    assert (outside(), params.load(released.root).optimizer.lr) == (before, 0.02)
    released.treadle("models", "--apply", saved)
    assert (outside(), params.load(released.root).optimizer.lr) == (before, 0.5)


@pytest.mark.soak
def test_applying_keeps_the_files_that_dvcignore_hides_or_refuses(released):
    root = released.root
    leave_to_dvc(released, "data/raw")
    released.treadle("models", "--fetch", 1)
    storage.write_bytes(root / "data/raw/old/notes.bak", b"notes")
    with (root / ".dvcignore").open("a") as file:
        file.write("*.bak\n")
    refusal = released.treadle("models", "--apply", "version-1", check=False).stdout
    assert "would overwrite data/raw/old/notes.bak" in refusal
    released.treadle("models", "--apply", re.findall(r"work-\w+", refusal)[0])
    assert (root / "data/raw/old/notes.bak").read_text() == "notes"


@pytest.mark.soak
@pytest.mark.parametrize("is_added", [False, True])
def test_rows_in_a_linked_folder_are_trained_on_and_watched(cluster, tmp_path, is_added):
    project, linked = houses(cluster, tmp_path, f"linked-{is_added}"), "data/sample/more/b.csv"
    (tmp_path / "elsewhere").mkdir()
    (project.root / linked).parent.symlink_to(tmp_path / "elsewhere")
    (project.root / linked).write_text((project.root / ROWS).read_text().partition("\n")[0] + "\n")
    append(project, 100, linked)
    if is_added:
        leave_to_dvc(project, "data/sample")
    for count in (2100, 2150):
        version = project.version_of(cluster.finish(cluster.start("train", project)))
        assert version["rows"] == count
        append(project, 50, linked)

    assert "treadle refresh" in project.command("dvc", "repro", "prepare_data", check=False).stdout
    project.treadle("refresh")
    for count in (2200, 2250):
        assert f"{count:,}" in project.command("dvc", "repro", "prepare_data").stdout
        append(project, 50, linked)
    output = project.treadle("models", "--apply", version["experiment"]).stdout
    assert "other contents of data/sample/more" in output and rows(project, linked) == 300


@pytest.mark.soak
@pytest.mark.parametrize(
    ("source", "gained", "restored"),
    [("data/raw/1.csv", 7, 650), ("data/raw", 0, 650), ("data/raw", 7, 600)],
)
def test_a_released_version_whose_dvc_file_was_behind_its_lock(released, source, gained, restored):
    root, name = released.root, "data/raw/1.csv"

    def grow(count):
        lines = (root / name).read_text().splitlines(keepends=True)
        (root / name).write_text("".join(lines + lines[1 : count + 1]))

    params.write_overrides(root, {"data.source": source})
    leave_to_dvc(released, source)
    grow(50)
    released.command("dvc", "commit", "--force", "prepare_data")
    checkout = Checkout(root)
    models = housekeeping.open_registry(checkout)
    version = models.version(1).model_copy(update={"commit": checkout.head()})
    files = [*snapshot.PIPELINE_FILES, f"{source}.dvc"]
    snapshot.save(models.store, version.file(SNAPSHOT), root, files, checkout.credentials)
    models.store.write("registry/versions/000001.json", version.model_dump(mode="json"))
    grow(gained)

    fetched = released.treadle("models", "--fetch", 1).stdout
    assert ("trained on other contents of data/raw" in fetched) == (restored == 600)
    (saved,) = re.findall(r"--apply (work-\w+)", fetched)
    for advice in re.findall(r"^  (\w.*?) +#", fetched, re.MULTILINE):
        released.command(*advice.split())
    assert rows(released, name) == restored and (root / layout.MODEL).exists()
    released.treadle("models", "--apply", saved)
    assert rows(released, name) == 650 + gained
