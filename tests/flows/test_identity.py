"""Projects of one name, new ones and those that release 0.1.0 made, with one remote."""

import re
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.flows.cluster import Project, bare_environment
from tests.flows.test_registry import add
from treadle.errors import ConfigurationError
from treadle_flows import deployments
from treadle_flows.promotion.housekeeping import open_registry
from treadle_flows.runs.checkout import Checkout

RELEASED = Path(__file__).parents[1] / "released/0.1.0/table.tar.xz"


@pytest.fixture
def environment(tmp_path):
    return bare_environment(tmp_path / "home")


@pytest.fixture
def released(tmp_path, environment):
    """It has one version, in the remote beside it."""
    with tarfile.open(RELEASED) as archive:
        archive.extractall(tmp_path, filter="data")
    return Project(tmp_path / "table", environment)


def namesake(folder, environment, remote, has_id=True):
    made = Project.create(folder / "table", environment, recipe="table")
    made.use_remote(remote)
    if not has_id:
        (made.root / "prefect.yaml").write_text(deployments.prefect_yaml("table"))
    made.command("git", "commit", "-qam", "Set up")
    return made


def runs(project):
    return [one.run for one in open_registry(Checkout(project.root)).versions()]


def clone(project, name, *options):
    target = project.root.with_name(name)
    project.command("git", "clone", "-q", *options, project.root.as_uri(), target)
    return Project(target, project.environment)


def test_projects_of_one_name_have_a_registry_each(released, environment, tmp_path):
    (stored,) = runs(released)
    others = {
        name: namesake(tmp_path / name, environment, tmp_path / "remote", has_id=name != "old")
        for name in ("eu", "us", "old")
    }
    assert others["eu"].models() == []
    assert "is another project's" in others["old"].treadle("models").stdout
    for name, other in others.items():
        add(open_registry(Checkout(other.root), patient=True), tmp_path, name)
    for name, other in others.items():
        assert runs(other) == runs(clone(other, "clone")) == [name]
        other.root = other.root.rename(other.root.with_name("moved"))
        assert runs(other) == [name]
    assert runs(released) == runs(clone(released, "clone")) == [stored]


def test_a_clone_without_history_refuses_a_name_that_another_project_wants(released, tmp_path):
    (stored,) = runs(released)
    released.command("git", "commit", "--allow-empty", "-m", "Later")
    shallow = clone(released, "shallow", "--depth=1")
    new, old = (
        namesake(tmp_path / name, released.environment, tmp_path / "remote", has_id=name == "new")
        for name in ("new", "old")
    )
    add(open_registry(Checkout(new.root), patient=True), tmp_path, "new")
    assert runs(shallow) == [stored]

    add(open_registry(Checkout(old.root), patient=True), tmp_path, "old")
    theirs, copy = clone(old, "shallow", "--depth=1"), clone(old, "copy")
    shutil.rmtree(copy.root / ".git")
    for project in (shallow, theirs, copy):
        with pytest.raises(ConfigurationError, match="git fetch --unshallow") as refusal:
            runs(project)
    for project in (shallow, theirs):
        project.command("git", "fetch", "--unshallow")
    with (copy.root / "prefect.yaml").open("a") as file:
        file.write(re.findall(r'id: "\w+"', str(refusal.value))[0])
    assert [runs(one) for one in (shallow, theirs, copy)] == [[stored], ["old"], ["old"]]


def test_of_two_projects_without_ids_the_first_to_run_has_the_bare_name(environment, tmp_path):
    eu, us = (
        namesake(tmp_path / name, environment, tmp_path / "remote", has_id=False)
        for name in ("eu", "us")
    )
    first, second = (Checkout(one.root).store(patient=True).root for one in (eu, us))
    assert first == str(tmp_path / "remote/treadle/table") != second
    assert [Checkout(one.root).store().root for one in (eu, us)] == [first, second]


def test_a_project_whose_history_is_gone_is_told_how_to_keep_its_registry(released):
    shutil.rmtree(released.root / ".git")
    released.command("git", "init", "-q")
    released.command("git", "commit", "--allow-empty", "-m", "Anew")
    assert 'add `id: ""` to prefect.yaml' in released.treadle("models").stdout
    with (released.root / "prefect.yaml").open("a") as file:
        file.write('id: ""\n')
    assert len(runs(released)) == 1


@pytest.mark.parametrize("value", ["../other", "0123", "[]"])
def test_an_id_that_cannot_name_a_folder_is_refused(tmp_path, value):
    (tmp_path / "prefect.yaml").write_text(f"{deployments.prefect_yaml('shop')}id: {value}\n")
    with pytest.raises(ConfigurationError, match="`id` should be"):
        deployments.read(tmp_path)


@pytest.mark.soak
def test_one_server_tells_clones_and_moved_projects_from_namesakes(cluster, released, tmp_path):
    def deploys(project):
        project.environment = cluster.environment
        done = project.treadle("deploy", check=False)
        assert done.returncode == 0 or "is another project's" in done.stdout, done.stdout
        folder = cluster.get("/deployments/name/train/table")["parameters"]["project"]
        return folder == str(project.root)

    new, old = (
        namesake(tmp_path / name, cluster.environment, tmp_path / "remote", has_id=name == "new")
        for name in ("new", "old")
    )
    released.environment = cluster.environment
    # As release 0.1.0 left it, the server knows only the project's folder.
    released.treadle("deploy")
    for variable in cluster.post("/variables/filter"):
        cluster.delete(f"/variables/{variable['id']}")
    assert not deploys(new) and not deploys(old)
    released.root = released.root.rename(tmp_path / "moved")
    assert not deploys(new) and deploys(released)
    assert not deploys(old) and deploys(clone(released, "clone"))
    assert "is another project's" in new.treadle("doctor", check=False).stdout

    text = (new.root / "prefect.yaml").read_text()
    (new.root / "prefect.yaml").write_text(text.replace('- name: "table"', "- name: table-eu"))
    assert "Deployed train/table-eu" in new.treadle("deploy").stdout
    new.root = new.root.rename(tmp_path / "new/moved")
    assert "Deployed train/table-eu" in new.treadle("deploy").stdout
