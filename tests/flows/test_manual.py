"""The manual's commands, from its text: all are parsed, and those that need no cluster are run."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest
from cyclopts import MissingArgumentError
from dvc.cli import DvcParserError
from dvc.cli import parse_args as parse_dvc
from prefect.cli._app import _app as prefect_app
from ruamel.yaml import YAML

from tests.flows.cluster import BIN, IDENTITY, Project, bare_environment
from tests.support.manual import CHECKOUT, blocks
from tests.support.processes import kill_tree
from treadle_flows import cli
from treadle_flows.ports import free_ports
from treadle_tasks import params

PAGES = ["README.md", *sorted(str(p.relative_to(CHECKOUT)) for p in CHECKOUT.glob("docs/**/*.md"))]
PLACEHOLDERS = {"N": "1", "VERSION": "1", "KEY=VALUE": "trainer.seed=1"}

# What the manual leaves running in one terminal goes on in the background.
PRELUDE = """
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
serve() {
    "${@:2}" >"$HOME/served.log" 2>&1 &
    until grep -qs "$1" "$HOME/served.log"; do kill -0 $!; sleep 0.2; done
}
treadle() {
    if [ "$1" = up ]; then serve "Worker .* started" env treadle "$@" --port "$PORT"
    else command treadle "$@"; fi
}
"""


def commands(text):
    """The words of each command in shell text, without comments and leading variables."""
    for line in text.replace("\\\n", " ").splitlines():
        for part in line.split(" && "):
            if words := shlex.split(re.sub(r"^(\w+=\S* +)+", "", part), comments=True):
                yield words


def check(words):
    """Raise unless the program would accept these arguments."""
    program, *arguments = (PLACEHOLDERS.get(word, word) for word in words)
    if program in ("treadle", "prefect"):
        app = cli.application() if program == "treadle" else prefect_app
        app.parse_args(arguments, exit_on_error=False, print_error=False)
    elif program == "dvc":
        parse_dvc(arguments)
    elif program == "make":
        subprocess.run(["make", "-n", *arguments], cwd=CHECKOUT, check=True, capture_output=True)
    elif program == "pip":
        project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
        for extras in re.findall(r"\.\[(.*?)]", " ".join(arguments)):
            assert set(extras.split(",")) <= set(project["optional-dependencies"])


@pytest.mark.parametrize("page", PAGES)
def test_every_command_on_a_page_is_accepted(page):
    text = (CHECKOUT / page).read_text("utf-8")
    whole = [block for _, block in blocks(page, "sh")] + re.findall(r"ExecStart=\S*/(.*)", text)
    for words in commands("\n".join(whole)):
        check(words)
    for mention in re.findall(r"`((?:treadle|dvc|prefect|make|pip) [^`]*)`", text):
        try:
            check(shlex.split(re.sub(r"\[(--.*?)]", r"\1", mention)))
        except MissingArgumentError:
            assert " -" not in mention  # Prose may name a command without saying how to call it.
        except DvcParserError:
            assert " -" not in mention
            check([*mention.split(), "NAME"])


@pytest.mark.parametrize(
    "wrong",
    [
        "treadle train",
        "treadle up --prot 1",
        "dvc repro --farce",
        "prefect deployment go",
        "make go",
    ],
)
def test_a_wrong_command_is_noticed(wrong):
    with pytest.raises(Exception, match=r"Unknown|Unused|parser error|exit status 2"):
        check(wrong.split())


@pytest.mark.parametrize("page", ["docs/deployments.md", "docs/operations.md"])
def test_the_parameters_on_a_page_are_valid(page):
    (block,) = blocks(page, "yaml")
    ((section, values),) = YAML(typ="safe").load(block[1]).items()
    loaded = getattr(params.load(CHECKOUT, {section: values}), section)
    assert {key: getattr(loaded, key) for key in values} == values


@pytest.fixture
def environment(tmp_path):
    """A user's shell with Treadle's environment activated, and a port in place of 4200."""
    bare = bare_environment(tmp_path / "home")
    (port,) = free_ports(1)
    return bare | IDENTITY | {"PATH": f"{BIN}{os.pathsep}{bare['PATH']}", "PORT": str(port)}


def houses(folder, environment):
    settings = {"trainer.max_epochs": 3}
    return Project.create(folder / "houses", environment, settings, recipe="table")


def follow(page, folder, environment, filled=(), skipped=()):
    """Run a page's shell blocks in one shell, with its blanks `filled`; returns the output."""
    lines = "".join(block for _, block in blocks(page, "sh")).splitlines()
    script = "\n".join(line for line in lines if not line.startswith(tuple(skipped)))
    for blank, value in {":4200": ":$PORT", **dict(filled)}.items():
        script = script.replace(blank, value)
    assert set(re.findall(r"(?:https?|postgresql\S*)://([\w.]*)", script)) <= {"127.0.0.1"}
    log = folder.parent / "shell.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", PRELUDE + script],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        assert shell.wait() == 0, log.read_text()
    finally:
        kill_tree(shell)
    return log.read_text()


@pytest.mark.soak
def test_the_readme(tmp_path, environment):
    clone, home = tmp_path / "clone", tmp_path / "home"
    subprocess.run(["git", "clone", "-q", CHECKOUT, clone], check=True)
    (clone / ".venv").mkdir()  # Installing needs the network, so this environment stands in.
    (clone / ".venv/bin").symlink_to(BIN)
    (clone / ".venv/installed").touch()
    sample = next(houses(tmp_path, environment).root.glob("data/sample/*.csv"))
    for name in ("sales.csv", "new.csv"):
        shutil.copy(sample, home / name)

    filled = {"prefect deployment run": f"cd {clone}\ntreadle up\nprefect deployment run"}
    output = follow("README.md", clone, environment, filled, skipped=["make test"])

    assert json.loads((clone / "reports/test.json").read_text())["accuracy"] > 0.8
    assert "lr: 0.01" in (clone / "params.yaml").read_text()
    assert len((home / "houses/prices.csv").read_text().splitlines()) == 2001
    assert re.search(r"1 +not judged", output)


@pytest.mark.soak
def test_the_page_on_deployments(tmp_path, environment):
    project = houses(tmp_path, environment)
    experiment = "$(dvc exp list --name-only)"
    filled = {"PROJECT": "houses", "NAME": experiment, "dvc gc": "dvc gc --force"}
    follow("docs/deployments.md", project.root, environment, filled)
    assert json.loads((project.root / "reports/fit.json").read_text())["epochs"] == 2
    assert "up to date" in project.command("dvc", "status").stdout


@pytest.mark.soak
def test_the_page_on_operations(tmp_path, environment, s3_server):
    project = houses(tmp_path, environment | s3_server.environment)
    night = "prefect deployment run nightly/houses --watch"
    filled = {
        **dict.fromkeys("67", "1"),
        "s3://BUCKET/PREFIX": s3_server.new_url(),
        "treadle doctor": f"git commit -qam Remote\ntreadle doctor\n{night}",
        "INPUT": "data/sample/houses.csv",
    }
    output = follow("docs/operations.md", project.root, project.environment, filled)
    assert re.search(r"1 +champion", output) and "Using version 1" in output
    assert (project.root / ".treadle/report-1.html").exists()
    (version,) = project.models()
    trained_again = (project.root / "models/model.ckpt").read_bytes()
    assert hashlib.sha256(trained_again).hexdigest() == version["model_sha256"]


@pytest.mark.soak
def test_the_page_on_a_teams_set_up_with_sqlite_for_postgresql(tmp_path, environment, s3_server):
    port = {"PREFECT_SERVER_API_PORT": environment["PORT"]}
    project = houses(tmp_path, environment | s3_server.environment | port)
    health = "python -c \"import socket; socket.create_connection(('127.0.0.1', $PORT))\""
    filled = {
        "postgresql+asyncpg://prefect:PASSWORD@DB_HOST": f"sqlite+aiosqlite:///{tmp_path}",
        "https://prefect.example.com": "http://127.0.0.1:$PORT",
        "--host 127.0.0.1": f"--host 127.0.0.1 &\nuntil {health}; do kill -0 $!; sleep 1; done",
        "s3://BUCKET/PREFIX": s3_server.new_url(),
        "https://s3.example.com": s3_server.endpoint,
        "treadle doctor": "serve 'Worker .* started' env treadle worker --pool cpu\ntreadle doctor",
    }
    skipped = ["systemctl", "pip", "prefect work"]
    output = follow("docs/team.md", project.root, project.environment, filled, skipped)
    assert "can be read and written" in output and "cpu has these workers online" in output
    assert "SECRET" not in output
