"""The store's documents, and the remote that holds it."""

import pytest

from treadle.errors import TreadleError
from treadle_flows.runs.store import Store, default_remote


@pytest.mark.parametrize("text", ["", "{}", "[]", "null", '{"format": "1"}'])
def test_a_damaged_document_is_named(tmp_path, text):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(TreadleError, match=r"record\.json is damaged"):
        Store(str(tmp_path), {}).read("record.json")


def test_a_mistyped_line_of_dvcs_configuration_is_not_quoted(tmp_path):
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc/config.local").write_text('[remote "store"]\nsecret_access_key: hunter2\n')
    with pytest.raises(TreadleError, match="line 2") as caught:
        default_remote(tmp_path)
    assert "hunter2" not in str(caught.value)
