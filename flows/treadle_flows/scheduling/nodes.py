"""Forming one job from several workers, through torch's elastic launcher."""

import socket
import sys
import time
from typing import Any
from urllib.parse import urlsplit

from treadle_flows import settings
from treadle_flows.ports import free_ports
from treadle_flows.runs.store import Store
from treadle_flows.scheduling.api import client
from treadle_flows.scheduling.job import Job
from treadle_tasks.orchestration.stage_tasks import log

_POLL_SECONDS = 0.5


def launcher(store: Store, job: Job) -> list[str]:
    """Wait until every node is ready; returns the command that starts this node's ranks.

    The wait has no end of its own: the sender cancels the job if a node fails or never comes.
    """
    folder = f"{job.folder}/{job.id}"
    log(f"Node {job.node} of {job.nodes} is ready, and waits for the others.")
    if job.node == 0:
        for node in range(1, job.nodes):
            _wait_for(store, f"{folder}/{node}.json")
        store.write(f"{folder}/0.json", {"host": _own_address(), "port": free_ports(1)[0]})
    else:
        store.write(f"{folder}/{job.node}.json", {})
    leader = _wait_for(store, f"{folder}/0.json")
    return [
        *(sys.executable, "-P", "-m", "torch.distributed.run", "--no-python"),
        *(f"--nnodes={job.nodes}", f"--node-rank={job.node}", f"--nproc-per-node={job.devices}"),
        *(f"--master-addr={leader['host']}", f"--master-port={leader['port']}"),
        "--max-restarts=0",  # A new attempt is the sender's, with fresh workers.
    ]


def _wait_for(store: Store, name: str) -> dict[str, Any]:
    while (document := store.read(name)) is None:
        time.sleep(_POLL_SECONDS)
    return document


def _own_address() -> str:
    """This machine's address on the way to the Prefect server, which all nodes can reach."""
    if address := settings.node_address():
        return address
    host = urlsplit(str(client().api_url)).hostname
    family, kind, _, _, target = socket.getaddrinfo(host, 80, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Chooses a route; sends nothing.
        return str(probe.getsockname()[0])
