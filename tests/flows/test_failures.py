"""What people read when something fails."""

import errno
import os

import httpx
import pytest

from treadle.errors import ConfigurationError
from treadle_flows import deployments, patience
from treadle_flows.failures import describe
from treadle_tasks.errors import StageError
from treadle_tasks.orchestration import stage_tasks


def test_a_password_in_the_servers_url_is_neither_logged_nor_reported(monkeypatch):
    request = httpx.Request("GET", "http://team:hunter2@127.0.0.1/api/hello")
    answers = iter([httpx.Response(status, request=request) for status in [502] * 7 + [403]])
    lines = []
    monkeypatch.setattr(stage_tasks, "log", lines.append)
    monkeypatch.setattr(patience.time, "sleep", lambda _: None)
    with pytest.raises(httpx.HTTPStatusError) as caught:
        patience.patiently(lambda: next(answers).raise_for_status())
    (logged,) = lines
    for text in (logged, describe(caught.value)):
        assert "hunter2" not in text
        assert "http://127.0.0.1/api/hello" in text


def test_a_full_disk_gets_its_remedy_from_whichever_process_met_it():
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for error in (full, StageError(f"The stage setup failed.\n{full}")):
        assert describe(error).startswith(f"{error}. A disk of") and "dvc gc" in describe(error)


def test_an_impossible_date_in_prefect_yaml_is_a_clear_error(tmp_path):
    (tmp_path / "prefect.yaml").write_text("name: shop\nanchor_date: 2027-02-30\n")
    with pytest.raises(ConfigurationError, match="not valid YAML: day"):
        deployments.read(tmp_path)
