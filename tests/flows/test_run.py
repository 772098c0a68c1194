"""`treadle run` and `treadle up`, on a machine where nothing has been set up."""

import json
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.flows.cluster import BIN, Project, Up, bare_environment, wait_until_gone
from tests.support.processes import kill_tree, wait_for
from treadle_tasks import layout


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in-place")
    project = Project.toy(folder / "my toy", bare_environment(folder / "home"))
    (project.root / "tasks.py").write_text("raise SystemExit('This file is not Treadle\\'s')")
    project.first_output = project.treadle("run", "--set", "trainer.max_epochs=2").stdout
    return project


def test_run_trains_and_ends_by_saying_where_the_results_are(trained):
    ending = "\n".join(trained.first_output.splitlines()[-4:])
    for path in (layout.MODEL, layout.REPORT, layout.metrics_file("test")):
        assert str(trained.root / path) in ending and (trained.root / path).is_file()
    assert json.loads((trained.root / "reports/fit.json").read_text())["epochs"] == 2
    assert "up to date" in trained.command("dvc", "status").stdout


@pytest.mark.soak
def test_dvc_alone_gives_the_same_lock(trained, tmp_path):
    made = shutil.ignore_patterns("cache", "tmp", "dvc.lock", "prepared", "splits", "reports")
    shutil.copytree(trained.root, tmp_path / "copy", ignore=made)
    Project(tmp_path / "copy", trained.environment).command("dvc", "repro")
    assert (tmp_path / "copy/dvc.lock").read_text() == (trained.root / "dvc.lock").read_text()


def test_a_misspelt_key_gives_one_message_and_changes_nothing(trained):
    before = (trained.root / "params.yaml").read_text()
    done = trained.treadle("run", "--set", "trainer.max_epoch=1", check=False)
    assert done.returncode == 1
    (message,) = done.stdout.splitlines()
    assert "trainer.max_epoch." in message and "trainer.max_epochs" in message
    assert (trained.root / "params.yaml").read_text() == before


def test_a_server_that_is_not_there_is_named(trained):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}/api"
        done = trained.treadle("run", check=False, PREFECT_API_URL=url)
    assert done.returncode == 1
    assert done.stdout.startswith(f"error: No Prefect server answers at {url}.")


def test_a_failed_stage_gives_its_cause_once(trained, tmp_path):
    project = Project.create(tmp_path / "lost", trained.environment, {"data.source": "nowhere"})
    done = project.treadle("run", check=False)
    assert done.returncode == 1
    assert done.stdout.count("nowhere") == 1 and "Traceback" not in done.stdout


def test_a_runs_server_is_closed_and_a_kill_leaves_no_process_and_loses_nothing(trained, tmp_path):
    shutil.copytree(trained.root, tmp_path / "copy")
    project = Project(tmp_path / "copy", trained.environment)
    lock = (project.root / "dvc.lock").read_text()
    project.slow_down("killed")
    command = [BIN / "treadle", "run", "--set", "model.args.tag=killed"]
    flow = subprocess.Popen(
        command, cwd=project.root, env=project.environment, stdout=subprocess.DEVNULL
    )
    try:
        wait_for(lambda: project.notes("killed", "slow"), "the second epoch")
        family = psutil.Process(flow.pid).children(recursive=True)
        sockets = psutil.Process(flow.pid).net_connections()
        (port,) = (one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
            assert http.post("/api/flow_runs/filter").status_code == 401
            foreign = {"Origin": "http://site.example"}
            assert http.get("/api/health", headers=foreign).status_code == 403
        flow.kill()
        wait_until_gone(family)
    finally:
        kill_tree(flow)
    assert (project.root / "dvc.lock").read_text() == lock
    project.speed_up("killed")
    assert "Resuming from step" in project.command("dvc", "repro", "fit").stdout
    assert project.notes("killed", "start")[-1]["step"] > 200


def test_up_serves_deployed_runs_and_stops_cleanly(trained):
    deployments = trained.root / "prefect.yaml"
    deployments.write_text(deployments.read_text().replace('- name: "my toy"', "- name: it's new"))
    status = trained.command("git", "status", "--porcelain").stdout
    files = {name: (trained.root / name).read_bytes() for name in ("params.yaml", "dvc.lock")}
    with Up(trained) as api:
        up = api.process
        hint = shlex.split(re.search("prefect deployment run.*", api.output)[0])
        overrides = 'overrides={"trainer.max_epochs": 1}'
        watched = trained.command(*hint, "-p", overrides)
        assert "Completed" in watched.stdout
        deployment = {"any_": [api.get("/deployments/name/train/it's new")["id"]]}
        (run,) = api.runs(deployment_id=deployment)
        wait_for(lambda: len(api.tasks(run)) == 5, "the tasks to be recorded")
        assert {task["name"] for task in api.tasks(run)} == set(layout.STAGES)
        api.wait_for_log(run, "Kept the weights of epoch")
        assert "| test | loss |" in api.artifacts(run)["my-toy-metrics"]

        # What `treadle run` did earlier is in the same history, whole.
        in_place = api.runs(deployment_id={"is_null_": True})[0]
        assert {task["state_type"] for task in api.tasks(in_place)} == {"COMPLETED"}
        assert len(api.tasks(in_place)) == 5 and "my-toy-metrics" in api.artifacts(in_place)
        assert "Kept the weights" in api.logs(in_place)

        report = trained.treadle("doctor").stdout
        assert "cpu has these workers online" in report and "gpu has no worker" in report

        family = psutil.Process(up.pid).children(recursive=True)
        up.send_signal(signal.SIGINT)
        assert up.wait(120) == 0 and "Traceback" not in api.output
        wait_until_gone(family)

    password = api.login.partition(":")[2]
    files_made = [path for path in trained.root.parent.rglob("*") if path.is_file()]
    assert [path for path in files_made if password.encode() in path.read_bytes()] == [
        api.login_file
    ]
    assert password not in watched.stdout + report + trained.first_output
    assert trained.command("git", "status", "--porcelain").stdout == status
    assert {name: (trained.root / name).read_bytes() for name in files} == files
    (model,) = trained.models()
    assert not model["champion"] and model["parameters"]["trainer"]["max_epochs"] == 1
    assert model["flow_run"] == run["id"]


def test_help_and_flows_import_only_what_they_need():
    def imports(code):
        script = f"import sys; {code}; print(*sys.modules)"
        return subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert not {"prefect", "torch", "dvc"} & set(imports("import treadle_flows.cli"))
    flows = "import treadle_flows.train, treadle_flows.nightly, treadle_flows.fit"
    assert "torch" not in imports(flows)
