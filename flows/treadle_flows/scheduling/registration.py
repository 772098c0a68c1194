"""Registering a project's pools, deployments and the crash detector with a server."""

import os
import subprocess
import sys

from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker

from treadle.errors import ConfigurationError
from treadle_flows import deployments
from treadle_flows.runs.checkout import Checkout
from treadle_flows.scheduling import liveness
from treadle_flows.scheduling.api import client
from treadle_tasks import params


def register(checkout: Checkout) -> list[str]:
    """Create or update everything in prefect.yaml; returns a line for each deployment."""
    resources = params.load(checkout.root).resources
    checkout.store()  # An unusable remote should not wait for the first night to be noticed.
    ours = checkout.deployments.by_flow
    named = set() if resources.pool in ("auto", "local") else {resources.pool}
    for pool in sorted({deployment.pool for deployment in ours.values()} | named):
        _ensure_pool(pool)
    _deploy(checkout)
    if nightly := ours.get("nightly"):
        _one_at_a_time(nightly)
    liveness.install_detector()
    return [f"{flow}/{one.name} on the pool {one.pool}" for flow, one in ours.items()]


def _ensure_pool(name: str) -> None:
    """A pool that exists keeps its type, such as Docker or Kubernetes."""
    template = ProcessWorker.get_default_base_job_template()
    try:
        client().create_work_pool(
            WorkPoolCreate(name=name, type=ProcessWorker.type, base_job_template=template)
        )
    except ObjectAlreadyExists:
        return


def _deploy(checkout: Checkout) -> None:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "prefect", "--no-prompt", "deploy", "--all"],
        cwd=checkout.root,
        env={**os.environ, "PWD": str(checkout.root)},
        capture_output=True,
        text=True,
    )
    try:
        for flow in checkout.deployments.by_flow:
            client().read_deployment_by_name(checkout.deployments.address(flow))
        registered = done.returncode == 0
    except ObjectNotFound:
        registered = False
    if not registered:
        lines = (done.stdout + done.stderr).strip().splitlines()
        raise ConfigurationError("\n".join([f"Prefect refused {deployments.FILE}:", *lines[-8:]]))


def _one_at_a_time(deployment: deployments.Deployment) -> None:
    # A queue's limit counts runs in the database. A deployment's own limit rests on leases, which
    # a restart of the server forgets, and that crashes a healthy run.
    if deployment.queue in (None, "default"):
        raise ConfigurationError(
            f"In {deployments.FILE}, give the nightly deployment a work_queue_name of its own, "
            "so that nights cannot overlap."
        )
    queue = client().read_work_queue_by_name(deployment.queue, deployment.pool)
    client().update_work_queue(queue.id, concurrency_limit=1)
