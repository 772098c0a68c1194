"""A night in a project of every release, against the champion that the release left."""

import pytest

from tests.flows.cluster import Cluster, Project
from tests.released import stored
from treadle_tasks import params


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), {})
    try:
        cluster.start_server()
        cluster.staff("cpu")
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def project(archive, cluster, tmp_path):
    project = Project(stored.unpack(archive, tmp_path), cluster.environment)
    project.treadle("deploy")
    cluster.post(f"/deployments/{cluster.deployment('nightly', project)['id']}/pause_deployment")
    yield project
    for flow in ("train", "nightly", "fit"):  # Another release's project has the same name.
        cluster.delete(f"/deployments/{cluster.deployment(flow, project)['id']}")


@pytest.mark.parametrize("archive", stored.projects(quick=["0.1.0-table"]))
def test_a_night_is_judged_against_the_stored_champion(cluster, project):
    epochs = params.load(project.root).trainer.max_epochs
    params.write_overrides(project.root, {"trainer.max_epochs": 2 * epochs})
    night = cluster.finish(cluster.start("nightly", project))
    assert night["state_name"] == "Promoted", night["state"]["message"]

    old, new = project.models()
    assert (old["status"], new["status"]) == ("past champion", "champion")
    assert new["decision"]["champion"] == 1
    # The data is the same, so version 1 scores tonight what it scored then.
    comparison = next(c for c in new["decision"]["comparisons"] if c["metric"] in old["metrics"])
    for role, version in (("champion", old), ("candidate", new)):
        assert comparison[role] == pytest.approx(version["metrics"][comparison["metric"]], abs=1e-3)

    assert "Version 1 is now the champion" in project.treadle("promote", 1).stdout
