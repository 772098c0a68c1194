"""What the nightly checks need to know of a project's data. Nothing here imports torch."""

from pathlib import Path

from treadle_tasks import layout
from treadle_tasks.data import Array, Json, Splits

OWN_SAMPLES = layout.PLOTS / "test/samples.npz"
"""From a user's Module that gives values for each sample: what it has seen and was tested on."""


def split_ids(root: Path) -> dict[str, Array] | None:
    """The identities of each split's samples; None for a user's own DataModule."""
    splits = Splits(root / layout.SPLITS)
    if splits.summary["recipe"] == "custom":
        return None
    rows = {"train": splits.train, "val": splits.validation, "test": splits.test}
    return {name: splits.identity[part] for name, part in rows.items()}


def data_summary(root: Path) -> Json:
    """Rows, columns and class counts. Of a user's own DataModule, only its splits' sizes."""
    summary = Splits(root / layout.SPLITS).summary
    if summary["recipe"] == "custom":
        sizes = summary["sizes"]
        return {"rows": sum(sizes.values()), "columns": {}, "classes": {}, "sizes": sizes}
    columns = {column.pop("name"): column for column in summary["columns"]}
    if summary["recipe"] != "table":
        moments = summary["preprocessing"].get("inputs", summary["preprocessing"])
        word = "channel" if summary["recipe"] == "images" else "feature"
        for at, (mean, std) in enumerate(zip(moments["mean"], moments["deviation"], strict=True)):
            columns[f"{word} {at}"] = {"kind": "number", "missing": 0.0, "mean": mean, "std": std}
    return {"rows": summary["rows"], "columns": columns, "classes": summary["classes"]}
