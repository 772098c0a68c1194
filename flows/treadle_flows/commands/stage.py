"""`treadle stage`."""

from typing import Literal

from treadle_tasks.stages import runner


def main(name: Literal["prepare_data", "setup", "fit", "validate", "test"], /) -> None:
    """Run one stage in the working directory, whether or not it is stale.

    Parameters
    ----------
    name
        The stage.
    """
    runner.run_as_process(name)
