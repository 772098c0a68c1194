"""What each stage reads: the one account behind dvc.yaml and the stages' own checks."""

import ast
import os
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from treadle import storage
from treadle.errors import ConfigurationError
from treadle_tasks import layout
from treadle_tasks.params import Params

SOURCE_VARIABLE = "${data.source}"
ADDED = "added_by_treadle"
"""The key in a stage's `meta` that tells Treadle's entries in `deps` from the user's own."""

_IMPORTERS = ("import_module", "__import__")

# Later stages find what they need of earlier sections in their input files.
SECTIONS = {
    "prepare_data": ["data"],
    "setup": ["split"],
    "fit": ["model", "optimizer", "trainer"],
    "validate": [],
    "test": [],
}

_DATA_FILES = {
    "prepare_data": [],
    "setup": [layout.PREPARED],
    "fit": [layout.PREPARED, layout.SPLITS],
    "validate": [layout.PREPARED, layout.SPLITS, layout.MODEL],
    "test": [layout.PREPARED, layout.SPLITS, layout.MODEL, layout.CURVES.parent],
}


def files(stage: str, params: Params, root: Path = Path()) -> list[str]:
    """The files and folders that a stage reads, as dvc.yaml spells them."""
    found = [path.as_posix() for path in _DATA_FILES[stage]]
    if stage == "prepare_data" and params.data.source:
        remote = storage.is_remote(params.data.source)
        found.append(layout.SOURCE_COPY.as_posix() if remote else SOURCE_VARIABLE)
    return found + named_files(stage, params, root)


def named_files(stage: str, params: Params, root: Path) -> list[str]:
    """Those of a stage's files that are the user's code, weights and linked folders."""
    data, model = params.data, params.model
    weights = (model.pretrained, model.init_from) if stage == "fit" else ()
    classes = [data.datamodule] + ([] if stage in ("prepare_data", "setup") else [model.module])
    code = own_code([name.rpartition(".")[0] for name in classes if name], root)
    links = linked_folders(data.source, root) if stage == "prepare_data" and data.source else []
    return [path for path in weights if isinstance(path, str)] + code + links


def linked_folders(folder: str, root: Path = Path()) -> list[str]:
    """The links to folders within a folder. Readers follow them, and DVC does not."""
    top = root / folder
    inner = (Path(at, name) for at, names, _ in os.walk(top, followlinks=True) for name in names)
    return sorted(Path(folder, p.relative_to(top)).as_posix() for p in inner if p.is_symlink())


def read_pipeline(root: Path, yaml: YAML) -> Any:
    """The contents of dvc.yaml, which must have the five stages."""
    try:
        document = yaml.load(root / layout.PIPELINE)
    except YAMLError as error:
        problem = " ".join(str(error).split())
        raise ConfigurationError(f"{layout.PIPELINE} is not valid YAML: {problem}") from None
    stages = document.get("stages") if isinstance(document, dict) else None
    for stage in layout.STAGES:
        if not (isinstance(stages, dict) and isinstance(stages.get(stage), dict)):
            raise ConfigurationError(f"{layout.PIPELINE} has no stage {stage}. Put it back.")
    return document


def pinned_source(root: Path = Path()) -> str | None:
    """The URL that the local copy of an S3 source was taken from."""
    if not (root / layout.SOURCE_PIN).exists():
        return None
    origins = YAML(typ="safe").load(root / layout.SOURCE_PIN).get("deps", [])
    return next((str(dep["path"]) for dep in origins if storage.is_remote(dep["path"])), None)


def own_code(modules: list[str], root: Path) -> list[str]:
    """The project's files behind these modules, and behind all that they import in turn."""
    found: set[Path] = set()
    pending = list(modules)
    while pending:
        for path in _module_files(pending.pop(), root):
            if path not in found:
                found.add(path)
                pending += imports(path, root)
    return sorted(path.as_posix() for path in found)


def _module_files(module: str, root: Path) -> list[Path]:
    parts = [part for part in module.split(".") if part]
    stems = [Path(top, *parts[: at + 1]) for top in layout.CODE_ROOTS for at in range(len(parts))]
    candidates = [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py"))]
    return [path for path in candidates if (root / path).is_file()]


def imports(path: Path, root: Path) -> list[str]:
    """The dotted names that one of the project's files imports."""
    try:
        tree = ast.parse((root / path).read_bytes())
    except SyntaxError:
        return []  # importing the file reports it, with its line
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = path.parts[: -node.level] if node.level else ()
            names += [".".join([*package, node.module or "", alias.name]) for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_IMPORTERS):
            texts = (one.value for one in node.args[:1] if isinstance(one, ast.Constant))
            names += [text for text in texts if isinstance(text, str) and text[:1].isalpha()]
    return names
