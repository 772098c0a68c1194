"""Reading params.yaml, applying overrides, and explaining what is wrong."""

from collections.abc import Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import pydantic
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from treadle.errors import ConfigurationError
from treadle_tasks import yaml_editing
from treadle_tasks.errors import suggest
from treadle_tasks.layout import PARAMS
from treadle_tasks.params.schema import Params


def load(root: Path = Path(), overrides: Mapping[str, Any] | None = None) -> Params:
    """The project's parameters, with dotted overrides applied in memory."""
    return _checked(_read(root / PARAMS, YAML(typ="safe", pure=True)), overrides or {})


def write_overrides(root: Path, overrides: Mapping[str, Any]) -> Params:
    """Check dotted overrides, then write them into params.yaml, keeping its comments."""
    params = load(root, overrides)
    if overrides:
        document = _read(root / PARAMS, yaml_editing.editor())
        _apply(document, overrides)
        yaml_editing.save(document, root / PARAMS)
    return params


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn `KEY=VALUE` arguments into overrides. Values are read as YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise ConfigurationError(
                f"{assignment!r} should be KEY=VALUE, such as trainer.max_epochs=2."
            )
        try:
            overrides[key.strip()] = YAML(typ="safe", pure=True).load(value)
        except (YAMLError, ValueError):  # the second for what only looks like a date
            overrides[key.strip()] = value
    return overrides


def _read(path: Path, yaml: YAML) -> MutableMapping[str, Any]:
    try:
        document = yaml.load(path.read_bytes())
    except FileNotFoundError:
        raise ConfigurationError(
            f"There is no {PARAMS} in {path.parent.resolve()}. "
            "Go to a project's folder, or create one with `treadle init DIR`."
        ) from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise ConfigurationError(f"{PARAMS}{where}: not valid YAML: {problem}.") from None
    if not isinstance(document, MutableMapping):
        raise ConfigurationError(f"{PARAMS} should hold sections such as `data:` and `trainer:`.")
    return document


def _apply(document: MutableMapping[str, Any], overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        *parents, name = key.split(".")
        node = document
        for parent in parents:
            if node.get(parent) is None:
                node[parent] = {}
            node = node[parent]
            if not isinstance(node, MutableMapping):
                raise ConfigurationError(f"Cannot set {key}: {parent} is a value, not a section.")
        if isinstance(value, Mapping) and not parents:
            _apply(document, {f"{key}.{inner}": item for inner, item in value.items()})
        else:
            node[name] = value


def _checked(document: MutableMapping[str, Any], overrides: Mapping[str, Any]) -> Params:
    _apply(document, overrides)
    present = {name: section for name, section in document.items() if section is not None}
    try:
        return Params.model_validate({name: {} for name in Params.model_fields} | present)
    except pydantic.ValidationError as error:
        raise ConfigurationError(f"{PARAMS}: {_explain(error)}") from None


def _explain(error: pydantic.ValidationError) -> str:
    """One sentence for each wrong key."""
    known = list(Params.model_fields)
    for section, field in Params.model_fields.items():
        assert field.annotation is not None
        known += [f"{section}.{name}" for name in field.annotation.model_fields]
    sentences: dict[str, str] = {}
    for problem in error.errors():
        depth = 3 if problem["loc"][1:2] in (("columns",), ("args",)) else 2
        key = ".".join(map(str, problem["loc"][:depth]))
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "extra_forbidden":
            moved = [name for name in known if name.endswith(f".{problem['loc'][-1]}")]
            sentences[key] = f"unknown key {key}. {suggest(key, moved or known)}"
        elif problem["type"] == "model_type":
            sentences[key] = f"{key} should be a section with keys of its own."
        elif "." not in key:
            sentences[key] = f"{key}: {message}".removeprefix(": ") + "." * (
                message[-1] not in ".?"
            )
        elif key in sentences:  # another member of a union
            sentences[key] = f"{sentences[key][:-1]} or {message.removeprefix('should be ')}."
        else:
            sentences[key] = f"{key} is {problem['input']!r}, but {message}."
    return "\n".join(sentences.values())
