"""`treadle worker`."""

from prefect.exceptions import ObjectNotFound

from treadle.errors import ConfigurationError
from treadle_flows.scheduling import address, worker
from treadle_flows.scheduling.api import client


def main(*, pool: str) -> None:
    """Take runs from a pool of an existing server. Working files go under this folder.

    Parameters
    ----------
    pool
        cpu for the flows train and nightly, gpu for the stages they send. Created if absent.
    """
    address.connect()
    try:
        kind = client().read_work_pool(pool).type
    except ObjectNotFound:
        kind = worker.Worker.type
    if kind != worker.Worker.type:
        raise ConfigurationError(
            f"The pool {pool} is of the type {kind}. Use `prefect worker start --pool {pool}`."
        )
    worker.serve([pool])
