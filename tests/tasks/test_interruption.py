"""Real signals, and edits during a stage, under `dvc repro`."""

import contextlib
import random
import re
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.processes import is_alive, kill_tree, wait_for
from tests.tasks.pipelines import edited_stage
from tests.tasks.projects import change, command, create, environment, figures, run_stages
from treadle import checkpoint, storage
from treadle_tasks import layout, params
from treadle_tasks.integrity.inputs import of_stage
from treadle_tasks.stages import resume
from treadle_tasks.stages.runner import Job

# 100 steps, five an epoch. It counts them, and waits at one while a file tells it to.
COUNTING_MODEL = """
import os, time
from pathlib import Path
import torch
from my_model import Classifier

class Counting(Classifier):
    def training_step(self, batch, batch_idx):
        hold = Path(f"hold-{self.global_step}")
        if self.global_rank == 0:
            if hold.exists():
                Path("pid.part").write_text(str(os.getpid()))
                Path("pid.part").rename("pid")
            while hold.exists():
                time.sleep(0.02)
            with open("steps", "a") as file:
                file.write(".")
        return self.score([batch[0] + 0.05 * torch.randn_like(batch[0]), batch[1]], "train")
"""


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    root = create(tmp_path_factory.mktemp("undisturbed"), "custom")
    (root / "counting.py").write_text(COUNTING_MODEL)
    steps = {"trainer.max_epochs": 20, "trainer.batch_size": 240}
    change(root, {"model.module": "counting.Counting", **steps})
    command(root, "dvc", "repro", "setup")
    shutil.copytree(root, root.with_name("untrained"))
    command(root, "dvc", "repro", "fit")
    assert len((root / "steps").read_text()) == 100
    return root


@pytest.fixture
def root(undisturbed, tmp_path):
    return shutil.copytree(undisturbed.with_name("untrained"), tmp_path / "project")


@contextlib.contextmanager
def started(root, *arguments):
    with (root / "log").open("w") as log:
        process = subprocess.Popen(
            arguments, cwd=root, env=environment(), stdout=log, stderr=subprocess.STDOUT
        )
    try:
        yield process
    finally:
        kill_tree(process)


@contextlib.contextmanager
def held_at(root, step):
    """DVC and its stage, which stands at `step` until the block ends. The fit must then fail."""
    lock = (root / "dvc.lock").read_bytes()
    (root / f"hold-{step}").touch()
    with started(root, "dvc", "repro", "fit") as dvc:
        wait_for(
            lambda: (root / "pid").exists() or dvc.poll() is not None, "the step", interval=0.05
        )
        assert dvc.poll() is None, (root / "log").read_text()
        stage = psutil.Process(int((root / "pid").read_text()))
        family = [stage, *stage.children(recursive=True)]
        try:
            yield dvc, stage
        finally:
            (root / f"hold-{step}").unlink()
        assert dvc.wait(120) != 0
        wait_for(lambda: not any(map(is_alive, family)), "the stage's processes to end", 120)
    assert (root / "dvc.lock").read_bytes() == lock
    assert not (root / layout.MODEL).exists()


def finish(root):
    """The step that a new `dvc repro` resumes from, if any, and how many it then takes."""
    (root / "steps").write_text("")
    resumed = re.search(r"Resuming from step (\d+)", command(root, "dvc", "repro", "fit"))
    assert not (root / layout.RESUME).exists()
    return resumed and int(resumed[1]), len((root / "steps").read_text())


def wait_until_saved(root, step):
    def is_saved():
        files = (root / layout.RESUME).glob("*/last.ckpt")
        return any(checkpoint.load(file)["global_step"] == step for file in files)

    wait_for(is_saved, f"the state of step {step}")


def test_killed_at_step_60_of_100_it_takes_40_more_even_in_another_folder(root, undisturbed):
    with held_at(root, 60) as (_, stage):
        wait_until_saved(root, 60)
        stage.kill()
    root = root.rename(root.with_name("moved"))
    assert finish(root) == (60, 40)
    assert (root / "dvc.lock").read_bytes() == (undisturbed / "dvc.lock").read_bytes()


def test_sigterm_saves_within_an_epoch_and_fails_the_stage(root, undisturbed):
    with held_at(root, 62) as (_, stage):
        stage.send_signal(signal.SIGTERM)
    assert "143" in (root / "log").read_text()
    assert finish(root) == (63, 37)
    assert (root / "dvc.lock").read_bytes() == (undisturbed / "dvc.lock").read_bytes()


def test_state_is_also_kept_by_the_clock(root, undisturbed):
    change(root, {"resources.checkpoint_seconds": 1e-9})
    with held_at(root, 3) as (_, stage):
        wait_until_saved(root, 3)
        stage.kill()
    change(root, {"resources.checkpoint_seconds": 120})
    assert finish(root) == (3, 97)
    assert (root / "dvc.lock").read_bytes() == (undisturbed / "dvc.lock").read_bytes()


def test_changed_parameters_code_or_data_start_afresh(root, tmp_path):
    with held_at(root, 60) as (_, stage):
        wait_until_saved(root, 60)
        stage.kill()
    rate, code, data = (shutil.copytree(root, tmp_path / name) for name in "abc")
    change(rate, {"model.args.lr": 0.02})
    (code / "counting.py").write_text(COUNTING_MODEL.replace("0.05 *", "0.06 *"))
    rows = data / "data/prepared/files/spirals.csv"
    rows.write_text(rows.read_text().replace("0.1", "0.2"))
    for changed in (rate, code, data):
        (changed / "steps").write_text("")
        assert "Resuming" not in command(changed, "treadle", "stage", "fit")
        assert len((changed / "steps").read_text()) == 100


def test_state_is_keyed_on_all_that_dvc_lists(root, monkeypatch):
    texts = {"mine.yaml": "noise: 1\nother: 1\n", "vars.yaml": "size: 1\nfile: a.txt\n"}
    for name, text in {**texts, "a.txt": "", "b.txt": "", "whole.json": '{"a": 1}'}.items():
        (root / name).write_text(text)
    with edited_stage(root, "fit") as stage:
        stage["vars"] = ["vars.yaml"]
        stage["cmd"] = "SIZE=${size} " + stage["cmd"]
        stage["deps"].append("${file}")
        stage["params"] += [{"mine.yaml": ["noise"]}, {"whole.json": None}, "promotion.keep"]
    change(root, {"promotion.keep": 10})
    monkeypatch.chdir(root)

    def folder():
        with of_stage("fit", []) as inputs:
            return resume.folder_for(Job("fit", params.load(), inputs), "cpu")

    first = folder()
    for name, old, new, counts in [
        ("mine.yaml", "noise: 1", "noise: 2", True),
        ("mine.yaml", "other: 1", "other: 2", False),
        ("whole.json", "1", "2", True),
        ("vars.yaml", "size: 1", "size: 2", True),
        ("vars.yaml", "a.txt", "b.txt", True),
        ("a.txt", "", "x", True),
        ("params.yaml", "keep: 10", "keep: 11", True),
    ]:
        text = (root / name).read_text()
        (root / name).write_text(text.replace(old, new))
        assert (folder() != first) == counts, (name, new)
        (root / name).write_text(text)
    assert folder() == first


@pytest.mark.soak
def test_a_value_in_a_users_own_params_file_starts_afresh_or_fails_the_stage(root):
    (root / "mine.yaml").write_text("noise: 1\n")
    with edited_stage(root, "fit") as stage:
        stage["params"].append({"mine.yaml": ["noise"]})
    with held_at(root, 10):
        (root / "mine.yaml").write_text("noise: 2\n")
        time.sleep(2)
        (root / "mine.yaml").write_text("noise: 1\n")
    assert "`noise` of mine.yaml" in (root / "log").read_text()
    assert not (root / layout.RESUME).exists()
    (root / "pid").unlink()
    with held_at(root, 60) as (_, stage):
        wait_until_saved(root, 60)
        stage.kill()
    (root / "mine.yaml").write_text("noise: 2\n")
    assert finish(root) == (None, 100)


def test_an_edit_during_the_stage_fails_it(root):
    with held_at(root, 10):
        change(root, {"model.args.lr": 0.02})
        (root / "counting.py").write_text(COUNTING_MODEL + "# edited")
    assert "changed while it ran: counting.py, the section `model`" in (root / "log").read_text()
    assert not (root / layout.RESUME).exists()


def test_all_ranks_end_when_dvc_is_killed_and_carry_on_later(root):
    change(
        root, {"resources.devices": 2, "resources.accelerator": "cpu", "trainer.max_epochs": 10**6}
    )
    with held_at(root, 10) as (dvc, stage):
        assert stage.children()
        dvc.kill()
    with started(root, "dvc", "repro", "fit"):
        wait_for(lambda: "Resuming from step" in (root / "log").read_text(), "the fit to resume")


@pytest.mark.parametrize(
    "recipe",
    ["table", *(pytest.param(name, marks=pytest.mark.soak) for name in ("images", "graphs"))],
)
def test_a_built_in_recipe_killed_at_random_moments_gives_the_same_files(tmp_path, recipe):
    epochs = {"images": 5, "table": 40, "graphs": 8}[recipe]
    small = {"model.width": 8, "trainer.max_epochs": epochs, "resources.checkpoint_seconds": 0.05}
    whole = run_stages(create(tmp_path / "a", recipe, overrides=small), "prepare_data", "setup")
    root, moments = shutil.copytree(whole, tmp_path / "b"), random.Random(0)
    command(whole, "treadle", "stage", "fit")

    def states():
        return [e.tag for e in storage.walk(root / layout.RESUME) if e.name.endswith("last.ckpt")]

    logs = ""
    for _ in range(3):
        before = states()
        with started(root, "treadle", "stage", "fit") as stage:
            wait_for(lambda: stage.poll() == 0 or states() != before, "new state", interval=0.01)  # noqa: B023
            time.sleep(moments.uniform(0, 0.1))
        logs += (root / "log").read_text()
    assert "Resuming from step" in logs + command(root, "treadle", "stage", "fit")
    assert figures(root, "fit") == figures(whole, "fit")
    for path in (layout.MODEL, layout.CURVES):
        assert (root / path).read_bytes() == (whole / path).read_bytes()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "devices", "ending"),
    [
        ("mine.yaml", 1, signal.SIGTERM),
        ("counting.py", 1, signal.SIGKILL),
        ("mine.yaml", 2, signal.SIGKILL),
    ],
)
def test_no_state_from_after_an_input_changed_is_resumed(root, name, devices, ending):
    (root / "mine.yaml").write_text("noise: 1\n")
    with edited_stage(root, "fit") as stage:
        stage["params"].append({"mine.yaml": ["noise"]})
    change(root, {"resources.devices": devices, "resources.accelerator": "cpu"})
    text = (root / name).read_text()
    (root / "hold-12").touch()
    (root / "hold-62").touch()
    with started(root, "dvc", "repro", "fit") as dvc:
        wait_for((root / "pid").exists, "step 12")
        (root / "pid").unlink()
        (root / name).write_text(text.replace("noise: 1", "noise: 2").replace("0.05 *", "0.5 *"))
        (root / "hold-12").unlink()
        wait_for(lambda: (root / "pid").exists() or dvc.poll() is not None, "step 62, or the end")
        if dvc.poll() is None:
            psutil.Process(int((root / "pid").read_text())).send_signal(ending)
        (root / "hold-62").unlink()
        assert dvc.wait(120) != 0
    log = (root / "log").read_text()
    assert "changed while it ran" in log and "Traceback" not in log
    (root / name).write_text(text)
    assert finish(root) == (None, 100)
