"""prefect.yaml: the project's name, id and deployments."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from treadle.errors import ConfigurationError

FILE = "prefect.yaml"


class Deployment(NamedTuple):
    """Where prefect.yaml puts one of Treadle's flows."""

    name: str
    pool: str
    queue: str | None


class Deployments(NamedTuple):
    """The project's name, and its deployments by the name of their flow."""

    project: str
    by_flow: dict[str, Deployment]
    id: str | None
    """None in projects from before there were ids."""

    def of(self, flow: str) -> Deployment:
        """The deployment of `train`, `nightly` or `fit`."""
        if flow not in self.by_flow:
            raise ConfigurationError(
                f"{FILE} needs a deployment with the entrypoint treadle_flows.{flow}.{flow}."
            )
        return self.by_flow[flow]

    def address(self, flow: str) -> str:
        """How Prefect names a flow's deployment; if the file has none, its usual name."""
        return f"{flow}/{self.by_flow[flow].name if flow in self.by_flow else self.project}"


def prefect_yaml(name: str) -> str:
    """The file's text for a new project."""
    name = re.sub(r"[/%&<>{}]", "-", name)  # Prefect refuses these, or reads them as templates.
    text = Path(__file__).with_name(f"{FILE}.template").read_text()
    return text.replace("@NAME@", _scalar(name)).replace("@QUEUE@", _scalar(f"nightly-{name}"))


def read(root: Path) -> Deployments:
    """What Treadle needs of a project's prefect.yaml. Prefect itself reads the rest."""
    try:
        document = YAML(typ="safe", pure=True).load((root / FILE).read_bytes())
        name, by_flow = document["name"], dict(_ours(document["deployments"]))
    except FileNotFoundError:
        raise ConfigurationError(
            f"There is no {FILE} in {root.resolve()}. "
            "Go to a project's folder, or create one with `treadle init DIR`."
        ) from None
    except (YAMLError, ValueError) as error:  # The second is for a date that does not exist.
        raise ConfigurationError(f"{FILE} is not valid YAML: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise ConfigurationError(
            f"{FILE} needs a `name`, and `deployments` that each have a name and a work_pool."
        ) from None
    if name is None or not str(name).strip(". ") or "/" in str(name):  # It names a folder.
        raise ConfigurationError(f"In {FILE}, set `name` to the project's name, with no slash.")
    identifier = document.get("id")
    if identifier is not None and not (
        isinstance(identifier, str) and re.fullmatch(r"[\w-]*", identifier, re.ASCII)
    ):
        raise ConfigurationError(f"In {FILE}, `id` should be letters and digits, in quotes.")
    return Deployments(str(name), by_flow, identifier)


def _ours(entries: list[dict[str, Any]]) -> list[tuple[str, Deployment]]:
    found = []
    for entry in entries:
        if match := re.fullmatch(r"treadle_flows\.(\w+)\.\1", entry.get("entrypoint", "")):
            pool = entry["work_pool"]
            deployment = Deployment(str(entry["name"]), pool["name"], pool.get("work_queue_name"))
            found.append((match[1], deployment))
    return found


def _scalar(text: str) -> str:
    # Prefect reads YAML 1.1, where short words such as `no` and `null` are not text.
    plain = re.fullmatch(r"[A-Za-z][\w-]{5,}", text, re.ASCII)
    return text if plain else json.dumps(text, ensure_ascii=False)
