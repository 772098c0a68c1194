import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from treadle_flows.scheduling import devices
from treadle_flows.scheduling.dispatch import choose_pool
from treadle_flows.scheduling.worker import admit
from treadle_tasks.params import Resources


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Handing out GPUs needs only their names."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return devices.visible()


def test_no_two_claims_hold_one_gpu(gpus):
    in_use, guard = set(), threading.Lock()

    def work(count):
        with gpus.claim(count) as claim:
            mine = set(claim.environment["CUDA_VISIBLE_DEVICES"].split(","))
            with guard:
                assert len(mine) == count and mine <= {"3", "5"} - in_use
                in_use.update(mine)
            time.sleep(0.05)
            with guard:
                in_use.difference_update(mine)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, [1, 1, 2, 1, 2, 1]))


def test_a_killed_run_frees_its_gpus(gpus):
    script = (
        "import sys; from treadle_flows.scheduling import devices\n"
        "with devices.visible().claim(2): sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"Took GPU 3,5.\n"
        killed = threading.Event()
        threading.Timer(0.5, lambda: (killed.set(), holder.kill())).start()
        with gpus.claim(2):
            assert killed.is_set()


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_without_gpus_only_cpu_runs_can_be_met(monkeypatch, hidden):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    monkeypatch.setenv("TREADLE_CPU_SLOTS", "3")
    devices.visible().check("cpu", 3)
    with pytest.raises(devices.UnmeetableError, match="sees none"):
        devices.visible().check("gpu", 1)


def test_a_worker_takes_stages_in_order_and_one_node_of_each_job():
    def run(name, count):
        return SimpleNamespace(id=uuid.uuid4(), parameters={"job": {"id": name, "devices": count}})

    first, peer, large, small, huge = map(run, "aabcd", [1, 1, 2, 1, 9])
    flow, taken = SimpleNamespace(id=uuid.uuid4(), parameters={}), {}
    assert admit([first, peer, large, small, huge, flow], taken, 2) == [first, huge, flow]
    assert admit([peer, large, small], taken, 2) == []
    assert admit([large, small], {}, 2) == [large]


@pytest.mark.parametrize(
    ("resources", "stage", "pool"),
    [
        ({}, "fit", None),
        ({"accelerator": "gpu"}, "fit", "gpu"),
        ({"accelerator": "cpu", "devices": 2}, "fit", "gpu"),
        ({"nodes": 2}, "fit", "gpu"),
        ({"devices": 2, "pool": "local"}, "fit", None),
        ({"pool": "big"}, "fit", "big"),
        ({"pool": "big"}, "test", None),
        ({"pool": "big", "evaluate_on_pool": True}, "test", "big"),
        ({"pool": "big", "evaluate_on_pool": True}, "setup", None),
    ],
)
def test_where_a_stage_goes(resources, stage, pool):
    assert choose_pool(Resources(**resources), stage, lambda: "gpu") == pool
