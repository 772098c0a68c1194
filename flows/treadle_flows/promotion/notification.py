"""Telling people, through the Prefect notification block that `promotion.notify` names."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefect.blocks.core import Block
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from treadle.errors import TreadleError
from treadle_flows import artifacts, deployments
from treadle_flows.failures import describe
from treadle_flows.scheduling.api import ask, this_run
from treadle_tasks import layout
from treadle_tasks.orchestration.driver import StageKilledError
from treadle_tasks.orchestration.stage_tasks import log


def notify(root: Path, subject: str, body: str) -> None:
    """Send a message, if a block is named. A message that cannot be sent changes no result."""
    if (name := block_name(root)) is None:
        return
    try:
        block = ask(lambda: Block.load(name, _sync=True))  # type: ignore[call-arg]
    except Exception:
        log(
            f"Nobody was told: there is no block {name}. Name one as TYPE/NAME: `prefect block ls`."
        )
        return
    try:
        block.notify(body, subject=f"{_project(root)}: {subject}", _sync=True)  # type: ignore[union-attr]
    except Exception as error:
        # The error's text may hold the block's secret address.
        log(f"Nobody was told: the block {name} could not send it ({type(error).__name__}).")


@contextmanager
def reporting_failure(root: Path, kind: str) -> Iterator[None]:
    """Leave an artifact and send a message if the block fails."""
    try:
        yield
    except StageKilledError:
        raise  # A crash: the run is tried again.
    except Exception as error:
        cause = describe(error)
        page = f"# Failed\n\n{artifacts.text(cause)}"
        notify(root, "Failed", f"The {kind} run {this_run().name} failed. {cause}")
        artifacts.publish(_project(root), kind, page)
        raise


def block_name(root: Path) -> str | None:
    """`promotion.notify`, read without checks: a fault in params.yaml must be reported too."""
    with suppress(OSError, YAMLError, ValueError, KeyError, TypeError):
        name = YAML(typ="safe", pure=True).load(root / layout.PARAMS)["promotion"]["notify"]
        return str(name) if name else None
    return None


def _project(root: Path) -> str:
    with suppress(TreadleError):
        return deployments.read(root).project
    return root.name
