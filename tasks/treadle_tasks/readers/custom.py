"""A user's own DataModule prepares its data in a folder that DVC then versions."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from treadle import DataModule, seed_everything, storage
from treadle_tasks.data import Json, Prepared, made_files, named_paths, own_code
from treadle_tasks.errors import DataError, listing
from treadle_tasks.params import Data
from treadle_tasks.readers.sources import Source

# Unlisted files up to this size stay with the model, in case they turn out to be learnt.
_MOST_KEPT_BYTES = 16 << 20


def prepare(source: Path | None, options: Data, folder: Path) -> Prepared:
    """Fill `data_dir`, and note which of its files the model may need for new input."""
    files = folder / own_code.FILES
    data, changed, outside = fill(files, source, options.model_dump(), {})
    sizes = {entry.name: entry.size for entry in storage.walk(files)}
    for pattern in options.learnt:
        if not made_files.matching(sizes, [pattern]):
            raise DataError(
                f"data.learnt names {pattern!r}, and data_dir has no such file after prepare_data. "
                f"It has {listing(list(sizes), 10) or 'none'}."
            )
    learnt = made_files.matching(sizes, options.learnt)
    unlisted = sorted({*changed} - {*learnt, *made_files.matching(changed, options.converted)})
    if unlisted and own_code.overrides(data, "predict_dataloader"):
        print(
            f"prepare_data wrote {listing(unlisted, 5)}. For `treadle predict`, list what it fits "
            "to the training data in data.learnt, and the rest in data.converted."
        )
    if outside:
        print(
            f"prepare_data wrote {listing(outside, 5)}, outside data_dir. No version will have it."
        )
    are_small = sum(sizes.get(name, 0) for name in unlisted) <= _MOST_KEPT_BYTES
    manifest = {
        "recipe": "custom",
        "made": made_files.hashes(files, sorted(learnt + unlisted)),
        "outside": outside,
        "kept": learnt + [name for name in unlisted if are_small and name in sizes],
    }
    return Prepared.write(folder, manifest)


def fill(
    files: Path, source: Path | None, options: Json, learnt: Mapping[str, Path]
) -> tuple[DataModule, list[str], list[str]]:
    """Copy the source and any learnt files, and call `prepare_data`.

    Also gives what it has changed in `data_dir`, and if it takes one, elsewhere.
    """
    files.mkdir(parents=True)
    copies = {}
    if source is not None:
        listed = Source(source, hidden=True)
        copies = {name: listed.root / name for name in listed.names}
    for name, path in {**copies, **learnt}.items():
        made_files.place(path, files / name)
    with made_files.watching(files) as changed:
        seed_everything(0, verbose=False)
        data = own_code.datamodule(options, files)
        if source is not None and not data.has_prepared_data:
            raise DataError(
                f"{options['datamodule']} takes no `data_dir`, so it cannot be given data.source. "
                "Add that argument to its constructor, or set data.source to null."
            )
        with ExitStack() as stack:
            is_watched = data.has_prepared_data and own_code.overrides(data, "prepare_data")
            outside = (
                stack.enter_context(named_paths.watching(options, files)) if is_watched else []
            )
            data.prepare_data()
    return data, changed, outside
