"""Editing dvc.yaml, as users do."""

import contextlib

from treadle_tasks import yaml_editing


@contextlib.contextmanager
def edited_stage(root, name):
    document = yaml_editing.editor().load(root / "dvc.yaml")
    yield document["stages"][name]
    yaml_editing.save(document, root / "dvc.yaml")
