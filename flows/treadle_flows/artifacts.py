"""What a run leaves in Prefect's UI."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from treadle_tasks import layout


def read_metrics(root: Path) -> dict[str, dict[str, Any]]:
    """The figures of `fit`, `validate` and `test`."""
    stages = layout.STAGES[2:]
    return {name: json.loads((root / layout.metrics_file(name)).read_bytes()) for name in stages}


def publish_metrics(project: str, root: Path) -> None:
    """Attach the stages' figures to the present run."""
    metrics = read_metrics(root)
    rows = [(stage, *item) for stage, figures in metrics.items() for item in figures.items()]
    publish(project, "metrics", table(("stage", "metric", "value"), rows))


def publish(project: str, kind: str, markdown: str) -> None:
    """Attach a page to the present run. Pages of one kind form a history under one key."""
    from prefect.artifacts import create_markdown_artifact

    from treadle_flows.scheduling.api import ask

    key = re.sub(r"[^a-z0-9]+", "-", f"{project} {kind}".lower()).strip("-")
    ask(lambda: create_markdown_artifact(markdown, key=key))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def text(value: object) -> str:
    """A value as Markdown that shows it and does nothing else."""
    plain = " ".join(shown(value).split())
    special = r"[\\`*\[\]<>|~&]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|^#"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", plain)


def shown(value: object) -> str:
    """A figure as people read it."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
