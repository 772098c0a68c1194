"""`treadle promote`."""

from pathlib import Path

from treadle_flows.promotion.housekeeping import open_registry
from treadle_flows.promotion.sealed import unpacked
from treadle_flows.runs.checkout import Checkout


def main(version: int, /) -> None:
    """Make a registered model the champion, or roll back to it. Nights then keep its level.

    Parameters
    ----------
    version
        Its number in `treadle models`.
    """
    models = open_registry(Checkout())
    chosen = models.version(version)
    with unpacked(models, chosen, Path()) as files:  # Is it whole, and does it still answer?
        if chosen.sealed:
            files.load(use_gpu=False)
    while True:
        reign = models.reign()
        is_champion = reign is not None and reign.version == version
        if reign and is_champion and reign.best is None:
            print(f"Version {version} is the champion already.")
            return
        if models.promote(version, "Promoted by hand.", after=reign):
            break
    if is_champion:
        print(f"Version {version} stays the champion, and is now the level to keep.")
    else:
        undo = f" To go back: treadle promote {reign.version}" if reign else ""
        print(f"Version {version} is now the champion.{undo}")
