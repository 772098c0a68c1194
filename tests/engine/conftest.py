import pytest
import torch


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Trainers write below the working directory by default."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
