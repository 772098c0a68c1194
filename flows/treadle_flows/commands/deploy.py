"""`treadle deploy`."""

from treadle_flows.runs.checkout import Checkout
from treadle_flows.scheduling import address
from treadle_flows.scheduling.registration import register


def main() -> None:
    """Register the pools and the deployments of prefect.yaml with an existing server."""
    checkout = Checkout()
    address.connect()
    for line in register(checkout):
        print(f"Deployed {line}.")
