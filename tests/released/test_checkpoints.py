"""The engine's checkpoints of every release open, and resume to the same end."""

import tarfile

import pytest
import torch

import treadle
from tests.engine.models import on
from tests.released import fits, stored
from treadle import checkpoint


def stored_fits():
    for archive in stored.archives():
        if stored.name_of(archive) == stored.CHECKPOINTS:
            with tarfile.open(archive) as files:
                names = [name for name in files.getnames() if "/" not in name]
            for name in names:
                yield pytest.param(archive, name, id=f"{archive.parent.name}-{name}")


pytestmark = pytest.mark.parametrize(("archive", "name"), list(stored_fits()))


@pytest.fixture(autouse=True)
def _among_the_files(archive, name, tmp_path, monkeypatch):
    stored.unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path / name)


def test_a_checkpoint_opens_whole(name):
    saved, end = checkpoint.load("stopped.ckpt"), torch.load("end.pt", weights_only=True)
    assert (saved["epoch"], saved["global_step"]) == (1, fits.STORED_STEP)
    assert {key: value.shape for key, value in saved["state_dict"].items()} == {
        key: value.shape for key, value in end.items()
    }
    if name != "ensemble":
        model = fits.Regressor.load_from_checkpoint("stopped.ckpt")
        assert dict(model.hparams) == {"hidden": 6, "lr": 0.02}
        torch.testing.assert_close(dict(model.state_dict()), dict(saved["state_dict"]))


def test_a_resumed_fit_ends_as_the_unbroken_one_did(name):
    treadle.seed_everything(1)  # Not the stored fit's seed, so starting afresh ends elsewhere.
    steps = []
    watch = on(on_train_batch_start=lambda trainer: steps.append(trainer.global_step))
    model = fits.FITS[name]([watch], "stopped.ckpt")
    assert steps[0] == fits.STORED_STEP
    end = torch.load("end.pt", weights_only=True)
    # Other CPUs round otherwise.
    torch.testing.assert_close(dict(model.state_dict()), end, rtol=1e-4, atol=1e-4)
