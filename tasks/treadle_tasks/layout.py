"""Where a project keeps its files, relative to its root."""

from pathlib import Path

STAGES = ("prepare_data", "setup", "fit", "validate", "test")

PARAMS = Path("params.yaml")
PIPELINE = Path("dvc.yaml")
LOCK = Path("dvc.lock")
VERSION_PIN = Path("treadle.version")
SOURCE_COPY = Path("data/source")
SOURCE_PIN = Path("data/source.dvc")
CODE_ROOTS = (Path(), Path("src"))

PREPARED = Path("data/prepared")
SPLITS = Path("data/splits")
MODEL = Path("models/model.ckpt")
PLOTS = Path("reports/plots")
CURVES = PLOTS / "fit/curves.json"
REPORT = Path("reports/report.html")

WORK = Path(".treadle")
RESUME = WORK / "resume"
DOWNLOADS = WORK / "downloads"


def metrics_file(stage: str) -> Path:
    """The flat JSON file with the figures of `fit`, `validate` or `test`."""
    return Path("reports") / f"{stage}.json"


def outputs() -> list[Path]:
    """All that the stages publish, in the order in which they do."""
    plots, metrics = [PLOTS / stage for stage in STAGES[2:]], map(metrics_file, STAGES[2:])
    return [PREPARED, SPLITS, MODEL, *plots, REPORT, *metrics]
