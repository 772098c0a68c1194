"""The commands and programs in the guides, as they are written there."""

import shlex
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.manual import CHECKOUT, blocks
from tests.tasks.projects import command, figures

RECIPES = ["recipes/images.md", "recipes/table.md", "recipes/graphs.md", "recipes/own-model.md"]


def follow(guide, folder, programs=None, replacements=None):
    """Run a guide's blocks in `folder`, and return the project that they made."""
    folder.mkdir()
    for language, block in blocks(f"docs/{guide}", "sh", "python"):
        if language == "python":
            command(folder, "python", "-c", block)
            continue
        for line in block.splitlines():
            program, *arguments = shlex.split((replacements or {}).get(line, line))
            if program == "cd":
                folder /= arguments[0]
                (folder / "tasks.py").write_text("raise SystemExit('a file of the user')")
            else:
                command(folder, programs / program if programs else program, *arguments)
    return folder


def assert_predicts_well(root):
    metrics = figures(root, "test")
    assert metrics.get("accuracy", metrics.get("r2")) > 0.85
    assert next(root.glob("predictions.*")).stat().st_size > 10_000


def install(requirement, folder):
    """A new environment with its own Treadle, which borrows the dependencies of this one."""
    command(folder.parent, sys.executable, "-m", "venv", "--without-pip", folder)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    command(folder, folder / "bin/python", "-m", "pip", "install", *options, requirement)
    place = command(folder, folder / "bin/python", "-c", "import treadle; print(treadle.__file__)")
    assert Path(place.strip()).is_relative_to(packages)
    return folder


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name in ("engine", "tasks", "flows"):
        shutil.copytree(CHECKOUT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, root)
    identity = "-c user.name=T -c user.email=t@localhost"
    script = f"git init -q && git add -A && git {identity} commit -qm Release"
    subprocess.run(script, shell=True, cwd=root, check=True)
    return root


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command(repository, "python", "-m", "hatchling", "build", "-t", "wheel", "-d", folder)
    return install(next(folder.glob("*.whl")), folder / "environment")


def test_the_guide_to_your_own_model_without_a_server(tmp_path):
    root = follow(RECIPES[-1], tmp_path / "a b", replacements={"treadle run": "dvc repro"})
    assert_predicts_well(root)


@pytest.mark.soak
def test_the_guide_to_the_pipeline(tmp_path):
    root = follow("pipeline.md", tmp_path / "a b")
    assert "lr: 0.01" in (root / "params.yaml").read_text()
    assert (root / "dvc_plots/index.html").exists()


@pytest.mark.parametrize(
    "guide",
    [pytest.param(name, marks=() if "table" in name else pytest.mark.soak) for name in RECIPES],
)
def test_a_recipe_runs_from_a_wheel_in_a_folder_with_a_space(from_wheel, tmp_path, guide):
    assert_predicts_well(follow(guide, tmp_path / "a b", from_wheel / "bin"))


def test_a_git_url_installs_the_same_files_as_the_wheel(repository, from_wheel, tmp_path):
    def files(environment):
        packages = next(environment.glob("lib/*/site-packages"))
        return {
            path.relative_to(packages): path.read_bytes()
            for path in packages.glob("treadle*/**/*")
            if path.is_file() and path.suffix != ".pyc" and "dist-info" not in str(path)
        }

    from_git = install(f"git+{repository.as_uri()}", tmp_path / "environment")
    assert files(from_git) == files(from_wheel)
    command(tmp_path, from_git / "bin/treadle", "init", "a b")
    assert "6,000 images" in command(
        tmp_path / "a b", from_git / "bin/treadle", "stage", "prepare_data"
    )
