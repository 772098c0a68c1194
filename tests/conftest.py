"""Keeps every test on this machine, and skips those whose hardware is absent."""

import os

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    DVC_NO_ANALYTICS="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)

# Tests run side by side, and OpenMP's spinning threads crawl when they have to share cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = ["tests.support.s3"]

GPUS_NEEDED = {"gpu": 1, "multi_gpu": 2}


def pytest_runtest_setup(item):
    needed = max((GPUS_NEEDED.get(mark.name, 0) for mark in item.iter_markers()), default=0)
    if needed:
        import torch

        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")
