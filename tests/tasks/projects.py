"""Making projects and running their stages, in this process or as users do."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from treadle_tasks import layout, params, project
from treadle_tasks.stages import runner


def environment(**extra):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # One thread each: idle OpenMP threads spin, and slow a parallel test run many times over.
    return {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1", **extra}


def command(root, *arguments, ok=True, **variables):
    """The output of a command, which must succeed, or else fail with no traceback."""
    done = subprocess.run(
        list(map(str, arguments)),
        cwd=root,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode == 0) == ok, done.stdout
    assert "Traceback" not in done.stdout, done.stdout
    return done.stdout


def create(root, recipe, data=None, target=None, overrides=None):
    project.create(root, "name: test\n", recipe, data and str(data), target)
    change(root, overrides or {})
    return root


def change(root, overrides):
    params.write_overrides(root, overrides)
    project.refresh(root)


def run_stages(root, *stages):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with contextlib.chdir(root):
            for stage in stages or layout.STAGES:
                runner.run(stage)
    finally:
        torch.set_num_threads(threads)
    return root


def figures(root, stage):
    return json.loads((root / layout.metrics_file(stage)).read_text())


def weights(root):
    return torch.load(root / layout.MODEL, weights_only=True)["state_dict"]
