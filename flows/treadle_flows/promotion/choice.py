"""Choosing the model that a command uses."""

from pathlib import Path

from treadle.errors import ConfigurationError
from treadle_flows import deployments
from treadle_flows.promotion.housekeeping import open_registry
from treadle_flows.runs.checkout import Checkout
from treadle_tasks import layout


def resolve_model(choice: str | None) -> tuple[Path, str]:
    """The checkpoint for `champion`, a version or a path, and words that say which it is.

    With no choice it is the champion, or where there is none, the workspace's model.
    """
    if choice is not None and choice != "champion" and not choice.isdecimal():
        if not Path(choice).is_file():
            raise ConfigurationError(
                f"There is no model at {choice}. Give `champion`, a version's number or a file."
            )
        return Path(choice), f"the model in {choice}"
    if choice is not None or Path(deployments.FILE).exists():
        models = open_registry(Checkout())
        reign = models.reign()
        champion = reign.version if reign else None
        number = int(choice) if choice and choice.isdecimal() else champion
        if number is not None:
            path = models.fetch_model(models.version(number), layout.WORK / "models")
            return path, f"version {number}" + (", the champion" if number == champion else "")
    if choice is not None:
        raise ConfigurationError(
            "There is no champion yet. A nightly run makes one, and so does `treadle promote`."
        )
    if not layout.MODEL.is_file():
        raise ConfigurationError(
            f"There is no champion and no {layout.MODEL}. Train one with `treadle run`."
        )
    return layout.MODEL, f"the workspace's model, {layout.MODEL}"
