import asyncio
import time

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from treadle_flows.scheduling.busy_database import retrying


def test_a_request_that_met_a_busy_database_is_repeated_whole():
    bodies = []

    async def endpoint(request):
        bodies.append(await request.body())
        if len(bodies) < 3:
            raise TimeoutError
        return Response(b"stored", 201)

    handlers = {Exception: lambda *_: Response(status_code=503)}
    app = Starlette(routes=[Route("/", endpoint, methods=["POST"])], exception_handlers=handlers)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(retrying(app)))
    response = asyncio.run(client.post("http://127.0.0.1/", content=b"run"))
    assert (response.status_code, response.content, bodies) == (201, b"stored", [b"run"] * 3)


@pytest.mark.soak
def test_a_runs_end_is_soon_in_the_database_where_a_late_watcher_looks(cluster):
    flow = cluster.post("/flows/", name="watched")
    for _ in range(4):
        run = cluster.post("/flow_runs/", flow_id=flow["id"], state={"type": "RUNNING"})
        cluster.set_state(run, "COMPLETED")
        time.sleep(1)
        where = {"resource": {"id": [f"prefect.flow-run.{run['id']}"]}}
        events = cluster.post("/events/filter", filter=where)["events"]
        assert "prefect.flow-run.Completed" in [event["event"] for event in events]
