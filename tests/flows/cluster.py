"""A real Prefect server with real workers, and projects that are driven from the command line."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil

from tests.support.processes import is_alive, kill_tree, wait_for
from treadle_flows.deployments import prefect_yaml
from treadle_flows.ports import free_ports
from treadle_tasks import params, project

LOGIN = "tests:of the cluster"
BIN = Path(sys.executable).parent
ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Tests"), ("EMAIL", "tests@localhost"))
}


def bare_environment(home):
    """No activated environment, git identity, Prefect profile or credentials."""
    home.mkdir(parents=True, exist_ok=True)
    ours = ("PREFECT_", "AWS_", "GIT_", "DVC_", "TREADLE_", "XDG_", "VIRTUAL_ENV", "PYTEST_")
    path = [one for one in os.environ["PATH"].split(os.pathsep) if Path(one) != BIN]
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "PATH": os.pathsep.join(path),
        "HOME": str(home),
        "TOY_CONTROL": str(home),
        "DVC_SITE_CACHE_DIR": str(home / "dvc"),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "DO_NOT_TRACK": "1",
        "DVC_NO_ANALYTICS": "1",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    }


class Project:
    entry = ()
    """What commands start with, to run where the project is."""

    def __init__(self, root, environment):
        self.root, self.name, self.environment = root, root.name, environment
        self.control = Path(environment["TOY_CONTROL"])

    @classmethod
    def create(cls, root, environment, settings=None, **options):
        project.create(root, prefect_yaml(root.name), **options)
        params.write_overrides(root, settings or {})
        return cls(root, environment)

    @classmethod
    def toy(cls, root, environment):
        """Its module is untracked and its parameters uncommitted, as in the middle of work."""
        settings = {
            "data.source": None,
            "data.datamodule": "toy.Data",
            "model.module": "toy.Model",
            "model.args": {},
            "trainer.max_epochs": 3,
            "trainer.batch_size": 8,
            "resources.accelerator": "cpu",
        }
        made = cls.create(root, environment, settings, recipe="custom")
        shutil.copy(Path(__file__).parent / "toy/toy.py", root)
        project.refresh(root)
        return made

    def command(self, program, *arguments, check=True, **variables):
        """The finished command, with both of its outputs in `stdout`."""
        executable = program if program == "git" else BIN / program
        if program == "dvc":  # It calls `treadle` by name.
            variables["PATH"] = f"{BIN}{os.pathsep}{self.environment['PATH']}"
        if "apply" in arguments or "commit" in arguments:
            variables |= IDENTITY
        done = subprocess.run(
            [*self.entry, executable, *map(str, arguments)],
            cwd=self.root,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0 or not check, done.stdout
        return done

    def treadle(self, *arguments, **options):
        return self.command("treadle", *arguments, **options)

    def use_remote(self, url):
        with (self.root / ".dvc/config").open("a") as config:
            config.write(f"    remote = store\n['remote \"store\"']\n    url = {url}\n")

    def models(self):
        output = self.treadle("models", "--json").stdout
        return json.loads(output[output.index("[") :])

    def version_of(self, run):
        return next(model for model in self.models() if model["flow_run"] == run["id"])

    def notes(self, tag, event):
        """What the toy has noted."""
        path = self.control / "notes"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [n for n in map(json.loads, lines) if (n["tag"], n["event"]) == (tag, event)]

    def slow_down(self, tag):
        (self.control / f"slow-{tag}").touch()

    def speed_up(self, tag):
        (self.control / f"slow-{tag}").unlink()


class Api:
    def __init__(self, url, login=LOGIN):
        self.url = url
        auth = tuple(login.split(":", 1))
        self._http = httpx.Client(base_url=url, auth=auth, timeout=60, trust_env=False)

    def is_up(self):
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False

    def get(self, path):
        return self._request("GET", path)

    def post(self, path, **body):
        return self._request("POST", path, body)

    def delete(self, path):
        self._request("DELETE", path)

    def _request(self, method, path, body=None):
        def answer():
            # The server says 503 while SQLite is busy, and may drop an idle connection.
            with contextlib.suppress(httpx.TransportError):
                response = self._http.request(method, path, json=body)
                return response.status_code != 503 and response

        response = wait_for(answer, "the server to answer").raise_for_status()
        return response.json() if response.content else None

    def deployment(self, flow, project):
        return self.get(f"/deployments/name/{flow}/{project.name}")

    def start(self, flow, project, **parameters):
        deployment = self.deployment(flow, project)["id"]
        path = f"/deployments/{deployment}/create_flow_run"
        return self.post(path, parameters=parameters, state={"type": "SCHEDULED"})

    def train(self, project, tag, **resources):
        overrides = {f"resources.{name}": value for name, value in resources.items()}
        return self.start("train", project, overrides={"model.args.tag": tag, **overrides})

    def read(self, run):
        return self.get(f"/flow_runs/{run['id']}")

    def finish(self, run, expected="COMPLETED"):
        def has_ended():
            now = self.read(run)
            if now["state_type"] == "CRASHED" and expected != "CRASHED":
                # A run that was only cut off from the server takes its crash back.
                return "crash-handled" in now["tags"] and now
            return now["state_type"] in ENDED and now

        ended = wait_for(has_ended, "the run to end", 400, 0.5)
        assert ended["state_type"] in expected, f"{ended['state']}\n{self.logs(run)}"
        return ended

    def set_state(self, run, kind, **state):
        return self.post(f"/flow_runs/{run['id']}/set_state", state={"type": kind, **state})

    def runs(self, **filters):
        return self.post("/flow_runs/filter", flow_runs=filters, sort="EXPECTED_START_TIME_ASC")

    def children(self, run):
        return self.runs(parent_flow_run_id={"any_": [run["id"]]})

    def successor(self, run):
        key = {"any_": [f"after-{run['id']}"]}
        return wait_for(lambda: self.runs(idempotency_key=key), "a resubmission", interval=0.5)[0]

    def tasks(self, run):
        return self.post("/task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})

    def artifacts(self, run):
        found = self.post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}})
        return {artifact["key"]: artifact["data"] for artifact in found}

    def logs(self, run):
        lines, where = [], {"flow_run_id": {"any_": [run["id"]]}}
        while page := self.post("/logs/filter", logs=where, offset=len(lines), limit=200):
            lines += [log["message"] for log in page]
        return "\n".join(lines)

    def wait_for_log(self, run, text):
        wait_for(lambda: text in self.logs(run), f"{text!r} in the logs", 60, 0.5)


class Up(Api):
    """`treadle up` in a project, until the end of a `with` block."""

    def __init__(self, project, port=None, **variables):
        self.port = port or free_ports(1)[0]
        self.log = project.control / f"up-{self.port}.log"
        environment = project.environment | variables
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [BIN / "treadle", "up", "--port", str(self.port)],
                cwd=project.root,
                env=environment,
                stdout=output,
                stderr=output,
            )
        try:
            wait_for(lambda: "started" in self.output or self.process.poll(), "the worker")
            assert self.process.poll() is None, self.output
            hint = re.search("`cat (.*)` prints", self.output)
            self.login_file = hint and Path(*shlex.split(hint[1]))
            own = environment.get("PREFECT_SERVER_API_AUTH_STRING")
            self.login = own or self.login_file.read_text().strip()
        except BaseException:
            kill_tree(self.process)
            raise
        super().__init__(f"http://127.0.0.1:{self.port}/api", self.login)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_tree(self.process)

    @property
    def output(self):
        return self.log.read_text()


class Cluster(Api):
    """The server that `treadle up` starts, with quicker housekeeping, and separate workers."""

    def __init__(self, folder, variables):
        self.folder = folder
        (self._port,) = free_ports(1)
        super().__init__(f"http://127.0.0.1:{self._port}/api")
        self.environment = bare_environment(folder / "home") | {
            **variables,
            "PREFECT_API_URL": self.url,
            "PREFECT_API_AUTH_STRING": LOGIN,
            "PREFECT_SERVER_API_AUTH_STRING": LOGIN,
            "PREFECT_SERVER_UI_ENABLED": "false",
            "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT2S",
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5",
            "PREFECT_SERVER_SERVICES_FOREMAN_LOOP_SECONDS": "5",
            "TREADLE_SILENCE_SECONDS": "20",
            "TREADLE_CPU_SLOTS": "2",
        }
        self.workers = {}

    def start_server(self):
        script = (
            "import signal; from treadle_flows.scheduling.server import Server\n"
            f"with Server({self._port}): signal.pause()"
        )
        command = [Path(sys.executable).name, "-c", script]
        self._server = self._spawn("server", command)
        wait_for(self.is_up, "the Prefect server")

    def kill_server(self):
        kill_tree(self._server)

    def staff(self, *names, entry=()):
        """Have just these workers, each in a folder of its own. `gpu-2` serves the pool gpu."""
        for name in set(self.workers) - set(names):
            self.kill_worker(name)
        for name in set(names) - set(self.workers):
            command = ["treadle", "worker", "--pool", name.partition("-")[0]]
            self.workers[name] = self._spawn(name, command, entry)

    def kill_worker(self, name):
        kill_tree(self.workers.pop(name))

    def processes(self, name):
        return psutil.Process(self.workers[name].pid).children(recursive=True)

    def stop(self):
        self.staff()
        self.kill_server()

    def _spawn(self, name, command, entry=()):
        (self.folder / name).mkdir(exist_ok=True)
        with (self.folder / f"{name}.log").open("a") as log:
            return subprocess.Popen(
                [*entry, BIN / command[0], *command[1:]],
                cwd=self.folder / name,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )


class Inbox:
    """Receives what a notification block sends."""

    def __init__(self, api, name):
        self.messages = messages = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        kind = api.get("/block_types/slug/custom-webhook")["id"]
        schemas = api.post(
            "/block_schemas/filter", block_schemas={"block_type_id": {"any_": [kind]}}
        )
        data = {
            "name": name,
            "url": f"http://127.0.0.1:{self._server.server_port}/",
            "json_data": {"subject": "{{subject}}", "body": "{{body}}"},
        }
        ids = {"block_type_id": kind, "block_schema_id": schemas[0]["id"]}
        api.post("/block_documents/", name=name, data=data, **ids)
        self.block = f"custom-webhook/{name}"

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def wait_until_gone(processes):
    wait_for(lambda: not any(map(is_alive, processes)), "every process to end", 90)
