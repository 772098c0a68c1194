"""`treadle up`."""

import asyncio
import shlex
import socket

from treadle_flows.runs.checkout import Checkout
from treadle_flows.scheduling import address, login
from treadle_flows.scheduling.announcements import HOST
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

        is_default = address.configured_url() in (None, "", server.url)
        server.connect(checkout.root)
        for line in registration.register(checkout):
            print(f"Deployed {line}.")
        has_gpus = devices.visible().are_gpus
        ours = checkout.deployments.by_flow
        pools = sorted({one.pool for flow, one in ours.items() if flow != "fit" or has_gpus})
        print(_directions(server, checkout.deployments.address("train"), is_default), flush=True)

        async def keep_server_up() -> None:
            while True:
                await asyncio.sleep(1)
                if server.restart_if_ended():
                    print("The server had stopped, and is starting again.", flush=True)

        worker.serve(pools, keep_server_up)


def _directions(server: Server, deployment: str, is_default: bool) -> str:
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if settings.server.api.auth_string:
        source = "your PREFECT_SERVER_API_AUTH_STRING"
    else:
        source = f"what `cat {shlex.quote(str(login.path(settings.home)))}` prints"
    export = f"export {address.URL_VARIABLE}={server.url}"
    first = "" if is_default else f"  {export}    # your settings name another server\n"
    return f"""
To start a run, in another terminal in this folder:

{first}  prefect deployment run {shlex.quote(deployment)} --watch

In another folder:   {export}
In a browser:        {server.address}
On another machine:  ssh -N -L {server.port}:{HOST}:{server.port} {socket.gethostname()}
                     {export} PREFECT_API_AUTH_STRING=LOGIN

The browser's password, and LOGIN, is {source}.
"""
