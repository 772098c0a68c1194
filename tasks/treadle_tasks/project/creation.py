"""A new project: pipeline files, sample data, and a first commit."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from treadle import storage
from treadle.errors import ConfigurationError
from treadle.version import __version__
from treadle_tasks import layout, params
from treadle_tasks.errors import StageError
from treadle_tasks.git import git
from treadle_tasks.params import RecipeName
from treadle_tasks.project import files, samples
from treadle_tasks.project.refreshing import refresh

_DEPLOYMENTS = Path("prefect.yaml")
_ID = """
# Tells this project from others of its name, and says where its registry is. Clones share it.
id: "{}"
"""
_ALSO_WRITTEN: tuple[str | Path, ...] = (
    ".git",
    ".dvc/tmp",
    ".dvc/cache",
    layout.PIPELINE,
    layout.SOURCE_PIN,
    layout.SOURCE_COPY,
)


def create(
    folder: Path,
    prefect_yaml: str,
    recipe: RecipeName = "images",
    data: str | None = None,
    target: str | None = None,
) -> None:
    """Make `folder` a project that runs as it is. Files that are already there are kept.

    A failure leaves the folder as it was.
    """
    root = folder.resolve()
    _check_arguments(root, recipe, data, target)
    source = _source(root, data) if data else samples.FOLDER.as_posix()
    starters = samples.code(recipe) | ({} if data else samples.data(recipe))
    options = {"source": source, "target": target or samples.TARGET, "sample": not data}
    texts = {
        layout.PARAMS: files.render("params.yaml", recipe=recipe, **options),
        layout.VERSION_PIN: f"{__version__}\n",
        _DEPLOYMENTS: prefect_yaml + _ID.format(uuid.uuid4().hex[:12]),
    }
    for name, template in files.FIXED_FILES.items():
        if not (root / name).exists():
            texts[Path(name)] = files.render(template)
        elif not name.startswith(".dvc/"):
            texts[Path(name)] = f"{(root / name).read_text()}\n{files.render(template)}"
    contents = {path: content for path, content in starters.items() if not (root / path).exists()}
    contents |= {path: text.encode() for path, text in texts.items()}
    is_new_repository = not (root / ".git").exists()

    with _undone_on_failure([root / path for path in (*contents, *_ALSO_WRITTEN)]):
        for path, content in contents.items():
            storage.write_bytes(root / path, content)
        code = {stage: [layout.VERSION_PIN.name] for stage in layout.STAGES}
        pipeline = files.pipeline(root, params.load(root), code, "treadle")
        storage.write_bytes(root / layout.PIPELINE, pipeline.encode())
        written = [*contents, layout.PIPELINE]
        if is_new_repository:
            git(root, "init", "--quiet", "--initial-branch=main")
        if storage.is_remote(source):
            refresh(root)
            written.append(layout.SOURCE_PIN)
        if is_new_repository:  # DVC experiments need a commit; someone's history is left to them
            _commit(root, written)


@contextlib.contextmanager
def _undone_on_failure(paths: list[Path]) -> Iterator[None]:
    earlier = {path: path.read_bytes() for path in paths if path.is_file()}
    new = [path for path in paths if not os.path.lexists(path)]
    folders = {folder for path in new for folder in path.parents if not folder.exists()}
    try:
        yield
    except BaseException:
        for path in new:
            (storage.remove_tree if path.is_dir() else storage.remove)(path)
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):  # somebody else has put something there
                folder.rmdir()
        for path, content in earlier.items():
            if path.read_bytes() != content:
                storage.write_bytes(path, content)
        raise


def _check_arguments(root: Path, recipe: str, data: str | None, target: str | None) -> None:
    for name in (layout.PARAMS, layout.PIPELINE, _DEPLOYMENTS):
        if (root / name).exists():
            raise ConfigurationError(f"{root / name} already exists. Choose another folder.")
    for name in layout.outputs():
        if (root / name).exists():
            raise ConfigurationError(f"A stage would replace {root / name}. Move it away first.")
    if target and recipe != "table":
        raise ConfigurationError("--target names a column, so it needs --recipe table.")
    if recipe == "table" and data and not target:
        raise ConfigurationError("Name the column to predict with --target COLUMN.")
    if shutil.which("git") is None:
        raise StageError("A project is a git repository, and git is not on PATH. Install git.")


def _source(root: Path, data: str) -> str:
    """How params.yaml names the source: relative inside the project, absolute outside."""
    remote = storage.is_remote(data)
    path = Path(data).expanduser().resolve()
    if not storage.exists(data if "://" in data else path):
        raise ConfigurationError(f"There is nothing at {data}. Check --data.")
    if remote:
        return data.rstrip("/")
    if path == root / layout.PREPARED.parent:
        raise ConfigurationError(f"The stages write into {path}. Move the data to {path / 'raw'}.")
    if root.is_relative_to(path):
        raise ConfigurationError(
            f"The project would lie inside its own data, {path}. Put it beside the data."
        )
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _commit(root: Path, paths: list[Path]) -> None:
    identity = []
    for key, fallback in (("user.name", "Treadle"), ("user.email", "treadle@localhost")):
        if not git(root, "config", "--default=", "--get", key).strip():
            identity += ["-c", f"{key}={fallback}"]
    git(root, "add", "--force", "--", *map(str, paths))
    git(root, *identity, "commit", "--quiet", "--message=Create the project")
