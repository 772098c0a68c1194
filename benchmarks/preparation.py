"""How `prepare_data` grows: many images, rows and columns, against a tenth of each.

A ratio of 1 or more means that time, or peak memory, grew no faster than the input.
"""

import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
from PIL import Image

from benchmarks.harness import OURS, Row
from treadle_tasks import project


def rows(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    jobs = {
        "100,000 JPEGs of 96 × 96": (photos, 100_000),
        "5 million rows of 10": (table, 5_000_000),
        "5,000 rows of 3,000": (wide_table, 3_000),
        "a workbook of 100,000 rows of 10": (workbook, 100_000),
    }
    for name, (create, size) in jobs.items():
        whole, tenth = prepare(create, size), prepare(create, size // 10)
        for at, (what, unit) in enumerate((("time", "s"), ("memory", "MB"))):
            samples = {OURS: [whole[at]], "ten times a tenth": [10 * tenth[at]]}
            yield Row(f"Preparing {name}: {what}", unit, samples)


def prepare(create: Callable[[Path, int], None], size: int) -> tuple[float, float]:
    """The stage's seconds, and the peak memory of all its processes."""
    with tempfile.TemporaryDirectory() as folder:
        create(Path(folder), size)
        command = [Path(sys.executable).with_name("treadle"), "stage", "prepare_data"]
        start, peak = time.perf_counter(), 0
        stage = psutil.Popen(command, cwd=Path(folder, "project"), stdout=subprocess.DEVNULL)
        while stage.poll() is None:
            try:
                peak = max(peak, sum(p.memory_info().rss for p in (stage, *stage.children())))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.05)
        if stage.returncode:
            raise RuntimeError("prepare_data failed.")
        return time.perf_counter() - start, peak


def photos(folder: Path, size: int) -> None:
    random, files = np.random.default_rng(0), [io.BytesIO() for _ in range(100)]
    for at, file in enumerate(files):
        Image.fromarray(random.integers(0, 255, (12, 12, 3), np.uint8)).resize((96, 96)).save(
            file, "JPEG"
        )
        (folder / f"photos/{at}").mkdir(parents=True)
    for at in range(size):
        (folder / f"photos/{at % 100}/{at}.jpg").write_bytes(files[at % 100].getvalue())
    project.create(folder / "project", "", "images", str(folder / "photos"))


def table(folder: Path, size: int) -> None:
    pyarrow.csv.write_csv(_sales(size), folder / "rows.csv")
    _table_project(folder / "rows.csv")


def wide_table(folder: Path, size: int) -> None:
    cells = np.random.default_rng(0).normal(size=(size, 5_000)).round(3)
    names = ["y", *(f"x{at}" for at in range(1, size))]
    pyarrow.csv.write_csv(pa.table(list(cells), names), folder / "rows.csv")
    _table_project(folder / "rows.csv")


def workbook(folder: Path, size: int) -> None:
    _sales(size).to_pandas().to_excel(folder / "rows.xlsx", index=False)
    _table_project(folder / "rows.xlsx")


def _table_project(file: Path) -> None:
    project.create(file.with_name("project"), "", "table", str(file), "y")


def _sales(size: int) -> pa.Table:
    random = np.random.default_rng(0)
    columns = {name: random.normal(50, 20, size).round(4) for name in "abcdefy"}
    columns["when"] = np.datetime64("2020-01-01T00:00:00") + random.integers(0, 10**8, size)
    for name, kinds in (("shop", 50), ("product", 20_000)):
        names = pa.array([f"{name} {at}" for at in range(kinds)])
        columns[name] = names.take(random.integers(0, kinds, size))
    return pa.table(columns)
