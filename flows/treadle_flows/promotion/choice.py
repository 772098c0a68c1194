"""Choosing the model that a command uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.errors import ConfigurationError
from treadle_flows import deployments
from treadle_flows.promotion.housekeeping import open_registry
from treadle_flows.promotion.sealed import ModelFiles, unpacked
from treadle_flows.runs.checkout import Checkout
from treadle_tasks import layout


@contextmanager
def chosen_model(choice: str | None) -> Iterator[ModelFiles]:
    """The files of `champion`, a version or a path. It prints which model that is.

    With no choice it is the champion, or where there is none, the workspace's model.
    """
    if choice is not None and choice != "champion" and not choice.isdecimal():
        if not Path(choice).is_file():
            raise ConfigurationError(
                f"There is no model at {choice}. Give `champion`, a version's number or a file."
            )
        print(f"Using the model in {choice}.")
        yield ModelFiles(Path(choice), Path(), f"The model in {choice}")
        return
    if choice is not None or Path(deployments.FILE).exists():
        models = open_registry(Checkout())
        reign = models.reign()
        champion = reign.version if reign else None
        number = int(choice) if choice and choice.isdecimal() else champion
        if number is not None:
            with unpacked(models, models.version(number), Path()) as files:
                print(f"Using version {number}{', the champion' * (number == champion)}.")
                yield files
            return
    if choice is not None:
        raise ConfigurationError(
            "There is no champion yet. A nightly run makes one, and so does `treadle promote`."
        )
    if not layout.MODEL.is_file():
        raise ConfigurationError(
            f"There is no champion and no {layout.MODEL}. Train one with `treadle run`."
        )
    print(f"Using the workspace's model, {layout.MODEL}.")
    yield ModelFiles(layout.MODEL, Path(), "The workspace's model")
