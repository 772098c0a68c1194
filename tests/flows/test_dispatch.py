"""Stages on workers that share only the Prefect server and an S3 remote with their sender."""

import itertools
import json
import tarfile
from pathlib import Path

import pytest

from tests.flows.cluster import Project, wait_until_gone
from tests.support.processes import wait_for
from tests.support.s3 import SECRET_KEY
from treadle import checkpoint, storage
from treadle.version import __version__
from treadle_flows.runs.checkout import Checkout


@pytest.fixture(autouse=True)
def reach_s3(s3_url):
    pass


def test_with_no_worker_the_run_says_so_and_fails_at_its_deadline(cluster, toy):
    cluster.staff("cpu")
    run = cluster.finish(cluster.train(toy, "alone", devices=2, wait_seconds=2), "FAILED")
    assert "No worker is online in the pool gpu" in run["state"]["message"]
    assert "treadle worker --pool gpu" in run["state"]["message"]
    assert [child["state_type"] for child in cluster.children(run)] == ["CANCELLED"]


def test_another_project_of_the_same_name_is_refused_and_changes_nothing(cluster, toy, tmp_path):
    other = Project.toy(tmp_path / toy.name, cluster.environment)
    refusal = other.treadle("deploy", check=False)
    assert refusal.returncode == 1 and f"another project's, in {toy.root}" in refusal.stdout
    assert "another name" in refusal.stdout and "Traceback" not in refusal.stdout
    for flow in ("train", "nightly"):
        assert cluster.deployment(flow, toy)["parameters"]["project"] == str(toy.root)


def test_overrides_are_checked_first(cluster, toy):
    cluster.staff("cpu", "gpu-1")
    run = cluster.start("train", toy, overrides={"optimiser.lr": 1})
    assert "optimiser" in cluster.finish(run, "FAILED")["state"]["message"]
    assert cluster.tasks(run) == [] and "Traceback" not in cluster.logs(run)


def test_a_two_rank_fit_runs_on_the_pool_and_is_kept_as_an_experiment(cluster, toy):
    cluster.staff("cpu", "gpu-1")
    (toy.root / ".env").write_text(f"AWS_SECRET_ACCESS_KEY={SECRET_KEY}")
    toy.command("git", "add", ".env")
    status = toy.command("git", "status", "--porcelain").stdout
    run = cluster.finish(cluster.train(toy, "ranks", devices=2))

    (child,) = cluster.children(run)
    assert child["work_pool_name"] == "gpu" and child["state_type"] == "COMPLETED"
    assert child["deployment_id"] == cluster.deployment("fit", toy)["id"]
    starts = toy.notes("ranks", "start")
    assert sorted(note["rank"] for note in starts) == [0, 1]
    assert all(Path(note["folder"]).is_relative_to(cluster.folder / "gpu-1") for note in starts)
    assert toy.command("git", "status", "--porcelain").stdout == status
    assert storage.walk(Checkout(toy.root).store().locate("resume")) == []

    version = toy.version_of(run)
    assert SECRET_KEY not in json.dumps(child) + cluster.logs(run) + cluster.logs(child)
    with storage.reading(version["snapshot"]) as file, tarfile.open(fileobj=file) as archive:
        assert "toy.py" in archive.getnames() and ".env" not in archive.getnames()

    # Where a fit runs does not make it stale, and a cached one is not sent anywhere.
    again = cluster.finish(cluster.train(toy, "ranks", pool="gpu"))
    assert cluster.children(again) == [] and len(toy.notes("ranks", "start")) == 2

    assert version["experiment"] in toy.command("dvc", "exp", "show", "--csv").stdout
    toy.command("dvc", "gc", "--all-experiments", "--force")
    settings = (toy.root / "params.yaml").read_text()
    toy.command("dvc", "exp", "apply", version["experiment"])
    assert json.loads((toy.root / "reports/fit.json").read_text())["ranks"] == 2
    assert "up to date" in toy.command("dvc", "status").stdout
    assert toy.remote in (toy.root / ".dvc/config").read_text()  # Although never committed.
    (toy.root / "params.yaml").write_text(settings)


def test_a_request_that_the_worker_can_never_meet_fails_at_once(cluster, toy):
    cluster.staff("cpu", "gpu-1")
    run = cluster.finish(cluster.train(toy, "greedy", devices=3), "FAILED")
    assert "needs 3 devices, and this worker has 2" in run["state"]["message"]


def test_a_worker_with_another_version_names_both(cluster, toy):
    cluster.staff("cpu", "gpu-1")
    run = cluster.start("fit", toy, version="0.0.1", job={"of": "another form"})
    message = cluster.finish(run, "FAILED")["state"]["message"]
    assert "Treadle 0.0.1" in message and f"Treadle {__version__}" in message


def test_three_runs_never_share_a_device(cluster, toy):
    cluster.staff("cpu", "gpu-1")
    wanted = {"first": 1, "second": 1, "both": 2}
    toy.slow_down("first")
    toy.slow_down("second")
    runs = [cluster.train(toy, tag, devices=1, pool="gpu") for tag in ("first", "second")]
    wait_for(lambda: toy.notes("first", "slow") and toy.notes("second", "slow"), "both to train")
    runs.append(cluster.train(toy, "both", devices=2))
    wait_for(lambda: cluster.children(runs[2]), "the third to be sent")
    toy.speed_up("first")
    wait_for(lambda: toy.notes("first", "end"), "one device to be free")
    toy.speed_up("second")
    for run in runs:
        cluster.finish(run)

    uses = {tag: (toy.notes(tag, "start")[0], toy.notes(tag, "end")[-1]) for tag in wanted}
    devices = {tag: set(start["devices"].split(",")) for tag, (start, _) in uses.items()}
    assert {tag: len(held) for tag, held in devices.items()} == wanted
    for one, other in itertools.combinations(wanted, 2):
        begun = max(uses[one][0]["time"], uses[other][0]["time"])
        ended = min(uses[one][1]["time"], uses[other][1]["time"])
        assert ended < begun or not devices[one] & devices[other]
    assert len({toy.version_of(run)["version"] for run in runs}) == 3


def test_cancelling_saves_and_leaves_no_process(cluster, toy):
    cluster.staff("cpu", "gpu-1")
    toy.slow_down("cancelled")
    run = cluster.train(toy, "cancelled", devices=2)
    wait_for(lambda: len(toy.notes("cancelled", "slow")) > 4, "the second epoch")
    family = cluster.processes("cpu") + cluster.processes("gpu-1")
    cluster.set_state(run, "CANCELLING")
    cluster.finish(run, "CANCELLED")
    cluster.finish(cluster.children(run)[0], "CANCELLED")
    wait_until_gone(family)

    mirror = Checkout(toy.root).store().locate("resume")
    (last,) = [entry.name for entry in storage.walk(mirror) if entry.name.endswith("last.ckpt")]
    saved = checkpoint.load(f"{mirror}/{last}")
    assert saved["global_step"] == toy.notes("cancelled", "slow")[-1]["step"] + 1


def test_a_two_node_fit_runs_on_two_workers(cluster, toy):
    cluster.staff("cpu", "gpu-1", "gpu-2")
    run = cluster.finish(cluster.train(toy, "nodes", nodes=2))
    assert [child["state_type"] for child in cluster.children(run)] == ["COMPLETED"] * 2
    starts = toy.notes("nodes", "start")
    assert {(note["rank"], note["ranks"]) for note in starts} == {(0, 2), (1, 2)}
    workers = {Path(note["folder"]).relative_to(cluster.folder).parts[0] for note in starts}
    assert workers == {"gpu-1", "gpu-2"}


@pytest.mark.soak
def test_evaluation_goes_to_a_named_pool_too(cluster, toy):
    cluster.staff("cpu", "other")
    wait_for(lambda: "started" in (cluster.folder / "other.log").read_text(), "the new pool")
    run = cluster.finish(cluster.train(toy, "named", pool="other", evaluate_on_pool=True))
    sent = [(c["parameters"]["job"]["stage"], c["work_pool_name"]) for c in cluster.children(run)]
    assert sent == [("fit", "other"), ("validate", "other"), ("test", "other")]
    assert Path(toy.notes("named", "test")[0]["folder"]).is_relative_to(cluster.folder / "other")


@pytest.mark.soak
def test_a_fault_in_the_model_reaches_the_sender_and_is_not_tried_again(cluster, toy):
    cluster.staff("cpu", "gpu-1")
    run = cluster.start("train", toy, overrides={"model.args.fail": True, "resources.devices": 2})
    assert "The toy was told to fail" in cluster.finish(run, "FAILED")["state"]["message"]
    assert len(cluster.children(run)) == 1
