"""The pipeline's own rows: accuracy on Fashion-MNIST, and a cold `dvc repro` of a tiny job."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import lightning
import torch
from ruamel.yaml import YAML
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import OURS, Row, compare, seconds
from benchmarks.lightning_stages import read
from benchmarks.loop import PerSample, cnn_net
from benchmarks.workloads import FASHION_MNIST, Job, adamw, fashion_mnist
from treadle_tasks import layout, params, project
from treadle_tasks.stages import runner

GOAL = 0.92
_PEER_EPOCHS = 15


def rows(device: str) -> Iterator[Row]:
    yield compare(
        "Cold `dvc repro`, one epoch of the sample",
        "s",
        {OURS: partial(cold_repro, device), "Lightning": partial(cold_repro, device, peer=True)},
        targets={"Lightning": 2},
        rounds=3,
    )
    if FASHION_MNIST.is_dir():
        yield time_to_goal(device)
        yield longer_run(device)


def cold_repro(device: str, *, peer: bool = False) -> float:
    project.create(Path(), "", "images")
    params.write_overrides(Path(), {"trainer.max_epochs": 1, "resources.accelerator": device})
    if peer:
        shutil.copy(Path(__file__).with_name("lightning_stages.py"), "stages.py")
        pipeline = YAML().load(layout.PIPELINE)
        for name, stage in pipeline["stages"].items():
            stage["cmd"] = f"python stages.py {name} {device}"
        YAML().dump(pipeline, layout.PIPELINE)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"env": os.environ | {"PATH": path}, "check": True, "capture_output": True}
    return seconds(lambda: subprocess.run(["dvc", "repro"], **options))


def time_to_goal(device: str) -> Row:
    contestants = {
        OURS: partial(our_recipe, device, count()),
        "Lightning, tuned": partial(constant_rate, device, count(), tuned=True),
        "Lightning, tutorial style": partial(constant_rate, device, count(), tuned=False),
    }
    targets = {"Lightning, tuned": 3.5, "Lightning, tutorial style": 12}
    row = compare("Time to 92% on Fashion-MNIST", "s", contestants, targets=targets, warm_up=False)
    return replace(row, over_seeds=True)


def longer_run(device: str) -> Row:
    seeds, goal = count(), "the goal, 93.5% right"

    def error() -> float:
        _set_up({"resources.accelerator": device, "trainer.seed": next(seeds)})
        runner.run("fit")
        return 1 - _test_accuracy()

    contestants = {OURS: error, goal: lambda: 0.065}
    title = "Test error on Fashion-MNIST, default recipe"
    row = compare(title, "%", contestants, targets={goal: 1}, rounds=3, warm_up=False)
    return replace(row, over_seeds=True)


def our_recipe(device: str, seeds: Iterator[int]) -> float:
    """The whole stage `fit`, with no augmentation, like the peers.

    A one-cycle rate needs its length beforehand. A run that falls short of the goal is therefore
    repeated with one more epoch, and both count.
    """
    plain = {"model.flip": False, "model.shift": 0, "resources.accelerator": device}
    _set_up(plain | {"trainer.seed": next(seeds)})
    total = 0.0
    for epochs in range(2, _PEER_EPOCHS):
        params.write_overrides(Path(), {"trainer.max_epochs": epochs})
        total += seconds(partial(runner.run, "fit"), device)
        if _test_accuracy() >= GOAL:
            return total
    raise RuntimeError("The recipe did not reach the goal.")


def _set_up(overrides: dict[str, Any]) -> None:
    project.create(Path(), "", "images", str(FASHION_MNIST))
    params.write_overrides(Path(), overrides)
    runner.run("prepare_data")
    runner.run("setup")


def _test_accuracy() -> float:
    runner.run("test")
    return float(json.loads(layout.metrics_file("test").read_text())["accuracy"])


class StopAtGoal(lightning.Callback):
    """Looks at the test set after each epoch, off the clock."""

    def __init__(self) -> None:
        images, self.labels = read(FASHION_MNIST, "t10k")
        self.images, self.seconds = (images / 255 - 0.286) / 0.353, 0.0

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        start = time.perf_counter()
        with torch.no_grad():
            net = module.net.eval()
            found = [net(part.to(module.device)).argmax(1).cpu() for part in self.images.split(250)]
        net.train()
        trainer.should_stop = bool((torch.cat(found) == self.labels).float().mean() >= GOAL)
        self.seconds += time.perf_counter() - start


def constant_rate(device: str, seeds: Iterator[int], *, tuned: bool) -> float:
    """Two convolutions and a dense layer at a constant 1e-3, on Lightning.

    A run that is still short of the goal after 15 epochs counts as having reached it then.
    """
    layout_in_memory = torch.channels_last if tuned else torch.contiguous_format
    job = Job(lambda: cnn_net().to(memory_format=layout_in_memory), adamw, device, logged=1)
    job.seed = next(seeds)
    samples = TensorDataset(*fashion_mnist()) if tuned else PerSample(60_000)
    module, goal = job.module(lightning, **({"fused": True} if tuned else {})), StopAtGoal()
    precision = "bf16-mixed" if tuned else "32-true"
    trainer = job.trainer(lightning, max_epochs=_PEER_EPOCHS, precision=precision, callbacks=[goal])
    elapsed = seconds(lambda: trainer.fit(module, DataLoader(samples, 128, shuffle=True)), device)
    return elapsed - goal.seconds
