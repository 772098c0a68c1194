"""Changing a user's YAML file while keeping its comments, quotes and long lines."""

import io
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from treadle import storage


class _SpellsNull(RoundTripRepresenter):
    """A class of its own, since DVC writes dvc.lock with the shared one."""


_SpellsNull.add_representer(
    type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
)


def editor() -> YAML:
    """Loads a document in the form that `save` takes."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.Representer = _SpellsNull
    return yaml


def save(document: object, path: Path) -> None:
    """Replace the file, whole or not at all."""
    text = io.BytesIO()
    editor().dump(document, text)
    storage.write_bytes(path, text.getvalue())
