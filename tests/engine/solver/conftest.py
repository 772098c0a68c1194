import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_logged(caplog):
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "treadle")
