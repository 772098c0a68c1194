"""The text of a project's pipeline files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
from ruamel.yaml import YAML

from treadle_tasks import dependencies, layout
from treadle_tasks.params import Params

FIXED_FILES = {
    ".gitignore": "gitignore",
    ".dvcignore": "dvcignore",
    ".dvc/config": "dvc-config",
    ".dvc/.gitignore": "dvc-gitignore",
}


def render(template: str, **values: object) -> str:
    """One of the templates beside this file."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["scalar"] = _scalar
    return environment.get_template(f"{template}.j2").render(values)


def pipeline(root: Path, params: Params, code: Mapping[str, list[str]], command: str) -> str:
    """dvc.yaml. `code` names the files that stand for Treadle's own code in each stage."""
    recipe = params.data.recipe
    return render(
        "dvc.yaml",
        recipe=recipe,
        command=command,
        sections=dependencies.SECTIONS,
        added_key=dependencies.ADDED,
        added={stage: dependencies.named_files(stage, params, root) for stage in layout.STAGES},
        deps={
            stage: dependencies.files(stage, params, root) + code[stage] for stage in layout.STAGES
        },
    )


def _scalar(value: str | None) -> str:
    """A YAML scalar that reads back as `value`, quoted only where it must be."""
    plain = value and re.fullmatch(r"[A-Za-z/]([\w./-]|:/)*", value)
    if value and plain and YAML(typ="safe").load(value) == value:
        return value
    return json.dumps(value, ensure_ascii=False)
