"""The `treadle` command. A subcommand's module is imported only when it is called."""

import sys

from cyclopts import App

import treadle_prefect_hook  # noqa: F401  Not every way of installing has Python read its .pth file.
from treadle.errors import TreadleError
from treadle.version import __version__
from treadle_flows import settings
from treadle_tasks import garbage

COMMANDS = {
    "init": "Create a project that runs as it is.",
    "run": "Run the five stages here, as a Prefect flow.",
    "stage": "Run one stage; this is what dvc.yaml calls.",
    "refresh": "Pin an S3 source as it is now, and update the stages' dependencies.",
    "predict": "Write a model's predictions for new inputs.",
    "export": "Write a model as a program that runs without Treadle.",
    "up": "Start a Prefect server, the deployments and workers on this machine.",
    "deploy": "Register the pools and deployments with an existing server.",
    "worker": "Take runs from a pool of an existing server.",
    "doctor": "Check the server, pools, workers, devices and remote.",
    "models": "List the registered models.",
    "promote": "Make a registered model the champion, or roll back to it.",
}


def application() -> App:
    """The command with all its subcommands."""
    app = App(name="treadle", help="PyTorch training that runs unattended.", version=__version__)
    for position, (name, summary) in enumerate(COMMANDS.items()):
        app.command(
            f"treadle_flows.commands.{name}:main", name=name, help=summary, sort_key=position
        )
    return app


def main() -> None:
    """Run the subcommand named on the command line."""
    settings.keep_offline()
    garbage.collect_rarely()
    try:
        application()()
    except (TreadleError, OSError) as error:
        sys.exit(f"error: {error}")
