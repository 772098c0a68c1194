import pytest

from tests.tasks.projects import create
from treadle.errors import ConfigurationError
from treadle_tasks import params


def load(tmp_path, text, overrides=None):
    (tmp_path / "params.yaml").write_text(f"data: {{source: photos}}\n{text}")
    return params.load(tmp_path, overrides)


def test_values_mean_what_people_mean_under_either_yaml_version(tmp_path):
    loaded = load(tmp_path, "optimizer: {lr: 1e-3}\ntrainer: {shuffle: no, precision: 32}")
    assert (loaded.optimizer.lr, loaded.trainer.shuffle) == (0.001, False)
    assert loaded.trainer.precision == "32"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {max_epoch: 2}", "trainer.max_epoch. Did you mean 'trainer.max_epochs'"),
        ("trainer: {lr: 0.1}", "trainer.lr. Did you mean 'optimizer.lr'"),
        ("optimiser: {lr: 0.1}", "optimiser. Did you mean 'optimizer'"),
        ("trainer: {max_epochs: many}", "max_epochs is 'many', but should be a valid integer or"),
        ("trainer: {max_epochs: true}", "max_epochs is True"),
        ("trainer: {max_epochs: 2.5}", "max_epochs is 2.5"),
        ("trainer: {batch_size: 0}", "batch_size is 0"),
        ("optimizer: {lr: .nan}", "optimizer.lr is nan"),
        ("trainer: 3", "trainer should be a section"),
        ("split: {validation: 0.5, test: 0.5}", "nothing to train on"),
        ("split: {group: shop}", "split.group is not read by the recipe 'images'"),
        ("trainer: {batch_size: 2}\nresources: {devices: 4}", "at least 4"),
        ("trainer: {seed: 1, seed: 2}", "line 2: not valid YAML: found duplicate key"),
        ("trainer: [", "not valid YAML"),
    ],
)
def test_a_mistake_is_named_in_one_line(tmp_path, text, message):
    with pytest.raises(ConfigurationError, match=message) as caught:
        load(tmp_path, text)
    assert "\n" not in str(caught.value)


def test_overrides_are_read_as_yaml():
    given = ["optimizer.lr=1e-3", "data.source=s3://a/b", "data.columns={id: ignore}", "a.b=,"]
    assert list(params.parse_overrides(given).values()) == [1e-3, "s3://a/b", {"id": "ignore"}, ","]
    assert params.parse_overrides(["data.sheet=2024-13-01"]) == {"data.sheet": "2024-13-01"}
    with pytest.raises(ConfigurationError, match="KEY=VALUE"):
        params.parse_overrides(["trainer.max_epochs"])


def test_writing_an_override_changes_its_line_alone(tmp_path):
    file = create(tmp_path, "table") / "params.yaml"
    before = file.read_text().splitlines()
    params.write_overrides(tmp_path, {"optimizer.lr": 0.5, "model": {"depth": 4}})
    changed = [line for line in file.read_text().splitlines() if line not in before]
    assert changed == ["  depth: 4", "  lr: 0.5"]


def test_a_wrong_override_writes_nothing(tmp_path):
    file = create(tmp_path, "table") / "params.yaml"
    before = file.read_bytes()
    for wrong in ({"optimizer.rl": 1}, {"optimizer.lr.x": 1}):
        with pytest.raises(ConfigurationError):
            params.write_overrides(tmp_path, {"trainer.seed": 3, **wrong})
    assert file.read_bytes() == before


@pytest.mark.parametrize("source", [".", "data", "data/splits", "data/prepared/a.csv"])
def test_a_source_that_a_stage_would_write_to_is_refused(tmp_path, source):
    with pytest.raises(ConfigurationError, match="Move the data"):
        load(tmp_path, "", {"data.source": source})
