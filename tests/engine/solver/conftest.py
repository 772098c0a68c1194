import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_logged(caplog):
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "treadle")


@pytest.fixture(autouse=True)
def one_thread():
    """Threads that wait for each other on a busy machine make tiny products very slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
