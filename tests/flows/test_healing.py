"""Kills and outages in mid-fit. Each run must end with the weights of an undisturbed one."""

import shutil
import time
from pathlib import Path

import psutil
import pytest

from tests.flows.cluster import Inbox, Project, wait_until_gone
from tests.support.processes import wait_for
from treadle import storage
from treadle_flows.promotion.registry import sha256
from treadle_flows.runs.checkout import Checkout
from treadle_tasks import layout, params


@pytest.fixture(autouse=True)
def reach_s3(s3_url):
    pass


def undisturbed(toy, tag, folder, devices=1):
    """The hash of the same fit's model, made by DVC alone."""
    shutil.copytree(toy.root, folder / "copy", ignore=shutil.ignore_patterns("runs", ".treadle"))
    params.write_overrides(folder / "copy", {"model.args.tag": tag, "resources.devices": devices})
    copy = Project(folder / "copy", toy.environment | {"TOY_CONTROL": str(folder)})
    copy.command("dvc", "repro", "prepare_data", "setup")
    copy.treadle("stage", "fit")
    return sha256(copy.root / layout.MODEL)


def reach_mid_fit(cluster, toy, tag, **resources):
    mirrored = Checkout(toy.root).store().locate("resume")
    storage.remove_tree(mirrored)
    toy.slow_down(tag)
    run = cluster.train(toy, tag, **resources)
    wait_for(lambda: toy.notes(tag, "slow"), "the second epoch")
    wait_for(lambda: any("manifest" in e.name for e in storage.walk(mirrored)), "the mirror")
    return run


def worker_of(cluster, note):
    return Path(note["folder"]).relative_to(cluster.folder).parts[0]


def test_a_killed_worker_is_replaced_and_the_fit_resumes(cluster, toy, tmp_path):
    cluster.staff("cpu", "gpu-1")
    run = reach_mid_fit(cluster, toy, "replaced", devices=2)
    cluster.staff("cpu", "gpu-2")
    toy.speed_up("replaced")
    expected = undisturbed(toy, "replaced", tmp_path, devices=2)
    cluster.finish(run)
    assert [child["state_type"] for child in cluster.children(run)] == ["CRASHED", "COMPLETED"]
    resumed = toy.notes("replaced", "start")[-1]
    assert worker_of(cluster, resumed) == "gpu-2" and resumed["step"] >= 200
    assert toy.version_of(run)["model_sha256"] == expected


@pytest.mark.soak
def test_a_killed_flow_leaves_no_orphan_and_is_resubmitted(cluster, toy):
    cluster.staff("cpu", "gpu-2")
    run = reach_mid_fit(cluster, toy, "orphan", pool="gpu")
    family = cluster.processes("cpu") + cluster.processes("gpu-2")
    psutil.Process(int(cluster.read(run)["infrastructure_pid"])).kill()
    cluster.finish(run, "CRASHED")
    wait_until_gone(family)
    toy.speed_up("orphan")
    second = cluster.finish(cluster.successor(run))
    assert toy.notes("orphan", "start")[-1]["step"] >= 200
    assert toy.version_of(second)["parameters"]["model"]["args"] == {"tag": "orphan"}


def test_a_restart_of_the_server_and_an_s3_outage_cost_no_training(cluster, toy, gateway, tmp_path):
    cluster.staff("cpu", "gpu-2")
    run = reach_mid_fit(cluster, toy, "outage", pool="gpu")
    cluster.kill_server()
    gateway.cut()
    try:
        toy.speed_up("outage")
        wait_for(lambda: toy.notes("outage", "end"), "training to go on regardless")
        expected = undisturbed(toy, "outage", tmp_path)
    finally:
        cluster.start_server()
        gateway.restore()
    cluster.finish(run)
    assert len(toy.notes("outage", "start")) == 1
    assert toy.version_of(run)["model_sha256"] == expected


@pytest.mark.soak
def test_a_worker_that_is_told_to_stop_has_its_fit_save(cluster, toy):
    cluster.staff("cpu")
    run = reach_mid_fit(cluster, toy, "stopped")
    worker = cluster.workers.pop("cpu")
    worker.terminate()
    assert worker.wait(120) == 0 and cluster.read(run)["state_type"] == "CRASHED"
    last_step = toy.notes("stopped", "slow")[-1]["step"]
    toy.speed_up("stopped")
    cluster.staff("cpu")
    cluster.finish(cluster.successor(run))
    assert toy.notes("stopped", "start")[-1]["step"] == last_step + 1


@pytest.mark.soak
def test_outages_longer_than_the_silence_allowed_cost_no_training(cluster, toy, gateway):
    cluster.staff("cpu", "gpu-2")
    run = reach_mid_fit(cluster, toy, "long", pool="gpu")
    cluster.kill_server()
    gateway.cut()
    time.sleep(60)
    cluster.start_server()
    gateway.restore()
    time.sleep(15)
    toy.speed_up("long")
    cluster.finish(run)
    assert len(toy.notes("long", "start")) == 1 and len(cluster.children(run)) == 1


@pytest.mark.soak
def test_a_run_that_the_server_has_lost_track_of_is_crashed_too(cluster, toy):
    cluster.staff()
    run = cluster.train(toy, "forgotten")
    cluster.set_state(run, "RUNNING")  # With no process, so no beat has ever been sent.
    cluster.staff("cpu")
    cluster.finish(run, "CRASHED")
    cluster.finish(cluster.successor(run))


@pytest.mark.soak
@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_a_two_node_fit_survives_the_loss_of_a_node(cluster, toy, tmp_path, strategy):
    params.write_overrides(toy.root, {"trainer.strategy": strategy})
    cluster.staff("cpu", "gpu-2", "gpu-3")
    run = reach_mid_fit(cluster, toy, strategy, nodes=2)
    lost = next(worker_of(cluster, n) for n in toy.notes(strategy, "start") if n["rank"] == 0)
    cluster.staff(*{"cpu", "gpu-2", "gpu-3", "gpu-4"} - {lost})
    toy.speed_up(strategy)
    expected = undisturbed(toy, strategy, tmp_path, devices=2)
    cluster.finish(run)
    assert all(note["step"] >= 200 for note in toy.notes(strategy, "start")[2:])
    assert toy.version_of(run)["model_sha256"] == expected


@pytest.mark.soak
def test_resubmission_is_bounded_and_the_last_crash_is_reported(cluster, toy):
    inbox = Inbox(cluster, "crashes")
    params.write_overrides(toy.root, {"promotion.notify": inbox.block})
    cluster.staff("cpu")
    toy.slow_down("doomed")
    run = cluster.train(toy, "doomed")
    for attempt in range(1, 5):
        wait_for(lambda run=run: cluster.read(run)["state_type"] == "RUNNING", "the attempt")
        victim = int(cluster.read(run)["infrastructure_pid"])
        if attempt == 1:  # The stage alone, as when memory runs out.
            victim = wait_for(lambda: toy.notes("doomed", "slow"), "the second epoch")[0]["pid"]
        psutil.Process(victim).kill()
        cluster.finish(run, "CRASHED")
        if attempt < 4:
            run = cluster.successor(run)
    wait_for(lambda: "crash-handled" in cluster.read(run)["tags"], "the worker to give up")
    inbox.close()
    assert ["crashed 4 times" in message["body"] for message in inbox.messages] == [True]
    assert cluster.runs(idempotency_key={"any_": [f"after-{run['id']}"]}) == []
