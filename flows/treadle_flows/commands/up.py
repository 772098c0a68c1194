"""`treadle up`."""

import asyncio
import shlex

from treadle import storage
from treadle_flows.runs.checkout import Checkout
from treadle_flows.scheduling import address
from treadle_flows.scheduling.server import Server
from treadle_tasks import params


def main(*, port: int = 4200) -> None:
    """Start a Prefect server, the deployments and workers on this machine. Ctrl-C stops them.

    Parameters
    ----------
    port
        For the server and its UI, on 127.0.0.1.
    """
    checkout = Checkout()
    params.load()
    with Server(port) as server:
        from treadle_flows.scheduling import devices, registration, worker

        server.wait_until_ready()
        address.use(server.url)
        for line in registration.register(checkout):
            print(f"Deployed {line}.")
        has_gpus = devices.visible().are_gpus
        ours = checkout.deployments.by_flow
        pools = sorted({one.pool for flow, one in ours.items() if flow != "fit" or has_gpus})
        train = shlex.quote(checkout.deployments.address("train"))
        print(
            f"\nThe UI is at {server.address}. To start a run from another terminal:\n\n"
            f"  export {address.URL_VARIABLE}={server.url}\n"
            f"  prefect deployment run {train} --watch\n",
            flush=True,
        )

        async def keep_server_up() -> None:
            while True:
                await asyncio.sleep(1)
                if server.restart_if_ended():
                    print("The server had stopped, and is starting again.", flush=True)

        storage.write_bytes(address.ANNOUNCEMENT, server.url.encode())
        try:
            worker.serve(pools, keep_server_up)
        finally:
            storage.remove(address.ANNOUNCEMENT)
