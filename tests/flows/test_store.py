"""Documents in the store."""

import pytest

from treadle.errors import TreadleError
from treadle_flows.runs.store import Store


@pytest.mark.parametrize("text", ["", "{}", "[]", "null", '{"format": "1"}'])
def test_a_damaged_document_is_named(tmp_path, text):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(TreadleError, match=r"record\.json is damaged"):
        Store(str(tmp_path), {}).read("record.json")
