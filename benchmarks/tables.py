"""The default `table` recipe beside a linear model and gradient boosting, on the same splits.

    python benchmarks/tables.py [FILE.csv:TARGET ...] [--seeds 3] [--set KEY=VALUE]

With no files it takes scikit-learn's bundled tables. The two peers have no use for a validation
split, so they train on it too. Scores are R² or accuracy on the test split, averaged over seeds.
"""

import argparse
import contextlib
import io
import json
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from treadle_tasks import layout, params, project
from treadle_tasks.data import Prepared, Splits
from treadle_tasks.stages import runner


def peers(file: Path, target: str) -> list[float]:
    """The test scores of the linear model and of boosting, in the project of the working folder."""
    prepared, splits = Prepared(layout.PREPARED), Splits(layout.SPLITS)
    frame = pd.read_csv(file).dropna(subset=target)
    labels = frame.pop(target)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
        sparse_threshold=0,
    )
    if prepared.manifest["classes"]:
        linear, boosting = LogisticRegression(max_iter=2000), HistGradientBoostingClassifier
    else:
        linear, boosting = RidgeCV(), HistGradientBoostingRegressor
    train, test = np.concatenate([splits.train, splits.validation]), splits.test
    return [
        model.fit(frame.iloc[train], labels.iloc[train]).score(frame.iloc[test], labels.iloc[test])
        for model in (make_pipeline(encode, linear), boosting(random_state=0))
    ]


def compare(file: Path, target: str, overrides: dict[str, object]) -> list[float]:
    """The three scores, and the seconds that Treadle's stages took."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        project.create(Path(), "", "table", str(file), target)
        params.write_overrides(Path(), {"data.drop_unlabelled": True} | overrides)
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            for stage in layout.STAGES:
                runner.run(stage)
        seconds = time.perf_counter() - start
        metrics = json.loads(layout.metrics_file("test").read_text())
        return [*peers(file, target), metrics.get("r2", metrics.get("accuracy")), seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="FILE.csv:TARGET")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    overrides = params.parse_overrides(arguments.set)
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        tables = [table.rsplit(":", 1) for table in arguments.tables]
        for name in () if tables else ("diabetes", "breast_cancer", "digits"):
            tables.append([f"{folder}/{name}.csv", "target"])
            getattr(datasets, f"load_{name}")(as_frame=True).frame.to_csv(
                tables[-1][0], index=False
            )
        print("| Table | Linear | Boosting | Treadle | Seconds |\n|---|---|---|---|---|")
        for file, target in tables:
            runs = [
                compare(Path(file).resolve(), target, overrides | {"split.seed": seed})
                for seed in range(arguments.seeds)
            ]
            *scores, seconds = np.mean(runs, axis=0)
            cells = [Path(file).stem, *(f"{score:.3f}" for score in scores), f"{seconds:.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
