"""Nights against a real server, worker and S3 server, with the source on S3 as well."""

import datetime
import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.flows.cluster import Inbox, Project
from tests.support.disk import small_disk
from tests.support.processes import wait_for
from treadle import storage
from treadle_flows.promotion.housekeeping import open_registry
from treadle_flows.promotion.recording import samples_of
from treadle_flows.runs.checkout import Checkout
from treadle_tasks import layout, params
from treadle_tasks.data.made_files import sha256


def day(number, rows=400):
    generator = np.random.default_rng(number)
    table = pd.DataFrame(generator.normal(size=(rows, 3)).round(4), columns=["a", "b", "c"])
    return table.assign(kind=np.where(table.a + table.b > 0, "up", "down"))


def upload(source, name, table):
    storage.write_bytes(storage.join(source, f"{name}.csv"), table.to_csv(index=False).encode())


def new_project(cluster, name, source, remote=None, **promotion):
    upload(source, "monday", day(1))
    settings = {"trainer.max_epochs": 12, "model.members": 2, "resources.accelerator": "cpu"}
    settings |= {f"promotion.{key}": value for key, value in promotion.items()}
    options = {"recipe": "table", "data": source, "target": "kind"}
    project = Project.create(cluster.folder / name, cluster.environment, settings, **options)
    if remote:
        project.use_remote(remote)
    return project


def statuses(project):
    return [model["status"] for model in project.models()]


def test_a_week(cluster, s3_url, tmp_path):
    cluster.staff("cpu")
    source, inbox = f"{s3_url}/source", Inbox(cluster, "week")
    week = new_project(cluster, "week", source, f"{s3_url}/remote", floor=0.8, notify=inbox.block)
    week.command("git", "commit", "-qam", "Set up")
    week.treadle("deploy")
    deployment = cluster.deployment("nightly", week)
    (schedule,) = [one["schedule"] for one in deployment["schedules"]]
    assert (schedule["cron"], schedule["timezone"]) == ("0 2 * * *", "UTC")
    cluster.post(f"/deployments/{deployment['id']}/pause_deployment")  # It may be 02:00 now.

    def night(name, kind="COMPLETED", run=None):
        run = cluster.finish(run or cluster.start("nightly", week), kind)
        assert run["state_name"] == name, run["state"]["message"]
        return run["state"]["message"], cluster.artifacts(run)["week-nightly"]

    night("Promoted")
    assert statuses(week) == ["champion"]

    night("Unchanged")
    assert statuses(week) == ["champion"]

    upload(source, "wednesday", day(2))
    _, page = night("Promoted")
    assert statuses(week) == ["past champion", "champion"]
    assert "the part that it was judged on" in page and "report.html" in page
    assert [model["rows"] for model in week.models()] == [400, 800]
    assert inbox.messages == []

    spoiled = day(3, rows=3000)
    upload(source, "thursday", spoiled.assign(kind=spoiled.kind.map({"up": "down", "down": "up"})))
    params.write_overrides(week.root, {"promotion.floor": 0.5})
    reason, page = night("Refused")
    assert statuses(week) == ["past champion", "champion", "refused"]
    assert "drift or bad labels" in reason and "treadle promote 3" in reason
    assert inbox.messages.pop() == {"subject": "week: Refused", "body": reason}
    report = Path(week.treadle("models", "--report", 3).stdout.strip()).read_text()
    assert "drift or bad labels" in report

    storage.remove(f"{source}/thursday.csv")
    for number, name in enumerate(["monday", "wednesday"], start=1):
        upload(source, name, day(number).drop(columns="c"))
    reason, page = night("Failed", "FAILED")
    assert "the column 'c' is gone" in reason and "is gone" in page
    assert reason in inbox.messages.pop()["body"]
    assert statuses(week) == ["past champion", "champion", "refused"]

    for number, name in enumerate(["monday", "wednesday", "unused", "saturday"], start=1):
        upload(source, name, day(number))
    params.write_overrides(week.root, {"trainer.max_epochs": 150, "trainer.batch_size": 32})
    killed = cluster.start("nightly", week)
    mirrored = Checkout(week.root).store().locate("resume")
    wait_for(lambda: any("manifest" in e.name for e in storage.walk(mirrored)), "resume state")
    cluster.kill_worker("cpu")
    cluster.staff("cpu-2")
    cluster.finish(killed, "CRASHED")
    second = cluster.successor(killed)
    night("Promoted", run=second)
    assert re.search(r"Resuming from step [1-9]", cluster.logs(second))
    assert statuses(week) == ["past champion", "past champion", "refused", "champion"]

    assert "Version 2 is now the champion" in week.treadle("promote", 2).stdout
    night("Unchanged")
    assert statuses(week) == ["past champion", "champion", "refused", "past champion"]
    assert inbox.messages == []
    inbox.close()

    models = open_registry(Checkout(week.root))
    samples = [samples_of(models, version) for version in models.versions()]
    judged = np.concatenate([one.judged for one in samples])
    assert len(judged) > 500
    assert not np.isin(judged, np.concatenate([one.seen for one in samples])).any()

    # An old version, trained again in a fresh clone, although the source has changed since.
    week.command("git", "clone", "-q", ".", tmp_path / "clone")
    clone = Project(tmp_path / "clone", week.environment)
    clone.treadle("models", "--fetch", 2)
    clone.command("dvc", "exp", "apply", "version-2")
    assert "up to date" in clone.command("dvc", "status", "test").stdout
    (clone.root / layout.MODEL).unlink()
    clone.command("dvc", "repro", "--force", "--single-item", "fit")
    assert sha256(clone.root / layout.MODEL) == models.version(2).model_sha256


def test_the_schedule_fires_and_five_missed_ticks_give_one_training(cluster, s3_url, tmp_path):
    cluster.staff()
    ticks = new_project(cluster, "ticks", str(tmp_path / "source"))
    text = (ticks.root / "prefect.yaml").read_text()
    (ticks.root / "prefect.yaml").write_text(text.replace('cron: "0 2 * * *"', "interval: 1"))
    ticks.treadle("deploy")
    deployment = cluster.deployment("nightly", ticks)["id"]

    def due():
        now = datetime.datetime.now(datetime.UTC).isoformat()
        ours = {"any_": [deployment]}
        return cluster.runs(deployment_id=ours, expected_start_time={"before_": now})

    wait_for(lambda: len(due()) >= 5, "five ticks to pass")
    # With its schedule turned off, the deployment keeps the runs that it has missed.
    (ticks.root / "prefect.yaml").write_text(text.replace("timezone: UTC", "active: false"))
    ticks.treadle("deploy")
    by_hand = cluster.start("nightly", ticks)
    missed = [run for run in due() if run["auto_scheduled"]]
    cluster.staff("cpu")

    ended = [cluster.finish(run) for run in [*missed, by_hand]]
    names = [run["state_name"] for run in ended]
    assert len(missed) >= 5
    assert names == ["Promoted", *["Skipped"] * (len(missed) - 1), "Unchanged"]
    assert ended[0]["end_time"] < ended[-1]["start_time"]
    assert statuses(ticks) == ["champion"]
    cluster.delete(f"/deployments/{deployment}")

    # The project had no remote so far; its registry moves to the one that it gets.
    ticks.use_remote(f"{s3_url}/remote")
    assert statuses(ticks) == ["champion"] and not (ticks.root / ".treadle/store").exists()
    assert storage.exists(Checkout(ticks.root).store().locate("registry/versions/000001.json"))
    assert storage.exists(f"{s3_url}/remote/files/md5")


@pytest.mark.soak
def test_a_warm_start_is_a_recorded_input_and_does_not_retrain_by_itself(cluster, tmp_path):
    cluster.staff("cpu")
    source = str(tmp_path / "source")
    warm = new_project(cluster, "warm", source, tmp_path / "remote", warm_start=True, max_drop=0.2)
    warm.treadle("deploy")
    cluster.post(f"/deployments/{cluster.deployment('nightly', warm)['id']}/pause_deployment")
    cluster.finish(cluster.start("nightly", warm))
    upload(source, "tuesday", day(2, rows=100).assign(c=lambda table: table.c + 4))
    run = cluster.finish(cluster.start("nightly", warm))
    assert "Starting from the weights in models/version-1.ckpt" in cluster.logs(run)
    assert "c: the mean went from" in cluster.artifacts(run)["warm-nightly"]
    version = warm.version_of(run)
    assert version["started_from"] == 1 and version["champion"]
    assert cluster.finish(cluster.start("nightly", warm))["state_name"] == "Unchanged"

    warm.treadle("models", "--fetch", 2)
    warm.command("dvc", "exp", "apply", "version-2")
    assert "models/version-1.ckpt" in (warm.root / "dvc.lock").read_text()
    assert json.loads(warm.command("dvc", "status", "--json").stdout) == {}
    output = warm.treadle("predict", source, "--output", tmp_path / "out.csv", "--model", 1).stdout
    assert "version 1" in output and len(pd.read_csv(tmp_path / "out.csv")) == 500


@pytest.mark.soak
def test_a_disk_that_fills_at_any_point_of_a_night_loses_nothing(cluster, tmp_path):
    source = str(tmp_path / "source")
    full = new_project(cluster, "full", source, max_drop=0.2)
    full.command("git", "commit", "-qam", "Set up")
    full.treadle("deploy")
    cluster.post(f"/deployments/{cluster.deployment('nightly', full)['id']}/pause_deployment")
    with small_disk(full.root) as disk:
        full.entry = disk.entry
        cluster.staff("cpu-full", entry=disk.entry)
        cluster.finish(cluster.start("nightly", full))
        upload(source, "tuesday", day(2))

        def night(kilobytes):
            disk.leave_free(kilobytes << 10)
            run = cluster.finish(cluster.start("nightly", full), ("FAILED", "COMPLETED"))
            if run["state_type"] == "FAILED":
                assert re.search("No space left on device.*dvc gc", run["state"]["message"], re.S)
                assert statuses(full)[0] == "champion"
            return run

        assert {night(kilobytes)["state_name"] for kilobytes in (0, 60, 1000)} == {"Failed"}
        # Training needs the most room. With its result cached, the later steps run out in turn.
        disk.make_room()
        cluster.finish(cluster.start("train", full))
        nights = (night(round(80 * 1.7**step)) for step in range(10))
        run = next(one for one in nights if one["state_name"] != "Failed")
        assert run["state_name"] == "Promoted"
        cluster.staff()

        # Nothing half written was taken for whole: the cache gives what training anew gives.
        disk.make_room()
        full.treadle("predict", source, "--output", tmp_path / "out.csv", "--model", 1)
        full.command("git", "fsck", "--strict")
        for path in disk.from_outside.glob(".dvc/cache/files/md5/*/*"):
            assert hashlib.md5(path.read_bytes()).hexdigest() == path.parent.name + path.stem
        full.command("dvc", "repro", "--force")
        assert sha256(disk.from_outside / layout.MODEL) == full.version_of(run)["model_sha256"]


@pytest.mark.soak
def test_with_a_users_own_module_the_logged_metric_decides(cluster, toy):
    cluster.staff("cpu")
    assert cluster.finish(cluster.start("nightly", toy))["state_name"] == "Promoted"
    params.write_overrides(toy.root, {"trainer.max_epochs": 1})
    run = cluster.finish(cluster.start("nightly", toy))
    assert run["state_name"] == "Refused" and "own test run" in run["state"]["message"]
