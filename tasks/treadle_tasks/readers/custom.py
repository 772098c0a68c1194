"""A user's own DataModule prepares its data in a folder that DVC then versions."""

import shutil
from pathlib import Path

from treadle import seed_everything
from treadle_tasks.data import Json, Prepared, own_code
from treadle_tasks.errors import DataError
from treadle_tasks.params import Data
from treadle_tasks.readers.sources import Source


def prepare(source: Path | None, options: Data, folder: Path) -> Prepared:
    """Copy the source, if there is one, and let the DataModule's `prepare_data` add to it."""
    files = folder / own_code.FILES
    files.mkdir(parents=True)
    if source is not None:
        listed = Source(source, hidden=True)
        for name in listed.names:
            (files / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(listed.root / name, files / name)
    seed_everything(0, verbose=False)
    data = own_code.datamodule(options.model_dump(), files)
    if source is not None and not data.has_prepared_data:
        raise DataError(
            f"{options.datamodule} takes no `data_dir`, so it cannot be given data.source. "
            "Add that argument to its constructor, or set data.source to null."
        )
    data.prepare_data()
    return Prepared.write(folder, {"recipe": "custom"})


def prepare_inputs(source: Path, options: Data, preprocessing: Json, folder: Path) -> Prepared:
    """New inputs go the same way as the training data did."""
    return prepare(source, options, folder)
