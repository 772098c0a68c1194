import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.s3 import ACCESS_KEY, SECRET_KEY, Gateway
from treadle import storage


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return str(tmp_path / "a b") if request.param == "local" else request.getfixturevalue("s3_url")


def test_a_file_is_written_listed_read_and_removed(folder):
    location = storage.join(folder, "deep", "epoch=1 ü+%.ckpt")
    assert not storage.exists(location)
    assert storage.list_names(folder) == storage.walk(folder) == []
    storage.write_bytes(location, b"0123456789")
    assert storage.exists(location) and storage.exists(folder)
    assert storage.list_names(folder) == ["deep"]
    assert [entry[:2] for entry in storage.walk(folder)] == [("deep/epoch=1 ü+%.ckpt", 10)]
    with storage.reading(location) as file:
        file.seek(7)
        assert file.read() == b"789"
    storage.remove(location)
    storage.remove(location)
    with pytest.raises(FileNotFoundError):
        storage.read_bytes(location)


def test_an_error_while_writing_leaves_the_old_file(folder):
    location = storage.join(folder, "model")
    storage.write_bytes(location, b"old")
    with pytest.raises(KeyboardInterrupt), storage.writing(location) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert storage.read_bytes(location) == b"old"
    assert storage.list_names(folder) == ["model"]


def test_exactly_one_of_many_creators_wins(folder):
    for attempt in range(2):
        location = storage.join(folder, str(attempt))
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(storage.create, [location] * 8, [b"%d" % n for n in range(8)]))
        assert won.count(True) == 1
        assert storage.read_bytes(location) == b"%d" % won.index(True)


def test_removing_a_tree_spares_neighbours_with_the_same_start(folder):
    for name in ("run/a", "run/b/c", "run2/a"):
        storage.write_bytes(storage.join(folder, name), b"x")
    storage.remove_tree(storage.join(folder, "run"))
    assert [entry.name for entry in storage.walk(folder)] == ["run2/a"]


def test_a_large_file_is_copied_both_ways(folder, tmp_path):
    data = bytes(range(256)) * 40_000
    (tmp_path / "big").write_bytes(data)
    storage.copy(tmp_path / "big", storage.join(folder, "big"))
    storage.copy(storage.join(folder, "big"), tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == data


def test_a_killed_writer_is_cleared_up_and_a_living_one_is_not(tmp_path):
    script = (
        "import os, sys; from treadle import storage\n"
        "with storage.writing(sys.argv[1]) as file: file.write(b'x'); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "dead"], check=False)
    assert len(list(tmp_path.iterdir())) == 1
    assert storage.list_names(tmp_path) == []
    with storage.writing(tmp_path / "slow") as file:
        storage.write_bytes(tmp_path / "quick", b"1")
        file.write(b"2")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["quick", "slow"]


def test_listings_go_past_one_page(s3_url):
    names = [f"{number:04d}" for number in range(1005)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: storage.create(storage.join(s3_url, name), b"x"), names))
    assert storage.list_names(s3_url) == [entry.name for entry in storage.walk(s3_url)] == names


def test_wrong_credentials_are_named_but_not_shown(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(storage.StorageError, match="Check the credentials") as caught:
        storage.write_bytes(storage.join(s3_url, "x"), b"x")
    assert "not-the-secret" not in str(caught.value) and ACCESS_KEY not in str(caught.value)


def test_granted_access_replaces_the_environment(s3_url, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    access = storage.S3Access(
        s3_server.endpoint, access_key_id=ACCESS_KEY, secret_access_key=SECRET_KEY
    )
    storage.grant(s3_url, access)
    assert storage.create(storage.join(s3_url, "x"), b"x")
    assert SECRET_KEY not in repr(access)


def test_an_outage_is_told_from_a_missing_file(s3_url, s3_server, monkeypatch):
    gateway = Gateway(s3_server.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.endpoint)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    gateway.cut()
    with pytest.raises(storage.StorageUnavailableError):
        storage.exists(storage.join(s3_url, "x"))
    with pytest.raises(storage.StorageUnavailableError):
        storage.write_bytes(storage.join(s3_url, "x"), b"x")
    gateway.restore()
    assert not storage.exists(storage.join(s3_url, "x"))
    gateway.close()


def test_other_kinds_of_url_are_refused():
    with pytest.raises(storage.StorageError, match="gs:// locations are not supported"):
        storage.write_bytes("gs://bucket/model", b"")
