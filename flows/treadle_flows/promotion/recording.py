"""From a deployed run to a version in the registry."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import ConfigurationError
from treadle.version import __version__
from treadle_flows import artifacts
from treadle_flows.promotion import housekeeping, registry, sealed
from treadle_flows.promotion.registry import Registry, Version
from treadle_flows.promotion.samples import Samples
from treadle_flows.runs.checkout import Checkout
from treadle_flows.runs.deployed import DeployedRun, deployed_run
from treadle_flows.scheduling.api import this_run
from treadle_flows.scheduling.recovery import origin
from treadle_tasks import inspection, layout, params
from treadle_tasks.data.made_files import sha256
from treadle_tasks.orchestration.stage_tasks import log


@contextmanager
def open_run(root: Path, overrides: Mapping[str, Any]) -> Iterator[tuple[DeployedRun, Registry]]:
    """A deployed run of the project at `root`. The store is pruned when it has gone well."""
    if not root.is_dir():
        raise ConfigurationError(
            f"This worker has no folder {root}. Serve this pool from a machine that has the "
            "project, or run `treadle deploy` where the project now is."
        )
    if is_first_attempt():
        params.load(root, overrides)  # Before anything is copied or waited for.
    checkout = Checkout(root)
    models = housekeeping.open_registry(checkout, patient=True)
    with deployed_run(checkout, models.store, overrides) as run:
        _take_latest_pin(run, models)
        yield run, models
    for number in housekeeping.prune(models, run.params.promotion.keep):
        log(f"Pruned the files of version {number}, which was refused.")


def is_first_attempt() -> bool:
    """Whether the present run is not a resubmission or a retry."""
    return origin(this_run()) == str(this_run().id) and this_run().run_count <= 1


def earlier_attempt(run: DeployedRun, models: Registry, inputs: str) -> Version | None:
    """The version that this run registered before it crashed, if it got so far."""
    if is_first_attempt():
        return None
    ours = (one for one in reversed(models.versions()) if (one.run, one.inputs) == (run.id, inputs))
    return next(ours, None)


def record(
    run: DeployedRun, models: Registry, flow: str, inputs: str, start: Version | None = None
) -> Version:
    """Keep a finished run as an experiment, a version and an artifact."""
    artifacts.publish_metrics(run.checkout.name, run.root)
    model, pin = run.root / layout.MODEL, run.root / layout.SOURCE_PIN
    version = Version(
        flow=flow,
        flow_run=str(this_run().id),
        run=run.id,
        metrics=artifacts.read_metrics(run.root)["test"],
        parameters=run.params.model_dump(mode="json"),
        data_hash=run.dvc.call("outputs", stage="prepare_data")[layout.PREPARED.as_posix()],
        inputs=inputs,
        model_sha256=sha256(model),
        treadle=__version__,
        commit=run.base,
        experiment=run.keep(),
        started_from=start.version if start else None,
        source_pin=pin.read_text() if pin.exists() else None,
        data=inspection.data_summary(run.root),
        sealed=True,
        per_sample=(run.root / inspection.OWN_SAMPLES).exists(),
    )
    files = {registry.MODEL: model, registry.REPORT: run.root / layout.REPORT}
    with tempfile.TemporaryDirectory() as scratch:
        if samples := Samples.of_project(run.root, samples_of(models, start) if start else None):
            files[registry.SAMPLES] = Path(scratch, registry.SAMPLES)
            samples.save(files[registry.SAMPLES])
        if version.is_custom:
            files[registry.CODE] = Path(scratch, registry.CODE)
            sealed.pack(run, files[registry.CODE])
            version.code_sha256 = sha256(files[registry.CODE])
        run.archive(version.file(registry.SNAPSHOT), run.result_files())
        version = models.add(version, files)
    log(f"Registered version {version.version}.")
    return version


def samples_of(models: Registry, version: Version) -> Samples | None:
    """A version's samples; None if a user's own Module gave nothing for them."""
    if version.is_custom and not version.per_sample:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        models.fetch(version, registry.SAMPLES, Path(scratch, registry.SAMPLES))
        return Samples.load(Path(scratch, registry.SAMPLES))


def _take_latest_pin(run: DeployedRun, models: Registry) -> None:
    """The checkout's pin never moves, so from it every run would download the source again."""
    latest = models.latest()
    if (
        latest
        and latest.source_pin
        and latest.parameters["data"]["source"] == run.params.data.source
    ):
        (run.root / layout.SOURCE_PIN).parent.mkdir(exist_ok=True)
        (run.root / layout.SOURCE_PIN).write_text(latest.source_pin)
