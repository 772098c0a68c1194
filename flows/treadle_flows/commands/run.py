"""`treadle run`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from treadle_flows import artifacts, deployments
from treadle_flows.head_start import HeadStart
from treadle_flows.scheduling import address
from treadle_flows.scheduling.server import Server
from treadle_tasks import layout, params


def main(
    *, assignments: Annotated[list[str] | None, Parameter(name=("--set", "-S"), negative="")] = None
) -> None:
    """Run the five stages here, as a Prefect flow. Stages that are up to date are skipped.

    Parameters
    ----------
    assignments
        KEY=VALUE, such as trainer.max_epochs=2. It is written to params.yaml. May be repeated.
    """
    root = Path.cwd()
    overrides = params.parse_overrides(assignments or [])
    params.load(root, overrides)
    project = deployments.read(root).project
    with ExitStack() as stack:
        # Both children start up while this process imports Prefect.
        server = None
        if not os.environ.get(address.URL_VARIABLE):
            server = stack.enter_context(Server(embedded=True))
        stages = stack.enter_context(HeadStart(root))
        if url := address.configured_url():
            address.use(url)
        params.write_overrides(root, overrides)
        stages.start()
        from treadle_flows.local import train_in_place

        if server and not url:
            server.connect()
        train_in_place(project, stages)
        _summarise(root)


def _summarise(root: Path) -> None:
    from treadle_tasks.reports.measures import in_words

    print(f"\nTest:    {in_words(artifacts.read_metrics(root)['test'])}")
    print(f"Model:   {root / layout.MODEL}")
    print(f"Report:  {root / layout.REPORT}")
    print(f"Metrics: {root / layout.metrics_file('test')}, or `dvc metrics show`", flush=True)
