"""What users type, timed as whole processes on the shipped sample. These have no peer."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import OURS, Row, seconds
from treadle_flows.ports import free_ports
from treadle_flows.promotion.registry import Registry
from treadle_flows.runs.checkout import Checkout

_BIN = Path(sys.executable).parent


def rows(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "timed")
        subprocess.run([_BIN / "treadle", "init", root], check=True, capture_output=True)
        environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith("PREFECT_")},
            "PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}",
            "PREFECT_HOME": str(Path(folder, "prefect")),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "DO_NOT_TRACK": "1",
        }

        def run(command: str) -> None:
            options = {"cwd": root, "env": environment, "capture_output": True}
            subprocess.run(command.split(), check=True, **options)

        yield _row("`treadle --help`", partial(run, "treadle --help"))
        yield _row("`treadle run`, the first time", partial(run, "treadle run"), rounds=1)
        yield _row("`treadle run`, nothing to do", partial(run, "treadle run"), rounds=1)
        yield _row("`dvc repro`, nothing to do", partial(run, "dvc repro"))
        predict = "treadle predict data/sample/train-images-idx3-ubyte.gz --output out.csv"
        yield _row("`treadle predict`, 5,000 images", partial(run, predict))

        (port,) = free_ports(1)
        options = {"cwd": root, "env": dict(environment), "stdout": subprocess.DEVNULL}
        with subprocess.Popen(["treadle", "up", "--port", str(port)], **options) as server:
            try:
                environment["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
                _retry(partial(run, "prefect deployment inspect train/timed"))
                overrides = 'overrides={"trainer.max_epochs":1}'
                deployed = f"prefect deployment run train/timed -p {overrides} --watch"
                yield _row("A deployed run of one epoch", partial(run, deployed), rounds=1)
            finally:
                server.terminate()

        models = Registry(Checkout(root).store())
        for _ in range(999):
            models.add(models.version(1), {})
        yield _row("`treadle models`, 1,000 versions", partial(run, "treadle models"))


def _row(name: str, work: Callable[[], None], rounds: int = 3) -> Row:
    return Row(name, "s", {OURS: [seconds(work) for _ in range(rounds)]})


def _retry(work: Callable[[], None], tries: int = 20) -> None:
    for left in reversed(range(tries)):
        time.sleep(4)
        try:
            return work()
        except subprocess.CalledProcessError:
            if not left:
                raise
    return None
