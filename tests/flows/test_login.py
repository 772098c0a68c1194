"""Who gets into the servers that Treadle starts, and where their login goes."""

import base64
import json
import shlex
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.flows.cluster import BIN, Project, Up, bare_environment, wait_until_gone
from tests.support.manual import blocks
from tests.support.processes import kill_tree, wait_for
from treadle_flows.runs.credentials import Credentials

TEAM = {"PREFECT_API_AUTH_STRING": "team:secret", "PREFECT_API_KEY": "pnu_key"}
SOCKETS = (
    *("events/in", "events/out", "logs/out"),
    *("task_runs/subscriptions/scheduled", "work_pools/cpu/workers/connect"),
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Its PREFECT_HOME is a bad one: inside the repository, and open to everyone."""
    folder = tmp_path_factory.mktemp("login")
    home = folder / "toy/prefect home"
    environment = bare_environment(folder / "home") | {"PREFECT_HOME": str(home)}
    project = Project.toy(folder / "toy", environment)
    home.mkdir()
    (home / "prefect.db").touch()
    for path in (home, home / "prefect.db"):
        path.chmod(0o777)
    return project


@pytest.fixture(scope="module")
def up(project):
    """Started in a shell that has the credentials for a team's server."""
    with Up(project, **TEAM) as up:
        yield up


@contextmanager
def other_server(port=0):
    """It refuses everything, and `seen` has the Authorization of each request."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            scheme, _, token = self.headers.get("Authorization", "").partition(" ")
            seen.append(base64.b64decode(token).decode() if scheme == "Basic" else token)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(401)

        do_POST = do_PATCH = do_CONNECT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        server.seen, server.url = seen, f"http://127.0.0.1:{server.server_port}/api"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def open_socket(up, path, login, **options):
    url = f"{up.url.replace('http', 'ws')}/{path}"
    with connect(url, subprotocols=["prefect"], proxy=None, **options) as socket:
        socket.send(json.dumps({"type": "auth", "token": login}))
        return json.loads(socket.recv(60))["type"]


def list_deployments(project, *options, **variables):
    arguments = (*options, "deployment", "ls")
    return project.command("prefect", *arguments, check=False, COLUMNS="200", **variables).stdout


def test_a_run_with_a_command_is_refused_without_the_login(project, up):
    deployment = up.deployment("train", project)["id"]
    run = {"job_variables": {"command": "true"}, "state": {"type": "SCHEDULED"}}
    url = f"{up.url}/deployments/{deployment}/create_flow_run"
    for auth in (None, ("treadle", ""), ("team", "secret")):
        assert httpx.post(url, json=run, auth=auth, trust_env=False).status_code == 401
    assert not up.runs(deployment_id={"any_": [deployment]})
    for path in ("admin/settings", "variables/name/health", "flow_runs/ready", "health/x"):
        assert httpx.get(f"{up.url}/{path}", trust_env=False).status_code == 401


@pytest.mark.parametrize("path", SOCKETS)
def test_a_websocket_needs_the_login_and_no_foreign_origin(up, path):
    with pytest.raises(ConnectionClosed):
        open_socket(up, path, "treadle:wrong")
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(up, path, up.login, origin="http://site.example")
    assert open_socket(up, path, up.login, origin=up.url.removesuffix("/api")) == "auth_success"


def test_only_the_servers_own_pages_are_answered(up):
    def ask(method, path, origin, host=f"127.0.0.1:{up.port}"):
        headers = {"Origin": origin, "Host": host, "Access-Control-Request-Method": "POST"}
        url, auth = f"http://127.0.0.1:{up.port}{path}", tuple(up.login.split(":"))
        return httpx.request(method, url, headers=headers, auth=auth, trust_env=False)

    requests = [("POST", "/api/flows/count"), ("OPTIONS", "/api/flows/"), ("GET", "/ui-settings")]
    for origin in ("http://site.example", "null", "http://127.0.0.1:1", "http://localhost"):
        for method, path in requests:
            answer = ask(method, path, origin)
            assert answer.status_code == 403 and "access-control-allow-origin" not in answer.headers
    assert ask(*requests[0], "http://site.example:1", host="site.example:1").status_code == 403
    for host in (f"127.0.0.1:{up.port}", "localhost:8000"):  # The second is a tunnel's.
        assert ask(*requests[0], f"http://{host}", host).json() == 3


def test_neither_other_accounts_nor_git_can_see_the_login_or_the_database(project, up):
    folder = up.login_file.parent
    secrets = [folder, up.login_file, *folder.glob("*.json"), *folder.parent.glob("prefect.db*")]
    assert len(secrets) == 6
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o700, 0o600}
    assert stat.S_IMODE(folder.parent.stat().st_mode) == 0o755

    password = up.login.partition(":")[2]
    assert len(password) > 40 and password not in up.output
    family = psutil.Process(up.process.pid).children(recursive=True)
    assert password not in str([process.cmdline() for process in family])
    added = project.command("git", "add", "--all", "--dry-run").stdout
    assert "prefect.db" in added and folder.name not in added
    inside = str(up.login_file.relative_to(project.root))
    assert Credentials(project.root).include(project.root, inside)


def test_the_pages_line_saves_a_notification_block_and_no_proxy_sees_it(project, up):
    (line,) = (text for _, text in blocks("docs/operations.md", "sh") if "SlackWebhook" in text)
    with other_server() as proxy:
        address = proxy.url.removesuffix("/api")
        variables = {"http_proxy": address, "no_proxy": "", "NO_PROXY": ""}
        ephemeral = {"PREFECT_SERVER_EPHEMERAL_ENABLED": "false"}
        project.command(*shlex.split(line), **variables, **ephemeral)
    assert not proxy.seen
    assert up.get("/block_types/slug/slack-webhook/block_documents/name/ml")["name"] == "ml"


def test_from_another_folder_the_address_is_enough(project, up, tmp_path):
    elsewhere = Project(tmp_path, project.environment | TEAM)
    assert "train/toy" in list_deployments(elsewhere, PREFECT_API_URL=up.url)


def test_another_server_never_gets_the_login_in_the_projects_folder(project, up):
    script = """if True:
        import contextlib, sys
        from prefect import get_client
        from prefect.settings import temporary_settings
        get_client(sync_client=True).hello()
        with temporary_settings({"api.url": sys.argv[1]}), contextlib.suppress(Exception):
            get_client(sync_client=True).hello()
    """
    with other_server() as other:
        list_deployments(project, PREFECT_API_URL=other.url, PREFECT_API_KEY="pnu_key")
        assert set(other.seen) == {"pnu_key"}
        other.seen.clear()
        # A deployed run's own code, which is started with the login.
        inherited = {"PREFECT_API_URL": up.url, "PREFECT_API_AUTH_STRING": up.login}
        project.command("python", "-c", script, other.url, **inherited)
        assert other.seen == [""]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("file", "text", "options"),
    [
        (".env", "PREFECT_API_URL={}\nPREFECT_API_AUTH_STRING=team:secret", ()),
        ("prefect.toml", "[api]\nurl = '{}'\nauth_string = 'team:secret'", ()),
        ("pyproject.toml", "[tool.prefect.api]\nurl = '{}'\nkey = 'team:secret'", ()),
        *(
            (
                "prefect home/profiles.toml",
                f"active = '{active}'\n[profiles.mine]\n[profiles.team]\n"
                "PREFECT_API_URL = '{}'\nPREFECT_API_KEY = 'team:secret'",
                options,
            )
            for active, options in [("team", ()), ("mine", ("-p", "team"))]
        ),
    ],
)
def test_settings_for_another_server_stand(project, up, file, text, options):
    with other_server() as other:
        (project.root / file).write_text(text.format(other.url))
        try:
            list_deployments(project, *options)
            if not options:
                assert f"{other.url} answered with 401" in doctor(project)
            assert "train/toy" in list_deployments(project, PREFECT_API_URL=up.url)
        finally:
            (project.root / file).unlink()
    assert set(other.seen) == {"team:secret"}


def doctor(project, **variables):
    return project.treadle("doctor", check=False, **variables).stdout


@pytest.mark.soak
def test_another_project_is_deployed_to_the_server_and_runs_there(project, up, tmp_path):
    url = up.url.replace("127.0.0.1", "localhost")
    second = Project.toy(tmp_path / "second", project.environment | {"PREFECT_API_URL": url})
    second.treadle("deploy")
    second.treadle("run")
    assert len(up.runs(deployment_id={"is_null_": True})) == 1
    watched = second.command("prefect", "deployment", "run", "train/second", "--watch")
    assert "Completed" in watched.stdout
    stranger = {"PREFECT_HOME": str(tmp_path / "another home")}
    assert "answered with 401" in doctor(second, **stranger)
    assert "answers at" in doctor(second, **stranger, PREFECT_API_AUTH_STRING=up.login)


@pytest.mark.soak
@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_the_next_server_on_the_port_never_gets_the_login(tmp_path, end):
    project = Project.toy(tmp_path / "toy", bare_environment(tmp_path / "home"))
    with Up(project) as up, (tmp_path / "worker.log").open("w") as log:
        worker = subprocess.Popen(
            [BIN / "treadle", "worker", "--pool", "gpu"],
            cwd=project.root,
            env=project.environment,
            stdout=log,
            stderr=log,
        )
        try:
            wait_for(lambda: up.post("/work_pools/gpu/workers/filter"), "the second worker")
            family = psutil.Process(up.process.pid).children(recursive=True)
            up.process.send_signal(end)
            up.process.wait()
            wait_until_gone(family)
            with other_server(up.port) as other:
                assert "No Prefect server is configured" in doctor(project)
                assert "answered with 401" in doctor(project, PREFECT_API_URL=up.url)
                list_deployments(project, PREFECT_API_URL=up.url)
            assert set(other.seen) == {""}

            with Up(project, up.port) as again:
                assert again.login == up.login
                assert len(list(up.login_file.parent.glob("*.json"))) == 1
                on_the_pool = {"model.args.tag": "back", "resources.pool": "gpu"}
                again.finish(again.start("train", project, overrides=on_the_pool))
        finally:
            kill_tree(worker)


@pytest.mark.soak
def test_a_users_own_login_is_used_and_a_configured_server_is_pointed_out(tmp_path):
    project = Project.toy(tmp_path / "toy", bare_environment(tmp_path / "home"))
    with other_server() as other:
        own = {"PREFECT_SERVER_API_AUTH_STRING": "me:mine", "PREFECT_API_URL": other.url}
        with Up(project, **own) as up:
            assert up.deployment("train", project) and "train/toy" in list_deployments(project)
            assert "me:mine" not in up.output and "your settings name another" in up.output
    assert not other.seen


@pytest.mark.soak
def test_servers_that_start_together_agree_on_one_login(tmp_path):
    script = (
        "from prefect.settings import Settings; from treadle_flows.scheduling import login\n"
        "print(login.for_server(Settings()))"
    )
    environment = bare_environment(tmp_path) | {"PREFECT_SERVER_API_AUTH_STRING": ""}

    def login(_):
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    with ThreadPoolExecutor(6) as pool:
        logins = set(pool.map(login, range(6)))
    assert logins == {(tmp_path / ".prefect/treadle-login/login").read_text()}
