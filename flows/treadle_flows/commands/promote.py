"""`treadle promote`."""

from treadle_flows.promotion.housekeeping import open_registry
from treadle_flows.runs.checkout import Checkout
from treadle_tasks import layout


def main(version: int, /) -> None:
    """Make a registered model the champion, or roll back to it.

    Parameters
    ----------
    version
        Its number in `treadle models`.
    """
    models = open_registry(Checkout())
    models.fetch_model(models.version(version), layout.WORK / "models")  # Is it whole?
    while True:
        reign = models.reign()
        if reign and reign.version == version:
            print(f"Version {version} is the champion already.")
            return
        if models.promote(version, "Promoted by hand.", after=reign):
            undo = f" To go back: treadle promote {reign.version}" if reign else ""
            print(f"Version {version} is now the champion.{undo}")
            return
