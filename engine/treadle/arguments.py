"""A constructor's arguments as command-line options."""

import argparse
import contextlib
import inspect
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def add_to_parser(cls: type, parser: argparse.ArgumentParser) -> None:
    """Add an option for each argument of a type that a command line can express."""
    group = parser.add_argument_group(cls.__name__)
    for name, (annotation, default) in _constructor_parameters(cls).items():
        has_default = default is not inspect.Parameter.empty
        if annotation is inspect.Parameter.empty:
            annotation = type(default) if has_default and default is not None else str
        if options := _options_for(annotation, default):
            default = default if has_default else argparse.SUPPRESS
            group.add_argument(f"--{name}", default=default, **options)


def from_namespace(cls: type, namespace: argparse.Namespace) -> dict[str, Any]:
    """The parsed values that the constructor takes."""
    names = _constructor_parameters(cls)
    return {name: value for name, value in vars(namespace).items() if name in names}


def _constructor_parameters(cls: type) -> dict[str, tuple[Any, Any]]:
    """Annotation and default by name, following `**kwargs` into base classes."""
    found: dict[str, tuple[Any, Any]] = {}
    for constructor in (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        hints = {}
        with contextlib.suppress(NameError):  # A name imported only for type checkers.
            hints = typing.get_type_hints(constructor)
        for p in parameters:
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                found.setdefault(p.name, (hints.get(p.name, p.empty), p.default))
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return found


def _options_for(annotation: Any, default: Any) -> dict[str, Any]:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return {"type": type(members[0]), "choices": members}
    if (origin or annotation) in (list, tuple, Sequence):
        example = default[0] if isinstance(default, list | tuple) and default else ""
        item = _options_for(members[0] if members else type(example), None)
        return item and {"type": item["type"], "nargs": "*"}
    kinds = [annotation]
    if origin in (typing.Union, types.UnionType):
        kinds = [member for member in members if member is not type(None)]
        if len(kinds) == 1:
            return _options_for(kinds[0], default)
    if kinds == [bool]:
        return {"type": _boolean, "nargs": "?", "const": True}
    readers = [kind for kind in (int, float, str, Path) if kind in kinds]
    if len(readers) <= 1:
        return {"type": readers[0]} if readers else {}

    def value(text: str) -> Any:
        for reader in readers[:-1]:
            with contextlib.suppress(ValueError):
                return reader(text)
        return readers[-1](text)

    return {"type": value}


def _boolean(text: str) -> bool:
    if text.lower() not in _WORDS:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return _WORDS[text.lower()]
