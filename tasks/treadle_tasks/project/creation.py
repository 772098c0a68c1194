"""A new project: pipeline files, sample data, and a first commit."""

import shutil
import subprocess
from pathlib import Path

from treadle import storage
from treadle.errors import ConfigurationError
from treadle.version import __version__
from treadle_tasks import layout, params
from treadle_tasks.errors import StageError
from treadle_tasks.params import RecipeName
from treadle_tasks.project import files, samples
from treadle_tasks.project.refreshing import refresh

_DEPLOYMENTS = "prefect.yaml"


def create(
    folder: Path,
    prefect_yaml: str,
    recipe: RecipeName = "images",
    data: str | None = None,
    target: str | None = None,
) -> None:
    """Make `folder` a project that runs as it is. Files that are already there are kept."""
    root = folder.resolve()
    _check_arguments(root, recipe, data, target)
    source = _source(root, data) if data else samples.FOLDER.as_posix()
    root.mkdir(parents=True, exist_ok=True)
    is_new_repository = not (root / ".git").exists()
    if is_new_repository:
        _git(root, "init", "--quiet", "--initial-branch=main")

    starters = samples.code(recipe) | ({} if data else samples.data(recipe))
    written = [path for path in starters if not (root / path).exists()]
    for path in written:
        storage.write_bytes(root / path, starters[path])

    def write(name: Path | str, text: str) -> None:
        storage.write_bytes(root / name, text.encode())
        written.append(Path(name))

    options = {"source": source, "target": target or samples.TARGET, "sample": not data}
    write(layout.PARAMS, files.render("params.yaml", recipe=recipe, **options))
    code = {stage: [layout.VERSION_PIN.name] for stage in layout.STAGES}
    write(layout.PIPELINE, files.pipeline(root, params.load(root), code, "treadle"))
    write(layout.VERSION_PIN, f"{__version__}\n")
    write(_DEPLOYMENTS, prefect_yaml)
    for name, template in files.FIXED_FILES.items():
        if not (root / name).exists():
            write(name, files.render(template))
        elif not name.startswith(".dvc/"):
            write(name, f"{(root / name).read_text()}\n{files.render(template)}")

    if storage.is_remote(source):
        refresh(root)
        written.append(layout.SOURCE_PIN)
    if is_new_repository:  # DVC experiments need a commit; someone's own history is left to them
        _commit(root, written)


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
        if not _git(root, "config", "--default=", "--get", key).strip():
            identity += ["-c", f"{key}={fallback}"]
    _git(root, "add", "--force", "--", *map(str, paths))
    _git(root, *identity, "commit", "--quiet", "--message=Create the project")


def _git(root: Path, *arguments: str) -> str:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True)
    if done.returncode:
        raise StageError(f"git failed in {root}: {done.stderr.strip()}")
    return done.stdout
