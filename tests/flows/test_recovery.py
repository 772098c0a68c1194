"""Looking for crashed runs."""

from unittest.mock import Mock
from uuid import uuid4

from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from treadle_flows.scheduling import liveness, recovery


def test_a_run_of_a_deleted_deployment_holds_up_no_other(monkeypatch):
    orphan, ours = (
        FlowRun(flow_id=uuid4(), deployment_id=uuid4(), name=name, state=Crashed())
        for name in ("orphan", "ours")
    )
    server = Mock()
    server.read_flow_runs.side_effect = [[orphan, ours], []]
    server.read_flow_run_states.return_value = []
    server.read_deployment.side_effect = [
        ObjectNotFound(Exception()),
        Mock(entrypoint="treadle_flows.train.train"),
    ]
    for module in (liveness, recovery):
        monkeypatch.setattr(module, "client", lambda: server)
    recovery.see_to("cpu")
    server.create_flow_run_from_deployment.assert_called_once()
    assert server.create_flow_run_from_deployment.call_args.kwargs["name"] == "ours-attempt-2"
