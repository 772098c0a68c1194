"""The checks behind `treadle doctor`."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from prefect.exceptions import ObjectNotFound

from treadle.errors import TreadleError
from treadle.version import __version__
from treadle_flows import deployments
from treadle_flows.failures import MAKE_ROOM
from treadle_flows.promotion.notification import block_name
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.store import RUNS
from treadle_flows.scheduling import address, devices, liveness, registration
from treadle_flows.scheduling.api import client, online_workers
from treadle_flows.scheduling.dispatch import choose_pool
from treadle_tasks import params

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"

_LOW_DISK_BYTES = 1 << 30

Results = Iterator[tuple[str, str]]


class Finding(NamedTuple):
    """One line of the report."""

    level: str
    subject: str
    text: str


def examine(root: Path) -> Iterator[Finding]:
    """Check everything that can be checked from this folder, which may be only a worker's."""
    yield from _check("devices", _devices)
    yield from _check("disk", partial(_disk, root))
    server = _check("server", _server)
    yield from server
    if not (root / deployments.FILE).exists():
        yield Finding(NOTE, "project", "There is none in this folder, which suits a GPU worker.")
        return
    project = _check("project", partial(_project, root))
    yield from project
    if project[0].level != OK:
        return
    checkout = Checkout(root)
    yield from _check("remote", partial(_remote, checkout))
    if server[0].level == OK:
        yield from _check("deployments", partial(_deployments, checkout))
        yield from _check("pools", partial(_pools, checkout))
        yield from _check("notify", partial(_notification, root))


def _check(subject: str, check: Callable[[], Results]) -> list[Finding]:
    findings = []
    try:
        for level, text in check():
            findings.append(Finding(level, subject, text))
    except (TreadleError, OSError) as error:
        findings.append(Finding(PROBLEM, subject, str(error)))
    return findings


def _devices() -> Results:
    seen = devices.visible()
    yield OK, f"A worker here has {seen}" + ("." if seen.are_gpus else ", and sees no GPU.")


def _disk(root: Path) -> Results:
    free = shutil.disk_usage(root).free
    if free < _LOW_DISK_BYTES:
        yield PROBLEM, f"Only {free >> 20} MB are free. {MAKE_ROOM}"
    else:
        yield OK, f"{free >> 30} GB are free."


def _server() -> Results:
    url = address.connect()
    yield OK, f"Prefect {client().api_version()} answers at {url}."


def _project(root: Path) -> Results:
    params.load(root)
    checkout = Checkout(root)
    yield OK, f"{checkout.name}, on Treadle {__version__}; params.yaml is valid."
    if checkout.head() is None:
        yield NOTE, "git has no commit, so runs are not kept as experiments. Make one."


def _remote(checkout: Checkout) -> Results:
    store = checkout.store()
    if store.root == checkout.local_store().root:
        remedy = "For workers on other machines: `dvc remote add --default NAME URL`."
        yield NOTE, f"There is none, so the registry is in .treadle/. {remedy}"
        return
    name = f"{RUNS}/doctor-{uuid.uuid4().hex}"
    try:
        is_exclusive = store.create(name, {"try": 1}) and not store.create(name, {"try": 2})
    except OSError as error:
        raise TreadleError(f"Cannot write to {store.root}. {error}") from None
    store.remove(name)
    if is_exclusive:
        yield OK, f"{store.root} can be read and written."
    else:
        yield PROBLEM, f"{store.root} ignores If-None-Match, which the registry needs. Upgrade it."


def _deployments(checkout: Checkout) -> Results:
    registration.refuse_clash(checkout)
    for flow in checkout.deployments.by_flow:
        name = checkout.deployments.address(flow)
        try:
            deployed = client().read_deployment_by_name(name)
        except ObjectNotFound:
            yield PROBLEM, f"{name} is not on the server. Run `treadle deploy`."
            continue
        folder = Path(deployed.parameters.get("project", checkout.root))
        if folder.is_absolute() and folder != checkout.root:
            yield NOTE, f"{name} runs the project in {folder}. `treadle deploy` points it here."
        elif flow == "nightly" and (
            deployed.paused or not any(s.active for s in deployed.schedules)
        ):
            yield NOTE, f"{name} has no active schedule, so it runs only by hand."
        else:
            yield OK, f"{name} is on the pool {deployed.work_pool_name}."
    if not any(one.enabled for one in client().read_automations_by_name(liveness.DETECTOR)):
        remedy = "Run `treadle deploy`, or enable it in the UI."
        yield PROBLEM, f"Dead runs would stay Running without {liveness.DETECTOR!r}. {remedy}"


def _pools(checkout: Checkout) -> Results:
    resources = params.load(checkout.root).resources
    by_flow = checkout.deployments.by_flow
    needed = {one.pool: 1 for flow, one in by_flow.items() if flow != "fit"}
    if pool := choose_pool(resources, "fit", lambda: checkout.deployments.of("fit").pool):
        needed[pool] = resources.nodes
    for name in sorted({*needed, *(one.pool for one in by_flow.values())}):
        try:
            is_paused = client().read_work_pool(name).is_paused
        except ObjectNotFound:
            yield PROBLEM, f"There is no pool {name}. Run `treadle deploy`."
            continue
        workers = [worker.name for worker in online_workers(name)]
        if is_paused:
            yield PROBLEM, f"{name} is paused. Run `prefect work-pool resume {name}`."
        elif len(workers) < needed.get(name, 1):
            online = f"{len(workers)} of {needed[name]} workers" if workers else "no worker"
            remedy = f"Start one with `treadle worker --pool {name}`."
            yield PROBLEM if name in needed else NOTE, f"{name} has {online} online. {remedy}"
        else:
            yield OK, f"{name} has these workers online: {', '.join(workers)}."


def _notification(root: Path) -> Results:
    if (name := block_name(root)) is None:
        yield NOTE, "Nobody hears of failures. Name a block in promotion.notify."
        return
    kind, _, document = name.partition("/")
    try:
        client().read_block_document_by_name(document, kind, include_secrets=False)
    except ObjectNotFound:
        yield PROBLEM, f"There is no block {name}. `prefect block ls` lists them as TYPE/NAME."
    else:
        yield OK, f"Failures and refusals go to {name}."
