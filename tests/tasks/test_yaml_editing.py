from ruamel.yaml import YAML

from treadle_tasks import yaml_editing


def test_saving_spells_null_and_leaves_other_writers_as_they_were(tmp_path):
    yaml_editing.save({"source": None}, tmp_path / "ours.yaml")
    YAML().dump({"source": None}, tmp_path / "theirs.yaml")
    assert (tmp_path / "ours.yaml").read_text() == "source: null\n"
    assert (tmp_path / "theirs.yaml").read_text() == "source:\n"
