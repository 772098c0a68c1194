"""`fit` on several ranks."""

import shutil

import pytest
import torch

from tests.tasks.projects import change, command, create, figures, run_stages, weights
from treadle.errors import ConfigurationError
from treadle_flows.ports import free_ports

TWO = {"resources.devices": 2, "resources.accelerator": "cpu"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    # An odd batch, which two ranks cannot share evenly.
    options = {"trainer.max_epochs": 2, "trainer.batch_size": 75, "optimizer.name": "sgd"}
    return run_stages(create(tmp_path_factory.mktemp("alone"), "table", overrides=options))


@pytest.mark.parametrize("launcher", ["own", "torchrun"])
def test_two_ranks_match_one_on_the_same_global_batches(alone, tmp_path, launcher):
    root = shutil.copytree(alone, tmp_path / "two")
    change(root, TWO)
    torchrun = ["python", "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    start = torchrun if launcher == "torchrun" else []
    output = command(root, *start, "treadle", "stage", "fit", GLOO_SOCKET_IFNAME="lo")
    assert output.count("Kept the weights") == 1
    loss = pytest.approx(figures(alone, "fit")["val_loss"], rel=1e-4)
    assert figures(root, "fit") == figures(alone, "fit") | {"ranks": 2, "val_loss": loss}
    torch.testing.assert_close(weights(root), weights(alone), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_images_train_on_two_ranks_and_publish_an_ordinary_model(tmp_path, strategy):
    options = {"trainer.max_epochs": 2, "model.width": 8, "trainer.strategy": strategy}
    run_stages(create(tmp_path, "images", overrides=TWO | options), "prepare_data", "setup")
    command(tmp_path, "treadle", "stage", "fit")
    assert figures(tmp_path, "fit")["steps"] == 2 * 36
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["model.ckpt"]
    assert figures(run_stages(tmp_path, "test"), "test")["accuracy"] > 0.7


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"accelerator": "gpu", "devices": 64}, "asks for 64 GPUs"),
        ({"nodes": 2}, "torchrun --nnodes 2"),
    ],
)
def test_resources_that_this_machine_lacks_fail_at_once(alone, tmp_path, resources, message):
    root = shutil.copytree(alone, tmp_path / "copy")
    change(root, {"resources": resources})
    with pytest.raises(ConfigurationError, match=message):
        run_stages(root, "fit")
