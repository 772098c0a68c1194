"""`treadle init`."""

import shlex
from pathlib import Path

from treadle_flows.deployments import prefect_yaml
from treadle_tasks import project
from treadle_tasks.params import RecipeName


def main(
    folder: Path,
    /,
    *,
    recipe: RecipeName = "images",
    data: str | None = None,
    target: str | None = None,
) -> None:
    """Create a git and DVC project that runs as it is.

    Parameters
    ----------
    folder
        Where to create it. The project takes the folder's name.
    recipe
        The kind of data and model; custom is for your own Module and DataModule.
    data
        A file, a folder or an s3:// prefix, which is referred to and not copied.
        By default, a small sample.
    target
        The column of a table to predict.
    """
    name = folder.resolve().name
    project.create(folder, prefect_yaml(name), recipe, data, target)
    print(f"Created the project {name}. Train it with:\n")
    print(f"  cd {shlex.quote(str(folder))}\n  treadle run")
