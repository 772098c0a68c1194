"""Registering a project's pools, deployments and the crash detector with a server."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prefect.client.schemas.actions import VariableCreate, WorkPoolCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker

from treadle.errors import ConfigurationError
from treadle_flows import deployments
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.remote import default_remote
from treadle_flows.scheduling import liveness
from treadle_flows.scheduling.api import client
from treadle_tasks import params


def register(checkout: Checkout) -> list[str]:
    """Create or update everything in prefect.yaml; returns a line for each deployment."""
    resources = params.load(checkout.root).resources
    default_remote(checkout.root)  # An unusable one should not wait for the first night.
    refuse_clash(checkout)
    ours = checkout.deployments.by_flow
    named = set() if resources.pool in ("auto", "local") else {resources.pool}
    for pool in sorted({deployment.pool for deployment in ours.values()} | named):
        _ensure_pool(pool)
    _deploy(checkout)
    _mark(checkout)
    if nightly := ours.get("nightly"):
        _one_at_a_time(nightly)
    liveness.install_detector()
    return [f"{flow}/{one.name} on the pool {one.pool}" for flow, one in ours.items()]


def refuse_clash(checkout: Checkout) -> None:
    """Stop if another project has a deployment of one of our names, which would be replaced."""
    deployed = dict(_deployed(checkout))
    # `fit` has no folder of its own.
    usual = next(filter(None, (one.parameters.get("project") for one in deployed.values())), None)
    for name, deployment in deployed.items():
        folder = deployment.parameters.get("project", usual)
        if _is_anothers(checkout, deployment, folder):
            raise ConfigurationError(
                f"On this server {name} is another project's{f', in {folder}' if folder else ''}. "
                f"Give each entry under `deployments` in {deployments.FILE} another name; the "
                "`name` at the top can stay. Or, if that project is no longer in use, remove its "
                f"deployments with `prefect deployment delete`: {', '.join(deployed)}."
            )


def _deployed(checkout: Checkout) -> Iterator[tuple[str, DeploymentResponse]]:
    for name in map(checkout.deployments.address, checkout.deployments.by_flow):
        with suppress(ObjectNotFound):
            yield name, client().read_deployment_by_name(name)


def _is_anothers(checkout: Checkout, deployment: DeploymentResponse, folder: str | None) -> bool:
    ours = checkout.identity
    if folder == str(checkout.root):
        return False  # Its runs are of this folder already.
    if variable := client().read_variable_by_name(_variable(deployment)):
        return ours.is_other_than(str(variable.value))
    if folder is None or not Path(folder).is_absolute():
        return False
    # Release 0.1 deployed it, or `prefect deploy` did.
    if (Path(folder) / deployments.FILE).exists():
        theirs = Checkout(Path(folder)).identity.mark
        return theirs is None or ours.is_other_than(theirs)
    return bool(checkout.deployments.id)  # Without one, this may be that project, moved.


def _mark(checkout: Checkout) -> None:
    """A variable outlives `prefect deploy`, which replaces a deployment's tags and labels."""
    if (mark := checkout.identity.mark) is not None:
        for _, deployment in _deployed(checkout):
            name = _variable(deployment)
            if (variable := client().read_variable_by_name(name)) and variable.value != mark:
                client().delete_variable_by_name(name)
            if not variable or variable.value != mark:
                client().create_variable(VariableCreate(name=name, value=mark))


def _variable(deployment: DeploymentResponse) -> str:
    return f"treadle_project_of_{deployment.id.hex}"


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
