import pytest

from tests.flows.cluster import Cluster, Project
from tests.support.s3 import Gateway


@pytest.fixture(scope="module")
def gateway(s3_server):
    """The way from the cluster to S3, which a test may cut."""
    gateway = Gateway(s3_server.port)
    yield gateway
    gateway.close()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3_server, gateway):
    variables = s3_server.environment | {"AWS_ENDPOINT_URL": gateway.endpoint}
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), variables)
    try:
        cluster.start_server()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="module")
def toy(cluster, s3_server):
    """A deployed project with a remote on S3."""
    project = Project.toy(cluster.folder / "toy project", cluster.environment)
    project.remote = s3_server.new_url()
    project.use_remote(project.remote)
    project.treadle("deploy")
    return project
