"""Who becomes champion, and how it answers: real nights, and the commands that users type."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.flows.cluster import Inbox, Project
from tests.support.own_model import accuracy, add_scaler, edit, right_half
from treadle_tasks import params

SMALL = {"trainer.max_epochs": 20, "model.members": 2}


class Nights:
    def __init__(self, cluster, project):
        self.cluster, self.project, self.root = cluster, project, project.root
        self.inbox = Inbox(cluster, project.name)
        self.set({"resources.accelerator": "cpu", "promotion.notify": self.inbox.block})
        cluster.staff("cpu")
        project.treadle("deploy")
        cluster.post(
            f"/deployments/{cluster.deployment('nightly', project)['id']}/pause_deployment"
        )

    def set(self, overrides):
        params.write_overrides(self.root, overrides)

    def play(self, *expected):
        """The message of a night that ends in one of these states."""
        started = self.cluster.start("nightly", self.project)
        self.run = self.cluster.finish(started, ("COMPLETED", "FAILED"))
        message = self.run["state"]["message"]
        assert self.run["state_name"] in expected, f"{message}\n{self.cluster.logs(self.run)}"
        return message

    def comparisons(self):
        return self.project.version_of(self.run)["decision"]["comparisons"]


@pytest.fixture
def start(cluster, request, tmp_path):
    """Makes a deployed project: from a table whose target is `y`, or else the custom sample."""
    started = []

    def make(table=None, settings=None):
        options = {"recipe": "custom"}
        if table is not None:
            (tmp_path / "source").mkdir()
            table.to_csv(tmp_path / "source/0.csv", index=False)
            options = {"recipe": "table", "data": str(tmp_path / "source"), "target": "y"}
            settings = SMALL | (settings or {})
        root = cluster.folder / re.sub(r"\W|_", "-", request.node.name[5:40]).strip("-")
        started.append(
            Nights(cluster, Project.create(root, cluster.environment, settings, **options))
        )
        return started[-1]

    yield make
    for nights in started:
        nights.inbox.close()


def rows(seed, count):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(count, 3)).round(5), columns=["a", "b", "c"])
    return table.assign(y=100 + 20 * table.a + 10 * table.b + random.normal(0, 2.5, count))


IN_ONE_PROCESS = """
import sys
from treadle_flows.promotion.choice import chosen_model
from treadle_tasks.usage.prediction import predict
with chosen_model("1") as one, chosen_model("2") as two:
    models = {"1.csv": one.load(), "2.csv": two.load()}
    for output, model in models.items():
        predict(model, sys.argv[1], output)
"""


def test_a_version_of_a_users_model_is_sealed(start, tmp_path):
    nights = start(settings={"data.learnt": ["scaler.npy"], "trainer.max_epochs": 20})
    project, root = nights.project, nights.root
    add_scaler(root)
    assert "first model" in nights.play("Promoted")

    # Other code, and data that moves the scaler: each would ruin version 1's score.
    edit(root, "nn.ReLU()", "nn.Tanh()")
    half = right_half(root, tmp_path)
    far = pd.read_csv(half)[:60].assign(x=lambda table: table.x + 5, **{"class": 0})
    far.to_csv(root / "data/sample/far.csv", index=False, header=["x", "y", "class"])
    nights.set({"trainer.max_epochs": 1})
    assert "worse than version 1" in nights.play("Refused")
    old = next(one for one in nights.comparisons() if "judged on" in one["on"])
    assert old["champion"] == pytest.approx(project.models()[0]["metrics"]["accuracy"])
    assert old["low"] < old["gain"] < old["high"] < 0

    (root / "my_model.py").unlink()
    command = [sys.executable, "-c", IN_ONE_PROCESS, half]
    subprocess.run(command, cwd=root, env=project.environment, check=True)
    assert accuracy(half, root / "1.csv") > 0.97 > accuracy(half, root / "2.csv")
    project.treadle("predict", half, "--output", "champion.csv")
    assert (root / "champion.csv").read_text() == (root / "1.csv").read_text()


@pytest.mark.soak
def test_a_champion_that_no_longer_answers_is_reported_and_replaced(start, tmp_path):
    def install(version, activation):
        text = f"from torch.nn import {activation} as Bend\n__version__ = '{version}'\n"
        (tmp_path / "bends.py").write_text(text)

    nights = start(settings={"trainer.max_epochs": 40})
    path = f"import sys\nsys.path.append({str(tmp_path)!r})\nimport bends\nimport treadle\n"
    edit(nights.root, "import treadle\n", path)
    edit(nights.root, "nn.ReLU()", "bends.Bend()")
    install("1", "ReLU")
    nights.play("Promoted")
    nights.play("Unchanged")

    install("2.0", "Tanh")
    cause = "bends was 1 and is now 2.0"
    for arguments in (("predict", "data/sample"), ("export",), ("promote", 1)):
        done = nights.project.treadle(*arguments, check=False)
        assert done.returncode == 1 and cause in done.stdout and "Traceback" not in done.stdout
    assert cause in nights.play("Failed") and cause in nights.inbox.messages.pop()["body"]

    nights.set({"trainer.seed": 1})
    assert cause in nights.play("Promoted") and cause in nights.inbox.messages.pop()["body"]
    half = right_half(nights.root, tmp_path)
    nights.project.treadle("predict", half)
    assert accuracy(half, nights.root / "predictions.csv") > 0.97


@pytest.mark.soak
def test_a_users_model_has_its_metric_and_counts_checked_before_training(start):
    nights = start(settings={"promotion.metric": "acuracy"})
    assert "Did you mean 'accuracy'" in nights.play("Failed")
    assert "Epoch" not in nights.cluster.logs(nights.run) and nights.project.models() == []

    nights.set({"promotion.metric": "accuracy"})
    each = '{"accuracy": self(batch[0]).argmax(1) == batch[1]}'
    edit(nights.root, 'return self.score(batch, "test")', f"return {each}")
    nights.play("Promoted")
    nights.set({"trainer.seed": 1})
    nights.play("Promoted")
    assert all(one["low"] is not None for one in nights.comparisons())

    file = nights.root / "data/sample/spirals.csv"
    pd.read_csv(file)[::2].to_csv(file, index=False)
    assert "promotion.max_row_loss" in nights.play("Failed")


@pytest.mark.soak
def test_a_fraud_model_that_finds_no_fraud_is_refused(start):
    table = rows(0, 7000)
    table.loc[::100, "c"] += 7
    nights = start(table.assign(y=np.where(table.index % 100, "fine", "fraud")))
    nights.play("Promoted")
    nights.set({"trainer.max_epochs": 1, "optimizer.lr": 0.0005})
    assert "recall of 'fraud' 0 against" in nights.play("Refused")
    assert nights.comparisons()[0]["candidate"] > 0.98  # Its accuracy looks fine.


@pytest.mark.soak
def test_an_outlier_hides_no_untrained_model(start, tmp_path):
    nights = start(rows(0, 3000), {"optimizer.lr": 1e-9})
    assert "no better than a constant" in nights.play("Refused")
    nights.set({"optimizer.lr": 0.003})
    wild = rows(1, 3).assign(y=lambda table: table.y * 1000)
    for name, table in (("train", rows(0, 3000)), ("test", pd.concat([rows(2, 500), wild[:1]]))):
        table.to_csv(tmp_path / f"source/{name}.csv", index=False)
    (tmp_path / "source/0.csv").unlink()
    nights.play("Promoted")
    nights.set({"optimizer.lr": 1e-9})
    assert "r2 without 1 outlier" in nights.play("Refused")


@pytest.mark.soak
def test_a_champion_with_few_test_rows_blocks_no_better_model(start, tmp_path):
    def labelled(seed, count):
        return rows(seed, count).assign(y=lambda table: np.where(table.y > 100, "high", "low"))

    nights = start(labelled(0, 75))
    assert "no evidence" in nights.play("Refused")
    nights.project.treadle("promote", 1)
    labelled(1, 8000).to_csv(tmp_path / "source/1.csv", index=False)
    nights.play("Promoted")
    assert {one["on"] for one in nights.comparisons()} == {"tonight's test split"}

    nights.set({"promotion.metric": "rmse", "trainer.seed": 1})
    assert "does not report for classification" in nights.play("Failed")
    assert "Epoch" not in nights.cluster.logs(nights.run)


@pytest.mark.soak
@pytest.mark.timeout(1500)
def test_bad_labels_do_not_wear_the_champion_down(start, tmp_path):
    first = rows(0, 3000)
    nights = start(first)
    nights.play("Promoted")
    for night in range(1, 26):
        spoiled = rows(night, 100).assign(y=rows(100 + night, 100).y)
        spoiled.to_csv(tmp_path / f"source/{night}.csv", index=False)
        last = nights.play("Promoted", "Refused")
    assert last.startswith("Refused") and nights.inbox.messages[-1]["body"] == last
    nights.project.treadle("predict", tmp_path / "source/0.csv")
    errors = pd.read_csv(nights.root / "predictions.csv").prediction - first.y
    assert 1 - (errors**2).mean() / first.y.var() > 0.97

    nights.project.treadle("promote", 26)  # The world has changed, says the user.
    nights.set({"trainer.seed": 1})
    nights.play("Promoted")
