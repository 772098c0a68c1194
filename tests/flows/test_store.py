"""The store's documents, and the remote that holds it."""

import pytest

from treadle.errors import TreadleError
from treadle_flows.runs.remote import default_remote, with_own_credentials
from treadle_flows.runs.store import Store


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


def test_a_worker_ignores_credential_files_that_only_the_sender_has(tmp_path):
    (tmp_path / "shared").touch()
    kept = {"url": "s3://bucket", "configpath": str(tmp_path / "shared")}
    sent = kept | {"credentialpath": str(tmp_path / "the sender's")}
    assert with_own_credentials(sent, tmp_path) == kept


def test_only_new_and_changed_documents_are_fetched_again(tmp_path, s3_url, monkeypatch):
    store, fetched, read = Store(s3_url, {}, memory=tmp_path), [], Store.read
    monkeypatch.setattr(Store, "read", lambda self, name: fetched.append(name) or read(self, name))
    for name in "abc":
        store.write(f"x/{name}.json", {"n": 1})
    assert len(store.read_all("x")) == 3
    fetched.clear()
    store.remove("x/a.json")
    store.write("x/c.json", {"n": 2})
    store.write("x/d.json", {"n": 3})
    expected = {"b.json": {"n": 1}, "c.json": {"n": 2}, "d.json": {"n": 3}}
    assert store.read_all("x") == expected and sorted(fetched) == ["x/c.json", "x/d.json"]
    (tmp_path / "x.json").write_text('{"cut sho')
    assert store.read_all("x") == expected
