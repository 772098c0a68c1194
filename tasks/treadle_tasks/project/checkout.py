"""Treadle's own repository is a project too. Running this module rewrites its pipeline files.

They differ from a new project's in three things: the sample is read where it lies, each stage
depends on its source files in place of a version, and `.venv` need not be activated.
"""

from pathlib import Path

from treadle_tasks import layout, params
from treadle_tasks.project import files

_COMMAND = 'PATH="$PATH:.venv/bin" treadle'
_EVERY_STAGE = [
    *("data", "dependencies.py", "garbage.py", "integrity", "layout.py"),
    *("params", "stages/runner.py", "yaml_editing.py"),
]
_EVALUATION = ["inspection.py", "recipes", "reports", "scoring.py", "stages/evaluate.py"]
_TASK_CODE = {
    "prepare_data": ["readers", "stages/prepare_data.py"],
    "setup": ["splitting", "stages/setup.py"],
    "fit": ["recipes", "reports/measures.py", "stages/fit.py", "stages/resume.py"],
    "validate": _EVALUATION,
    "test": _EVALUATION,
}


def write(root: Path) -> None:
    """Write params.yaml, dvc.yaml and DVC's own files into a checkout."""
    source = "tasks/treadle_tasks/samples/images"
    text = files.render("params.yaml", recipe="images", source=source, sample=True)
    (root / layout.PARAMS).write_text(text)
    code = {stage: _code(stage) for stage in layout.STAGES}
    (root / layout.PIPELINE).write_text(files.pipeline(root, params.load(root), code, _COMMAND))
    (root / ".dvc").mkdir(exist_ok=True)
    for name, template in files.FIXED_FILES.items():
        if name != ".gitignore":  # which also lists what development leaves behind
            (root / name).write_text(files.render(template))


def _code(stage: str) -> list[str]:
    engine = "engine/treadle/version.py" if stage in layout.STAGES[:2] else "engine/treadle"
    tasks = sorted(_EVERY_STAGE + _TASK_CODE[stage])
    return [engine, *(f"tasks/treadle_tasks/{name}" for name in tasks)]


if __name__ == "__main__":
    write(Path())
