"""What users type, timed as whole processes on the shipped sample."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks.harness import OURS, Row, compare, seconds
from treadle_flows.ports import free_ports
from treadle_flows.promotion.registry import Registry
from treadle_flows.runs.checkout import Checkout

_BIN = Path(sys.executable).parent

Work = Callable[[], None]


def rows(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "timed")
        twin, houses = Path(folder, "twin"), Path(folder, "houses")
        for arguments in ([root], [twin], [houses, "--recipe", "table"]):
            subprocess.run([_BIN / "treadle", "init", *arguments], check=True, capture_output=True)
        environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith("PREFECT_")},
            "PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}",
            "PREFECT_HOME": str(Path(folder, "prefect")),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "DO_NOT_TRACK": "1",
        }

        def run(command: str, project: Path = root) -> None:
            options = {"cwd": project, "env": environment, "capture_output": True}
            subprocess.run(command.split(), check=True, **options)

        yield _row("`treadle --help`", partial(run, "treadle --help"))
        for when, rounds in (("the first time", 1), ("nothing to do", 3)):
            alone = {"`dvc repro`, the same work": partial(run, "dvc repro", twin)}
            yield _row(f"`treadle run`, {when}", partial(run, "treadle run"), rounds, alone)
        predict = "treadle predict data/sample/train-images-idx3-ubyte.gz --output out.csv"
        yield _row("`treadle predict`, 5,000 images", partial(run, predict))
        yield _row("`treadle export`", partial(run, "treadle export"))

        run("dvc repro", houses)
        header, *sales = next(houses.glob("data/sample/*.csv")).read_text().splitlines(True)
        Path(folder, "many.csv").write_text(header + "".join(sales) * (1_000_000 // len(sales)))
        predict = "treadle predict ../many.csv --output out.csv"
        yield _row("`treadle predict`, a million rows", partial(run, predict, houses))

        (port,) = free_ports(1)
        silent = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        options = {"cwd": root, "env": dict(environment), **silent}
        with subprocess.Popen(["treadle", "up", "--port", str(port)], **options) as server:
            try:
                environment["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
                _retry(partial(run, "prefect deployment inspect train/timed"))
                overrides = 'overrides={"trainer.max_epochs":1}'
                deployed = f"prefect deployment run train/timed -p {overrides} --watch"
                yield _row("A deployed run of one epoch", partial(run, deployed), rounds=1)
                night = partial(run, "prefect deployment run nightly/timed --watch")
                night()
                yield _row("A nightly run with nothing new", night, rounds=1)
            finally:
                server.terminate()

        models = Registry(Checkout(root).store())
        for _ in range(999):
            models.add(models.version(1), {})
        yield _row("`treadle models`, 1,000 versions", partial(run, "treadle models"))


def _row(name: str, work: Work, rounds: int = 3, others: Mapping[str, Work] | None = None) -> Row:
    timed = {who: partial(seconds, one) for who, one in {OURS: work, **(others or {})}.items()}
    return compare(name, "s", timed, rounds=rounds, warm_up=False)


def _retry(work: Work, tries: int = 20) -> None:
    for left in reversed(range(tries)):
        time.sleep(4)
        try:
            return work()
        except subprocess.CalledProcessError:
            if not left:
                raise
    return None
