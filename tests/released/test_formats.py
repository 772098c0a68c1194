"""Whatever this Treadle writes has a stored sample, which later releases must open."""

import json

import pytest
import torch

from tests.released import stored
from treadle import checkpoint
from treadle_flows.runs import store
from treadle_tasks.data import formats
from treadle_tasks.recipes import card


def of_checkpoint(path):
    return torch.load(path, weights_only=True)["treadle"]["format_version"]


def of_model(path):
    return torch.load(path, weights_only=True)["treadle_model"]["format"]


def of_document(path):
    return json.loads(path.read_bytes())["format"]


FORMATS = {
    "checkpoints": (checkpoint.FORMAT_VERSION, "stopped.ckpt", of_checkpoint),
    "model.ckpt": (card._FORMAT, "registry/files/*/model.ckpt", of_model),
    "prepared data": (formats.FORMAT, "data/prepared/manifest.json", of_document),
    "splits": (formats.FORMAT, "data/splits/summary.json", of_document),
    "the store": (store.FORMAT, "registry/versions/*.json", of_document),
}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for archive in stored.archives():
        stored.unpack(archive, folder / archive.parent.name / stored.name_of(archive))
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_every_version_of_a_format_has_a_sample(everything, name):
    current, pattern, version_of = FORMATS[name]
    samples = {version_of(path) for path in everything.rglob(pattern)}
    assert samples == set(range(1, current + 1)), "Run `python -m tests.released.make`."
