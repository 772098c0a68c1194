"""The flow `train`, as deployed: the five stages in a snapshot, ending in a registered version."""

from pathlib import Path
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed

from treadle_flows.promotion.notification import reporting_failure
from treadle_flows.promotion.recording import earlier_attempt, open_run, record
from treadle_flows.scheduling import liveness
from treadle_tasks import layout


@flow(persist_result=False)
def train(overrides: dict[str, Any] | None = None, project: str = ".") -> State[None]:
    """Train with dotted overrides of params.yaml, and register the model without promoting it."""
    root = Path(project)

    def work() -> State[None]:
        with reporting_failure(root, "train"), open_run(root, overrides or {}) as (run, models):
            run.refresh()
            run.run_stages(*layout.STAGES)
            inputs = run.dvc.call("fingerprint", stage="fit")
            version = earlier_attempt(run, models, inputs) or record(run, models, "train", inputs)
        return Completed(message=f"Registered version {version.version}.")

    return liveness.supervise(work)
