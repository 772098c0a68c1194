"""What a model.ckpt remembers of how it answered, so that any later difference is noticed."""

import ast
import hashlib
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.errors import CheckpointError
from treadle.version import __version__
from treadle_tasks.data.made_files import Hashes
from treadle_tasks.errors import listing

SAMPLES = 8
"""The most that are stored for a replay."""

# Shares of an output's scale. Other processors round otherwise, by far less than this.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2


class SealError(CheckpointError):
    """The model would not answer as it did when it was trained."""


@dataclass(frozen=True)
class Seal:
    """Plain data, which holds no code and no file of the user's: only their hashes."""

    packages: dict[str, str | None]
    inputs: Any = None
    outputs: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)
    """The size of each output, where its own values do not show it."""
    code: dict[str, list[str]] = field(default_factory=dict)
    made: Hashes = field(default_factory=dict)
    """The files in `data_dir` that are learnt, or might be."""
    outside: list[str] = field(default_factory=list)
    """Where else `prepare_data` has written."""
    needs_data: bool = False
    """Whether the Module gives the outputs only if it is set up beside a DataModule."""

    def changed_code(self, home: Path) -> list[str]:
        """The files that now differ in more than comments and layout."""
        return [name for name, then in self.code.items() if not {*then} & {*digests(home / name)}]

    def check(self, outputs: Mapping[str, Tensor], subject: str) -> None:
        """Stop unless these outputs for the stored inputs are the stored ones."""
        for name, now in outputs.items():
            if words := difference(self.outputs[name], now, self.scales.get(name)):
                raise self.failure(subject, f"{name} {words}")

    def failure(self, subject: str, symptom: str) -> SealError:
        """The error for a model that has changed, with the likely cause."""
        now = versions(list(self.packages))
        if changed := [name for name, then in self.packages.items() if now[name] != then]:
            cause = listing(
                [f"{name} was {self.packages[name]} and is now {now[name]}" for name in changed]
            )
            remedy = "Install what it was trained with"
        else:
            unversioned = [name for name, version in now.items() if version is None]
            cause = "a change in a file, variable or package that its code reads"
            cause += f", such as {listing(unversioned, 5)}" if unversioned else ""
            cause += ", or a value that its `setup` takes from the data" * self.needs_data
            remedy = "Undo that change"
        return SealError(
            f"{subject} no longer answers as it did when it was trained: {symptom}. "
            f"The likely cause: {cause}. {remedy}, or train a new model."
        )


def difference(then: Tensor, now: Tensor, scale: float | None = None) -> str | None:
    """How two outputs differ beyond the tolerance, in words; None if they do not."""
    if then.shape != now.shape:
        return f"has the shape {tuple(now.shape)} in place of {tuple(then.shape)}"
    if not then.is_floating_point():
        # A near tie may fall the other way on another processor.
        rows = int(torch.atleast_1d(then != now)[..., None].flatten(1).any(1).sum())
        return f"differs for {rows} stored samples" if rows > 1 else None
    tolerance = _HALF_PRECISION_TOLERANCE if then.itemsize < 4 else _TOLERANCE
    then, now = then.double(), now.double()
    if scale is None:
        scale = float(then.nan_to_num(0, 0, 0).abs().max()) if then.numel() else 0
    is_close = torch.isclose(now, then, rtol=1e-6, atol=tolerance * scale, equal_nan=True)
    if is_close.all():
        return None
    worst = (now - then).abs().masked_fill(is_close, 0).argmax()
    return f"is {now.flatten()[worst]:.6g} for a stored input that gave {then.flatten()[worst]:.6g}"


def digests(path: Path) -> list[str]:
    """Hashes of a source file as it is and without its comments, as this Python spells that."""
    forms = []
    with suppress(OSError, SyntaxError, ValueError):
        forms.append(path.read_bytes())
        forms.append(ast.unparse(ast.parse(forms[0])).encode())
    return [hashlib.sha256(form).hexdigest() for form in forms]


def packages(imported: list[str]) -> dict[str, str | None]:
    """The versions of Python, Treadle, torch, NumPy and these top-level modules."""
    others = {one for one in imported if not one.startswith("treadle")} - sys.stdlib_module_names
    return versions(["Python", "Treadle", *sorted({"torch", "numpy", *others})])


def versions(names: list[str]) -> dict[str, str | None]:
    """None for a module that is absent or has no version."""
    ours = {"Python": platform.python_version(), "Treadle": __version__}
    return {name: ours.get(name) or _version(name) for name in names}


def _version(module: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(module)
    # This reads every package's list of files, so it is left for names such as sklearn.
    owners = metadata.packages_distributions().get(module)
    if owners:
        return metadata.version(min(owners))
    own = getattr(sys.modules.get(module), "__version__", None)
    return None if own is None else str(own)
